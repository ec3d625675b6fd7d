"""Looks into a tool's schema, for the formats that do not write arguments as JSON."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llamacore.text.constraints.lark import Lark, either, literal
from llamacore.text.constraints.schema import NOTES

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
_MOST_UNIONS = 3  # within each other

FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


class Record(NamedTuple):
    properties: Mapping[str, Any]
    required: list[str]
    others: Any  # the schema of any further key's value, or False


def says_only(schema: Any, kind: str | None, *keywords: str) -> bool:
    """Whether it has this type, and no other demand than these."""
    return (
        isinstance(schema, Mapping)
        and schema.get("type") == kind
        and schema.keys() <= {"type", *keywords, *NOTES}
    )


def alternatives(schema: Any, root: Mapping[str, Any], depth: int = 0) -> list[Any]:
    """The cases of a union. Each value of an enum, a boolean or null is one, with only a `const`."""
    schema = _resolved({} if schema is True else schema, root)
    if not isinstance(schema, Mapping) or depth > _MOST_UNIONS:
        return [schema]
    kind, cases = schema.get("type"), []
    if says_only(schema, None, "anyOf") and isinstance(schema.get("anyOf"), list):
        cases = schema["anyOf"]
    elif isinstance(kind, list):
        cases = [_narrowed(schema, each) for each in kind]
    elif says_only(schema, kind, "enum", "const"):
        values = schema.get("enum", {"null": [None], "boolean": [True, False]}.get(str(kind), []))
        if "const" in schema:
            values = [schema["const"]] if "enum" not in schema or values == [schema["const"]] else []
        if isinstance(values, list) and (fitting := [each for each in values if _has_type(each, kind)]):
            return [{"const": each} for each in fitting]
    return [each for case in cases for each in alternatives(case, root, depth + 1)] or [schema]


def is_constant(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.keys() == {"const"}


def spellings(value: Any) -> list[str]:
    """Of a number, a boolean or null: JSON's, and Python's, which templates write."""
    return sorted({json.dumps(value), str(value)})


def record_of(schema: Any) -> Record | None:
    """None unless it is an object that only says which keys it has, and what each one's value is."""
    if not says_only(schema, "object", *_KEYWORDS["object"]):
        return None
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(listed, Mapping) or not isinstance(required, list):
        return None
    unlisted = {
        str(key): schema.get("additionalProperties", True) for key in required if str(key) not in listed
    }
    if any(each is False for each in (*listed.values(), *unlisted.values())):
        return None
    others = schema.get("additionalProperties", "properties" not in schema or bool(unlisted))
    return Record({**listed, **unlisted}, required, others)


def other_key(lark: Lark, before: str, pattern: str, after: str, taken: Iterable[str]) -> str:
    key = " & ".join([f"/{pattern}/", *(f"~{literal(each)}" for each in taken)])
    return lark.lexeme(f"{literal(before)} ({key}) {literal(after)}")


def members_rule(
    lark: Lark, members: Mapping[str, str], required: Any, other: str | None, between: str
) -> str:
    """In their order and each at most once, with any number of `other` around them."""
    more = f"({literal(between)} {other})*" if other else ""
    whole = following = '""'
    for key, member in reversed(list(members.items())):
        optional = key not in required
        whole = lark.rule(either([f"{member} {more} {following}", *[whole] * optional]))
        following = lark.rule(f"({literal(between)} {member} {more}){'?' * optional} {following}")
    return either([whole, f"{other} {more} {following}"]) if other else whole


def _resolved(schema: Any, root: Mapping[str, Any]) -> Any:
    """Its definition, if it only names one."""
    if says_only(schema, None, "$ref") and len(path := str(schema.get("$ref")).split("/")) == 3:
        definitions = root.get(path[1])
        return definitions.get(path[2], schema) if isinstance(definitions, Mapping) else schema
    return schema


def _narrowed(schema: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """To one of its types, without the keywords for the others."""
    own = "number" if kind == "integer" else kind
    foreign = {keyword for name, keywords in _KEYWORDS.items() if name != own for keyword in keywords}
    return {key: value for key, value in schema.items() if key not in foreign} | {"type": kind}


def _has_type(value: Any, kind: Any) -> bool:
    own = "null" if value is None else _KINDS.get(type(value))
    return kind in (None, own) or (kind, own) == ("number", "integer")
