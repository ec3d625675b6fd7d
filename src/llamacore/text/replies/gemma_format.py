"""Gemma 4's calls: like JSON, but keys are bare, and a string stands unescaped between two marks."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llamacore.text.constraints.lark import ANY, Lark, either, literal
from llamacore.text.replies import shapes
from llamacore.text.replies.format import Format, ReplySpec, run_of
from llamacore.text.replies.reply import Reading, Reply
from llamacore.text.schemas.parts import rooted

_QUOTE = '<|"|>'
_MOST_DEPTH = 4  # below this, and wherever a schema asks for more than this form can promise, values are JSON
_WORD = r'[^\s\x00-\x1f{}\[\],:"<]+'
_KEY = f"{_WORD}( {_WORD})*"


class Gemma(Format):
    opener, closer = "<|tool_call>", "<tool_call|>"
    call_marks = (opener, closer, _QUOTE)

    def read_calls(self, reply: Reply) -> Reading[None]:
        if not (yield from reply.word("call:")):
            return
        name = yield from reply.until("{")
        if (yield from reply.peek("{")):
            reply.open_call(name)
            yield from self._read_arguments(reply)
            reply.close_call()
            yield from reply.word(self.closer)

    def _read_arguments(self, reply: Reply) -> Reading[None]:
        depth = 0
        while True:
            if mark := (yield from reply.word("{", "[", "}", "]", ",", ":")):
                reply.add_arguments(mark + " " * (mark in ",:"))
                depth += (mark in "{[") - (mark in "}]")
                if depth == 0:
                    return
            elif (yield from reply.take(_QUOTE)):
                reply.add_arguments('"')
                yield from reply.until(_QUOTE, emit=reply.add_characters)
                if (yield from reply.take(_QUOTE)):
                    reply.add_arguments('"')
            elif (yield from reply.peek('"')):
                yield from reply.json(reply.add_arguments)
            elif word := (yield from reply.until(*'{}[],:"<')).strip():
                is_key = yield from reply.peek(":")
                reply.add_arguments(
                    json.dumps(word, ensure_ascii=False) if is_key else shapes.FROM_PYTHON.get(word, word)
                )
            else:
                return

    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        calls = (
            f"{literal(f'call:{name}')} {_value_rule(lark, schema, schema, 0)}"
            for name, schema in spec.tools.items()
        )
        return run_of(lark, f"{either(calls)} {literal(self.closer)}", self.opener, spec)


def _value_rule(lark: Lark, schema: Any, root: Mapping[str, Any], depth: int) -> str:
    rules = (
        _native_rule(lark, each, root, depth) or lark.json(rooted(each, root))
        for each in shapes.alternatives(schema, root)
    )
    return lark.rule(either(rules))


def _native_rule(lark: Lark, schema: Any, root: Mapping[str, Any], depth: int) -> str | None:
    if shapes.says_only(schema, None):
        return _any_rule(lark)
    if shapes.says_only(schema, "string"):
        return _string_rule(lark)
    if shapes.is_constant(schema):
        value = schema["const"]
        if isinstance(value, str):
            return f"{literal(_QUOTE)} {literal(value + _QUOTE)}"
        if not isinstance(value, list | dict):
            return either(map(literal, shapes.spellings(value)))
        schema = _shape_of(value)
    if depth >= _MOST_DEPTH:
        return None
    if shapes.says_only(schema, "array", "items", "prefixItems", "minItems", "maxItems"):
        return _array_rule(lark, schema, root, depth + 1)
    if (record := shapes.record_of(schema)) and all(re.fullmatch(_KEY, key) for key in record.properties):
        rule = _record_rule(lark, record, root, depth + 1)
        # Only JSON can write a further key that cannot stand bare.
        return rule if record.others is False else either([rule, lark.json(rooted(schema, root))])
    return None


def _shape_of(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """The schema that only this value fits."""
    if isinstance(value, dict):
        properties = {key: {"const": each} for key, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    items = [{"const": each} for each in value]
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def _string_rule(lark: Lark) -> str:
    return f"{literal(_QUOTE)} {lark.first_match(f'{ANY} {literal(_QUOTE)}')}"


def _any_rule(lark: Lark) -> str:
    member = f"{shapes.other_key(lark, '', _KEY, ':', ())} value"
    containers = ['"[" (value ("," value)*)? "]"', f'"{{" ({member} ("," {member})*)? "}}"']
    return lark.rule(either([_string_rule(lark), '"None"', *containers, lark.json({})]), name="value")


def _array_rule(lark: Lark, schema: Mapping[str, Any], root: Mapping[str, Any], depth: int) -> str | None:
    least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
    if isinstance(prefix := schema.get("prefixItems"), list) and least == most == len(prefix):
        return '"[" ' + ' "," '.join(_value_rule(lark, each, root, depth) for each in prefix) + ' "]"'
    counted = isinstance(least, int) and (most is None or (isinstance(most, int) and most >= max(least, 1)))
    if prefix is not None or not counted or not (items is True or isinstance(items, Mapping)):
        return None
    item = _value_rule(lark, items, root, depth)
    more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
    return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _record_rule(lark: Lark, record: shapes.Record, root: Mapping[str, Any], depth: int) -> str:
    members = {
        key: f"{literal(key + ':')} {_value_rule(lark, record.properties[key], root, depth)}"
        for key in sorted(record.properties, key=str.lower)
    }
    other = None
    if record.others is not False:
        key = shapes.other_key(lark, "", _KEY, ":", members)
        other = f"{key} {_value_rule(lark, record.others, root, depth)}"
    return f'"{{" {shapes.members_rule(lark, members, record.required, other, ",")} "}}"'
