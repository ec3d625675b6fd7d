"""Calls whose arguments are JSON."""

from collections.abc import Mapping
from typing import Any

from llamacore.text.constraints.lark import ANY, Lark, either, literal
from llamacore.text.constraints.schema import SPACE
from llamacore.text.replies.format import Format, ReplySpec, run_of
from llamacore.text.replies.reply import Reading, Reply, loads

_SPACE = f"/{SPACE}/?"
_ANY_SPACE = r"/[\s\x1c-\x1f]*/"  # all that a reader skips


class Hermes(Format):
    """Qwen 2.5 and 3, and the templates that know no tools."""

    opener, closer = "<tool_call>", "</tool_call>"
    call_marks = (opener, closer)

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from _read_object(reply)
        yield from reply.word(self.closer)

    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        call = f'"\\n" {object_rule(lark, spec.tools)} {literal(chr(10) + self.closer)}'
        return run_of(lark, call, f"\n{self.opener}", spec)


class Mistral(Format):
    opener = "[TOOL_CALLS]"
    call_marks = (opener,)

    def read_calls(self, reply: Reply) -> Reading[None]:
        mark = yield from reply.word("[")
        while mark in ("[", ","):
            yield from _read_object(reply)
            mark = yield from reply.word(",", "]")

    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        ident = '(", \\"id\\": \\"" /[0-9A-Za-z]{9}/ "\\"")?'
        return f'"[" {run_of(lark, object_rule(lark, spec.tools, ident), ", ", spec)} "]"'


class Llama(Format):
    """The whole reply is one call, which nothing sets apart from other JSON but its head.

    The reader and the grammar must agree on that head, or a call could escape its schema.
    """

    opener = "<|python_tag|>"
    call_marks = (opener,)

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from reply.take(self.opener)
        start = reply.at
        for name in reply.tools:
            for head in self._heads(name):
                reply.at = start
                if (yield from reply.words(*head, '"parameters"', ":")):
                    yield from read_arguments(reply, name)
                    yield from reply.word("}")
                    return

    def read_answer(self, reply: Reply) -> Reading[None]:
        start = reply.at
        yield from self.read_calls(reply)
        if not reply.calls:
            reply.at = start
        yield from reply.until(emit=reply.say)

    def calls_rule(self, lark: Lark, spec: ReplySpec, *, beside_text: bool = False) -> str:
        calls, key = [], literal('"parameters"')
        for name, schema in spec.tools.items():
            heads = [[*map(literal, head)] for head in self._heads(name)]
            if beside_text:  # which is one long lexeme, so only another can keep up with it
                spelled = either(f" {_ANY_SPACE} ".join(["", *head, key]) for head in heads)
                start = lark.first_match(spelled)
            else:  # beside a schema, a long lexeme would leave the schema's short ones behind
                start = either(f" {_SPACE} ".join([*head, lark.first_match(key)]) for head in heads)
            calls.append(f" {_SPACE} ".join([start, '":"', lark.json(schema), '"}"']))
        return lark.rule(either(calls))

    def answer_rule(self, lark: Lark, spec: ReplySpec) -> str:
        if not spec.tools:
            return spec.answer or ANY
        tagged = f"{lark.first_match(literal(self.opener))} {self.calls_rule(lark, spec)}"
        bare = self.calls_rule(lark, spec, beside_text=not (spec.must_call or spec.is_json))
        return either([bare, tagged, *([] if spec.must_call else [spec.answer or ANY])])

    @staticmethod
    def _heads(name: str) -> list[list[str]]:
        """The words before `"parameters"`."""
        named, typed = ['"name"', ":", f'"{name}"', ","], ['"type"', ":", '"function"', ","]
        return [["{", *named], ["{", *typed, *named], ["{", *named, *typed]]


class DeepSeek(Format):
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    begin, separator, end = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
    call_marks = (opener, closer, begin, separator, end)

    def read_calls(self, reply: Reply) -> Reading[None]:
        while (yield from reply.word(f"{self.begin}function{self.separator}")):
            name = yield from reply.until("\n")
            if not (yield from reply.word("```json")):
                return
            yield from read_arguments(reply, name)
            for mark in ("```", self.end):
                yield from reply.word(mark)
        yield from reply.word(self.closer)

    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        calls = (
            literal(f"{self.begin}function{self.separator}{name}\n```json\n") + f" {lark.json(schema)}"
            for name, schema in spec.tools.items()
        )
        call = f"{either(calls)} " + literal(f"\n```{self.end}")
        return run_of(lark, call, "\n", spec) + f" {literal(self.closer)}"


def read_arguments(reply: Reply, name: str) -> Reading[None]:
    reply.open_call(name)
    yield from reply.json(reply.add_arguments)
    reply.close_call()


def _read_object(reply: Reply) -> Reading[None]:
    """A name and arguments, in either order. Any other key but `id` and `type` ends it."""
    name, arguments, count = None, "{}", len(reply.calls)
    mark = yield from reply.word("{")
    while mark in ("{", ","):
        key = yield from reply.word('"name"', '"arguments"', '"parameters"', '"id"', '"type"')
        if not key or not (yield from reply.word(":")):
            return
        if key == '"name"':
            name = loads((yield from reply.json()))
            if not isinstance(name, str):
                return
        elif key in ('"id"', '"type"'):
            yield from reply.json()
        elif name is None:
            arguments = yield from reply.json()
        else:
            yield from read_arguments(reply, name)
        mark = yield from reply.word(",", "}")
    if mark and name is not None and len(reply.calls) == count:
        reply.open_call(name)
        reply.add_arguments(arguments)
        reply.close_call()


def object_rule(lark: Lark, tools: Mapping[str, Any], more: str = "") -> str:
    """A call as one JSON object, with a tool's name and its arguments."""
    calls = (
        literal(f'{{"name": "{name}", "arguments": ') + f" {lark.json(schema)}"
        for name, schema in tools.items()
    )
    return f'{either(calls)} {more} "}}"'
