"""Qwen3.5's calls, in which a string stands bare between tags and any other value is JSON."""

import json
from collections.abc import Mapping
from typing import Any

from llamacore.text.constraints.lark import ANY, Lark, either, literal
from llamacore.text.constraints.matcher import matches_schema
from llamacore.text.replies import shapes
from llamacore.text.replies.format import ReplySpec, run_of
from llamacore.text.replies.json_formats import Hermes, object_rule
from llamacore.text.replies.reply import Reading, Reply, loads
from llamacore.text.schemas.parts import rooted

_END = "\n</parameter>"


class Xml(Hermes):
    def read_calls(self, reply: Reply) -> Reading[None]:
        if not (yield from reply.word("<function=")):
            yield from super().read_calls(reply)
            return
        name = yield from reply.until(">")
        if not (yield from reply.take(">")):
            return
        reply.open_call(name)
        root, before = reply.tools.get(name, {}), ""
        reply.add_arguments("{")
        while (yield from reply.word("<parameter=")):
            key = yield from reply.until(">")
            yield from reply.take(">\n", ">")
            reply.add_arguments(f"{before}{json.dumps(key, ensure_ascii=False)}: ")
            schema = (root.get("properties") or {}).get(key, root.get("additionalProperties") or {})
            yield from _read_value(reply, shapes.alternatives(schema, root), root)
            before = ", "
        if (yield from reply.word("</function>")):
            reply.add_arguments("}")
        reply.close_call()
        yield from reply.word(self.closer)

    def calls_rule(self, lark: Lark, spec: ReplySpec) -> str:
        calls = []
        for name, schema in spec.tools.items():
            if record := shapes.record_of(schema):
                rule = _parameters_rule(lark, record, schema)
                calls.append(" ".join([literal(f"<function={name}>\n"), rule, '"</function>"']))
            else:  # tags cannot say what this schema does, and the model knows the older form too
                calls.append(object_rule(lark, {name: schema}))
        call = f'"\\n" {either(calls)} ' + literal(f"\n{self.closer}")
        return run_of(lark, call, f"\n{self.opener}", spec)


def _word(schema: Any) -> str | None:
    return schema["const"] if shapes.is_constant(schema) and isinstance(schema["const"], str) else None


def _takes_any_text(schema: Any) -> bool:
    return shapes.says_only(schema, "string") or shapes.says_only(schema, None)


def _read_value(reply: Reply, schemas: list[Any], root: Mapping[str, Any]) -> Reading[None]:
    others = [each for each in schemas if not shapes.says_only(each, "string") and _word(each) is None]
    if not others:
        reply.add_arguments('"')
        yield from reply.until(_END, emit=reply.add_characters)
        if (yield from reply.take(_END)):
            reply.add_arguments('"')
        return
    text = yield from reply.until(_END)
    if (yield from reply.take(_END)):
        value = loads(spelled := shapes.FROM_PYTHON.get(text, text))
        bare = value is ... or text in map(_word, schemas)
        if not bare and any(map(_takes_any_text, schemas)):  # so the constraint has let anything through
            bare = isinstance(value, str) or not _fits(value, rooted({"anyOf": others}, root))
        reply.add_arguments(json.dumps(text, ensure_ascii=False) if bare else spelled)


def _fits(value: Any, schema: Any) -> bool:
    try:
        return matches_schema(schema, json.dumps(value, ensure_ascii=False))
    except ValueError:  # the schema cannot be enforced, and the text is sure to fit as a string
        return False


def _parameters_rule(lark: Lark, record: shapes.Record, root: Mapping[str, Any]) -> str:
    members = {
        key: literal(f"<parameter={key}>\n") + f" {_value_rule(lark, each, root)}"
        for key, each in record.properties.items()
    }
    other = None
    if record.others is not False:
        key = shapes.other_key(lark, "<parameter=", r"[^<>\n]+", ">\n", members)
        other = f"{key} {_value_rule(lark, record.others, root)}"
    return shapes.members_rule(lark, members, record.required, other, "")


def _value_rule(lark: Lark, schema: Any, root: Mapping[str, Any]) -> str:
    values = []
    for each in shapes.alternatives(schema, root):
        if _takes_any_text(each):
            values.append(lark.first_match(f"{ANY} {literal(_END)}"))
        elif (word := _word(each)) is not None:
            values.append(literal(word + _END))
        elif shapes.is_constant(each) and not isinstance(each["const"], list | dict):
            values += [literal(word + _END) for word in shapes.spellings(each["const"])]
        else:
            values.append(f"{lark.json(rooted(each, root))} {literal(_END)}")
    return lark.rule(f'{either(values)} "\\n"')
