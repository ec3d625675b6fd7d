"""The shape that most replies share: reasoning between two marks, then text, then calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from llamacore.text.constraints.lark import ANY, Lark, either, literal
from llamacore.text.replies.reply import Reading, Reply


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str  # before the answer


class ReplySpec(NamedTuple):
    """What a reply must be."""

    answer: str | None  # a Lark expression, or None for any text
    is_json: bool  # the answer is
    tools: Mapping[str, Any]  # the schemas of those that it may call
    must_call: bool
    several: bool
    reasons: bool  # it may, before all that
    opened: bool  # the prompt has begun its reasoning


class Format(ABC):
    opener: str  # of a call, or of a run of them
    call_marks: tuple[str, ...]  # all that a vocabulary may have as control tokens

    def __init__(self, thinking: Thinking | None) -> None:
        self.thinking = thinking
        self.reasoning_marks: tuple[str, ...] = (
            (thinking.opener.removesuffix("thought"), thinking.closer) if thinking else ()
        )

    @abstractmethod
    def read_calls(self, reply: Reply) -> Reading[None]:
        """What follows the opener."""

    @abstractmethod
    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        """The same, as a grammar."""

    def read(self, reply: Reply, *, opened: bool) -> Reading[None]:
        if (marks := self.thinking) and (opened or (yield from reply.take(marks.opener))):
            yield from reply.word()
            yield from reply.until(marks.closer, emit=reply.think, trim=True)
            yield from reply.word(marks.closer)
            for character in marks.gap:
                yield from reply.take(character)
        yield from self.read_answer(reply)

    def read_answer(self, reply: Reply) -> Reading[None]:
        if reply.has_answer and not (yield from reply.peek(self.opener)):
            yield from reply.until(emit=reply.say)
        while True:
            yield from reply.until(*[self.opener] * bool(reply.tools), emit=reply.say, trim=True)
            start = reply.at
            if not (yield from reply.word(self.opener)):
                return
            end, count = reply.at, len(reply.calls)
            yield from self.read_calls(reply)
            if reply.cut:
                return
            if len(reply.calls) > count:
                yield from reply.word()
            else:
                reply.at = end
                reply.say(reply.text[start:end])

    def rule(self, lark: Lark, spec: ReplySpec) -> str:
        rest = lark.rule(self.answer_rule(lark, spec))
        if not (marks := self.thinking) or not (spec.reasons or spec.opened):
            return rest
        gap = literal(marks.gap) if spec.answer or spec.must_call else ""
        after = f"{lark.first_match(f'{ANY} {literal(marks.closer)}')} {gap} {rest}"
        return after if spec.opened else f"{lark.first_match(literal(marks.opener))} {after} | {rest}"

    def answer_rule(self, lark: Lark, spec: ReplySpec) -> str:
        if not spec.tools:
            return spec.answer or ANY
        lead = "" if spec.must_call or spec.answer else ANY
        calls = f"{lark.first_match(f'{lead} {literal(self.opener)}')} {self.calls_rule(lark, spec)}"
        return calls if spec.must_call else either([spec.answer or ANY, calls])


def run_of(lark: Lark, call: str, between: str, spec: ReplySpec) -> str:
    call = lark.rule(call)
    return f"{call} ({literal(between)} {call})*" if spec.several else call
