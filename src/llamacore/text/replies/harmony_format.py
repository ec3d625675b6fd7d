"""gpt-oss's replies: a run of messages, each with a header that names its channel and any recipient."""

import re

from llamacore.text.constraints.lark import ANY, Lark, either, literal
from llamacore.text.replies.format import Format, ReplySpec
from llamacore.text.replies.json_formats import read_arguments
from llamacore.text.replies.reply import Emit, Reading, Reply

_BODY, _NEXT = "<|message|>", "<|start|>assistant"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_MARKS = (_BODY, "<|channel|>", "<|start|>", "<|constrain|>")


class Harmony(Format):
    opener = _BODY
    call_marks = ()

    def __init__(self) -> None:
        super().__init__(None)
        self.reasoning_marks = (*_HEADER_MARKS, "<|end|>")

    def read(self, reply: Reply, *, opened: bool) -> Reading[None]:
        while (yield from reply.peek(_NEXT, "<|channel|>", " to=")):
            yield from self.read_calls(reply)
            yield from reply.take(*_ENDS)
        if not (reply.said or reply.thought or reply.calls):
            yield from reply.until(emit=reply.say)

    def read_calls(self, reply: Reply) -> Reading[None]:
        header = yield from reply.until(_BODY)
        if not (yield from reply.take(_BODY)):
            return
        if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            yield from read_arguments(reply, recipient[1])
            yield from reply.until(*_ENDS)
        elif "final" not in header:
            yield from _read_body(reply, reply.think if "analysis" in header else reply.say)
        elif reply.has_answer:
            yield from reply.until(emit=reply.say)
        else:
            yield from _read_body(reply, reply.say)
            yield from reply.until()  # nothing counts after the final message

    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        calls = []
        for name, schema in spec.tools.items():
            headers = [
                f"<|channel|>commentary to=functions.{name}",
                f" to=functions.{name}<|channel|>commentary",
            ]
            kinds = [" <|constrain|>json", " json", ""]
            calls.append(
                f"{either(literal(a + b + _BODY) for a in headers for b in kinds)} {lark.json(schema)}"
            )
        return either(calls)

    def rule(self, lark: Lark, spec: ReplySpec) -> str:
        marks = either(map(literal, _HEADER_MARKS + _ENDS))
        body = lark.lexeme(f"{ANY} & ~({ANY} {marks} {ANY})")

        def header(channel: str) -> str:
            return literal(f"<|channel|>{channel}{_BODY}")

        def aside(channel: str) -> str:
            return f"({header(channel)} {lark.first_match(f'{body} {literal(_ENDS[0])}')} {literal(_NEXT)})?"

        endings = [self.calls_rule(lark, spec)] if spec.tools else []
        if not spec.must_call:
            endings.append(f"{header('final')} {spec.answer or body}")
        preamble = aside("commentary") if spec.tools and not spec.answer else ""
        return f"{aside('analysis')} {preamble} {either(endings)}"


def _read_body(reply: Reply, emit: Emit) -> Reading[None]:
    """Without any stray mark."""
    while True:
        yield from reply.until(*_ENDS, *_HEADER_MARKS, emit=emit)
        if not (yield from reply.take(*_HEADER_MARKS)):
            return
