"""The shape of a reply: reasoning between two marks, then text and runs of calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from llamacore.text.constraints.lark import ANY, SPACE, Lark, either, literal
from llamacore.text.replies.calls import Calls, named
from llamacore.text.replies.marks import ANY_SPACE, GAP, NAME, ending_rule, mark_rule, pattern, pieces
from llamacore.text.replies.reader import Parsing
from llamacore.text.replies.reply import Reply


class ReplySpec(NamedTuple):
    """What a reply must be."""

    answer: str | None = None  # a Lark expression, or None for any text
    is_json: bool = False  # the answer is
    is_literal: bool = False  # a schema or a pattern governs it, so a mark within it is only text
    tools: Mapping[str, Any] = {}  # the schemas of those that it may call
    must_call: bool = False
    several: bool = True
    reasons: bool = True  # it may, before all that
    start: str | None = None  # the prompt has "opened" reasoning, or ends within "reasoning" or the "answer"
    controls: tuple[str, ...] = ()  # control tokens that the reader sees, and that are never text


@dataclass(frozen=True)
class Format:
    think: str = ""  # the marks around reasoning, if there is any
    unthink: str = ""
    say: str = ""  # before text that starts the answer
    endings: tuple[str, ...] = ()  # what may stand after the answer, the longest first
    strays: tuple[str, ...] = ()  # further marks that are dropped from the answer's edges
    calls: Calls | None = None
    switch: str | None = None  # the template's variable that turns reasoning on and off

    @property
    def gap(self) -> str:
        """Between reasoning and the answer."""
        return self.unthink[len(self.unthink.rstrip()) :]

    def read(self, reply: Reply, spec: ReplySpec) -> Parsing[None]:
        if spec.start in ("opened", "reasoning") or (not spec.start and (yield from reply.match(self.think))):
            yield from self._read_thought(reply, spec)
        calls = self.calls if reply.tools else None
        frames = (self.think, self.say) if self.say else ()  # where text has a mark, it may come first
        strays = [*filter(str.strip, (*self.endings, self.unthink, *frames, *self.strays, *spec.controls))]
        is_exact = spec.is_literal and not self.say  # then even whitespace belongs to the answer
        is_new = spec.start != "answer" or spec.must_call
        while is_new and not (is_exact and (yield from reply.at_space())):
            if calls and (yield from self._read_calls(reply, calls.first + calls.after_text)):
                break
            if (yield from reply.match(self.say)) or spec.is_literal or not (yield from reply.match(*strays)):
                break
            yield from reply.run(r"\s*")
        if spec.is_literal and not reply.calls:
            yield from reply.until(emit=reply.say)
        heads = named(calls.after_text, reply.tools) if calls else {}
        while mark := (yield from reply.seek([*heads, *strays], reply.say, trim=bool(heads))):
            start = reply.at
            if reply.stops.found:
                return
            if calls and mark in heads and (yield from self._read_calls(reply, calls.after_text)):
                continue
            yield from reply.match(mark)
            if mark == self.think and not reply.calls:
                yield from self._read_thought(reply, spec)
            elif (yield from reply.match(*heads, *strays, peek=True)) or (yield from reply.at_end()):
                yield from reply.run(r"\s*")
            elif mark.strip() not in (*spec.controls, self.say.strip()):
                reply.say(reply.text[start : reply.at])

    def _read_calls(self, reply: Reply, marks: tuple[str, ...]) -> Parsing[bool]:
        if not (self.calls and (yield from self.calls.read(reply, marks))):
            return False
        if not reply.said or (yield from reply.at_end()):
            yield from reply.run(r"\s*")
        return True

    def _read_thought(self, reply: Reply, spec: ReplySpec) -> Parsing[None]:
        """Calls within it count only if the reply ends with them. Any others were drafts."""
        marks, reply.is_thinking = self.calls.after_text if self.calls else (), True
        yield from reply.run("" if spec.start == "reasoning" else r"\s*")
        while (yield from reply.seek([self.unthink, *named(marks, reply.tools)], reply.think, trim=True)):
            if (yield from reply.match(self.unthink)):
                break
            start, reply.held = reply.at, []
            while (yield from self._read_calls(reply, marks)):
                pass
            end = start + len(reply.text[start : reply.at].rstrip())
            yield from reply.match(self.unthink, *self.endings)
            if reply.calls and (yield from reply.at_end()):
                reply.at = len(reply.text)
                break
            reply.at, reply.held, reply.calls = max(end, start + 1), None, []
            reply.think(reply.text[start : reply.at])
        reply.is_thinking = False
        for character in self.gap:
            yield from reply.take(character)
        yield from reply.run(r"\s*" if spec.is_json else "" if spec.is_literal else r"\n*")

    def rule(self, lark: Lark, spec: ReplySpec) -> str:
        answer, is_free = lark.rule(self._answer_rule(lark, spec)), not (spec.answer or spec.must_call)
        may_reason = spec.start or spec.reasons or not spec.answer
        if not (self.unthink and may_reason) or spec.start == "answer":
            return answer
        gap = literal(self.gap) if spec.answer and not spec.is_json else SPACE
        after = answer if is_free else f"{gap} {answer}"
        closed = f"{ending_rule(lark, ANY, self.unthink.rstrip())} {after}"

        def thought() -> str:
            more = either([self._end_rule(lark), rest if spec.several else f"{SPACE} {empty}"])
            return either([closed, *[ANY] * is_free, *self._runs_in_text(lark, spec, more, rest)])

        rest, empty = lark.define("thought", thought), f"{mark_rule(lark, self.unthink.strip())} {after}"
        if spec.start:
            return rest
        lead = ANY_SPACE if is_free else "" if spec.answer else SPACE
        opened = f"{ending_rule(lark, lead, self.think)} {rest if spec.reasons or is_free else empty}"
        return either([opened, answer, *[f"{SPACE} {empty}"] * spec.must_call])

    def _answer_rule(self, lark: Lark, spec: ReplySpec) -> str:
        is_new = spec.start != "answer"
        answer = spec.answer and f"{literal(self.say * is_new)} {spec.answer}"
        if not (spec.tools and (calls := self.calls)) or (answer and not is_new):
            return answer or ANY
        rules, end = calls.rules(lark, spec.tools, spec.several), self._end_rule(lark)
        if answer or spec.must_call:
            space = self.say[: len(self.say) - len(self.say.lstrip())]
            marks = calls.first if is_new else calls.after_text or calls.first
            runs = calls.run_rule(lark, marks, rules, literal(space) if answer else SPACE)
            if spec.is_json and not calls.after_text:  # one long lexeme would leave JSON's short ones behind
                runs = either(_spelled_runs(lark, calls, rules))
            if calls.after_text and spec.several:
                runs += f" {calls.run_rule(lark, calls.after_text, rules, SPACE)}*"
            return either([f"{runs} {end}", *filter(None, [answer])])
        text = lark.define("text", lambda: either([ANY, *self._runs_in_text(lark, spec, more, text)]))
        more = text if spec.several and calls.after_text else end
        if calls.first == calls.after_text or not is_new:
            return text
        return either([text, f"{calls.run_rule(lark, calls.first, rules, ANY_SPACE)} {more}"])

    def _end_rule(self, lark: Lark) -> str:
        return f"{either(mark_rule(lark, mark) for mark in (*self.endings, ''))} {SPACE}"

    def _runs_in_text(self, lark: Lark, spec: ReplySpec, then: str, otherwise: str) -> list[str]:
        if not (spec.tools and (calls := self.calls) and calls.after_text):
            return []
        run = calls.run_rule(lark, calls.after_text, calls.rules(lark, spec.tools, spec.several), ANY)
        mentions = calls.mention_rule(lark, spec.tools)
        return [f"{run} {then}", *(f"{mention} {otherwise}" for mention in mentions)]

    def marks(self, *, calls: bool) -> str:
        """All of them in one text, in which to look for control tokens."""
        return repr(self.calls) * calls + " ".join([self.think, self.unthink, self.say, *self.endings])

    def cutoff(self, has_tools: bool) -> str:
        """What ends reasoning."""
        return self.unthink


def _spelled_runs(lark: Lark, calls: Calls, rules: Mapping[str, str]) -> list[str]:
    runs = []
    for mark in calls.first:
        for name, rule in rules.items():
            *start, last = pieces(mark.replace(NAME, name))
            words = " ".join(SPACE if piece == GAP else pattern(piece) for piece in start)
            runs.append(f"{words} {ending_rule(lark, '', last)} {SPACE} {rule}")
    return runs
