"""Harmony, gpt-oss's format: a run of messages, each with a header that names its channel and any recipient.

It is written by hand, because its models order and vary their headers in ways that no template shows.
"""

import re
from dataclasses import dataclass

from llamacore.text.constraints.lark import Lark, either, literal, without
from llamacore.text.replies.format import Format, ReplySpec
from llamacore.text.replies.reader import Parsing
from llamacore.text.replies.reply import Reply
from llamacore.text.replies.values import object_rule

_BODY, _NEXT = "<|message|>", "<|start|>assistant"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER = r"^(\s*(<\|(start|channel|constrain)\|>(assistant|final|\w+)|to=\S+))*\s*"
_HEADER_MARKS = (_BODY, "<|channel|>", "<|start|>", "<|constrain|>")


@dataclass(frozen=True)
class Harmony(Format):
    think: str = f"<|channel|>analysis{_BODY}"
    unthink: str = _ENDS[0] + _NEXT
    say: str = f"<|channel|>final{_BODY}"
    several: bool = False  # a reply may have more than one call, and text before them

    def read(self, reply: Reply, spec: ReplySpec) -> Parsing[None]:
        header = {"opened": self.think, "reasoning": self.think, "answer": self.say}.get(spec.start or "")
        if not header and not (yield from reply.match(_NEXT, "<|channel|>", "to=", peek=True)):
            header = self.say
        while header or not (yield from reply.at_end()):
            header = header or (yield from reply.until(_BODY)) + ((yield from reply.take(_BODY)) or "")
            if not (header.endswith(_BODY) or reply.cut):  # the answer came without a whole header
                reply.say(re.sub(_HEADER, "", header))
                return
            channel = re.findall(r"<\|channel\|>\s*(\w+)", f"<|channel|>final {header}")[-1]
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
            if recipient and recipient[1] in reply.tools and header.endswith(_BODY):
                reply.open_call(recipient[1])
                yield from reply.json(reply.add_arguments)
                reply.close_call()
                yield from reply.until(*_ENDS)
            elif spec.is_literal and channel == "final":
                yield from reply.until(emit=reply.say)
            else:
                reply.is_thinking = channel == "analysis"
                yield from reply.until(
                    *_ENDS, *_HEADER_MARKS, emit=reply.think if reply.is_thinking else reply.say
                )
                if (yield from reply.take(_BODY, "<|constrain|>")):
                    continue  # a stray mark
                reply.is_thinking = False
            header = None
            yield from reply.take(*_ENDS)
            if channel == "final" and not (recipient or self.several):
                yield from reply.until()  # nothing counts after the final message

    def rule(self, lark: Lark, spec: ReplySpec) -> str:
        body = lark.lexeme(without(either(map(literal, _HEADER_MARKS + _ENDS))))
        aside = f"{lark.first_match(f'{body} {literal(_ENDS[0])}')} {literal(_NEXT)}"
        if spec.start == "answer" and not spec.must_call:
            return spec.answer or body
        endings = [] if spec.must_call else [f"{literal(self.say)} {spec.answer or body}"]
        calls = []
        for name, schema in spec.tools.items():
            headers = [
                f"<|channel|>commentary to=functions.{name}",
                f" to=functions.{name}<|channel|>commentary",
            ]
            kinds = [" <|constrain|>json", " <|constrain|> json", " json", ""]
            header = either(literal(a + b + _BODY) for a in headers for b in kinds)
            calls.append(f"{header} {object_rule(lark, schema)}")
        if calls:
            call = lark.rule(either(calls))
            preamble = "" if spec.answer else f"({literal(f'<|channel|>commentary{_BODY}')} {aside})?"
            if self.several and not (spec.answer or spec.must_call):
                preamble += f" ({literal(self.say)} {aside} ({literal(self.think)} {aside})?)?"
            endings.append(call + f" ({literal(self.unthink)} {call})*" * (self.several and spec.several))
        thought = aside if spec.start else f"({literal(self.think)} {aside})?"
        return f"{thought} {preamble if calls else ''} {either(endings)}"

    def marks(self, *, calls: bool) -> str:
        return "".join(_HEADER_MARKS + _ENDS)

    def cutoff(self, has_tools: bool) -> str:
        return self.unthink + ("" if has_tools else self.say)
