"""Values in brackets: JSON, Python's literals, or JSON with bare keys and a mark for its quotes."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from llamacore.text.constraints import shapes
from llamacore.text.constraints.lark import ANY, SPACE, Lark, either, literal, without
from llamacore.text.constraints.strings import text_lexeme
from llamacore.text.replies.marks import HOLES, KEY
from llamacore.text.replies.reader import Parsing
from llamacore.text.replies.reply import Reply, loads
from llamacore.text.schemas.parts import NOTES, rooted, subschemas

MOST_DEPTH = 6  # below this, and wherever a schema asks for more than a notation can promise, values are JSON
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_PYTHON_STRING = r"""/'([^'\\\r\n\x00]|\\[\\'"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-c][0-9a-f]{3})*'/"""


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)


class Notation(NamedTuple):
    """It is known by the quote of its strings. JSON is right in all of them."""

    quote: str = '"'

    def read(self, reply: Reply) -> Parsing[str]:
        """One value as JSON, or something else if it is none."""
        out, depth = "", 0
        while not out or depth > 0:
            if mark := (yield from reply.match(*"{}[],:")):
                out += mark + " " * (mark in ",:")
                depth += (mark in "{[") - (mark in "}]")
            elif len(self.quote) > 1 and (yield from reply.match(self.quote)):
                out += dumps((yield from reply.until(self.quote)))
                yield from reply.take(self.quote)
            elif quote := (yield from reply.match('"', "'")):
                text = yield from reply.run(rf"(?:[^{quote}\\\n]+|\\.?)*")
                out += _string(quote + text + ((yield from reply.take(quote)) or ""))
            elif word := (yield from reply.run(r'[^{}\[\],:"<]*' if depth else r"\s*[\w.+-]*")).strip():
                out += dumps(word) if depth and (yield from reply.match(":", peek=True)) else word
                out = out.removesuffix(word) + _FROM_PYTHON[word] if word in _FROM_PYTHON else out
            else:
                break
        return out

    def rule(self, lark: Lark, schema: Any, root: Mapping[str, Any], depth: int = 0) -> str:
        def build() -> str:
            cases = shapes.alternatives(schema, root)
            if self.quote == '"' and not any(
                {"properties", "required", "$ref"} & {*each} for each in subschemas(schema)
            ):
                return _json_rule(lark, schema, root)  # there are no keys that could come in another order
            return either(
                self._own(lark, each, root, depth + 1) or _json_rule(lark, each, root) for each in cases
            )

        return lark.define((self, dumps(schema), id(root), depth), build)

    def _own(self, lark: Lark, schema: Any, root: Mapping[str, Any], depth: int) -> str | None:
        schema, is_json = shapes.spelled_out(schema), self.quote == '"'
        if shapes.is_constant(schema):
            return either(self._spellings(schema["const"]))
        if depth > MOST_DEPTH:
            return None
        comma = f'{SPACE} "," {SPACE}'
        if items := shapes.items_rule(schema, lambda each: self.rule(lark, each, root, depth), comma):
            return f'"[" {SPACE} {items} {SPACE} "]"'
        if (record := shapes.record_of(schema)) and (record.properties or not is_json):
            return self._record_rule(lark, record, root, depth, comma)
        if is_json or not (shapes.takes_any_text(schema) or (text := text_lexeme(schema))):
            return None
        if not shapes.takes_any_text(schema):
            barred, quote = either([literal(self.quote), r"/[\\\n\r]/"]), literal(self.quote)
            return either([lark.lexeme(f"{quote} ({text} & {without(barred)}) {quote}"), lark.json(schema)])
        marked = f"{literal(self.quote)} {lark.first_match(f'{ANY} {literal(self.quote)}')}"
        string = either([lark.json({"type": "string"}), _PYTHON_STRING if self.quote == "'" else marked])
        kinds = ("array", "object", "number", "boolean", "null") if "type" not in schema else ()
        return either([string, *(self.rule(lark, {"type": kind}, root) for kind in kinds)])

    def _record_rule(self, lark: Lark, record: shapes.Record, root: Any, depth: int, comma: str) -> str:
        keys = {key: either(self._spellings(key, is_key=True)) for key in record.properties}
        if record.others is not False:
            own = f"/{HOLES[KEY]}/" if len(self.quote) > 1 else r"/'[^'\\\x00-\x1f]*'/"
            kinds = either([r'/"[^"\\\x00-\x1f]*"/', *[own] * (self.quote != '"')])
            keys[""] = lark.lexeme(" & ~".join([kinds, *keys.values()]))
        schemas = {"": record.others, **record.properties}
        values = {key: self.rule(lark, schemas[key], root, depth) for key in keys}
        members = {key: f'{keys[key]} {SPACE} ":" {SPACE} {values[key]}' for key in keys}
        states = [
            ({key: [(f"{lead} {rule}", 1)] for key, rule in members.items()}, f'{SPACE} "}}"')
            for lead in (SPACE, comma)
        ]
        return f'"{{" {lark.any_order(states, record.required)}'

    def _spellings(self, value: Any, *, is_key: bool = False) -> list[str]:
        own = dumps(value) if self.quote == '"' else repr(value)
        if isinstance(value, str) and len(self.quote) > 1:
            bare = is_key and re.fullmatch(HOLES[KEY], value)
            own = value if bare else f"{self.quote}{value}{self.quote}"
        return [literal(each) for each in sorted({dumps(value), own})]


def object_rule(lark: Lark, schema: Mapping[str, Any]) -> str:
    """JSON whose keys may come in any order."""
    return Notation().rule(lark, schema, schema) if shapes.is_divisible(schema) else lark.json(schema)


def _json_rule(lark: Lark, schema: Any, root: Mapping[str, Any]) -> str:
    if isinstance(schema, Mapping):  # so that like values share one rule
        schema = {key: schema[key] for key in schema if key not in NOTES}
    return lark.json(rooted(schema, root) if '"$ref"' in dumps(schema) else schema)


def _string(quoted: str) -> str:
    try:
        return quoted if loads(quoted) is not ... else dumps(ast.literal_eval(quoted))
    except (SyntaxError, ValueError):
        return "?"
