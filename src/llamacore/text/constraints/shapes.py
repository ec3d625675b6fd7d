"""Looks into a JSON Schema, for the grammars that spell out its values themselves."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llamacore.text.schemas.parts import DEFINITIONS, subschemas

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
_MOST_UNIONS = 3  # within each other
_MOST_REQUIRED = 64  # llguidance has so many bits to tell which keys have been written
# Any other keyword only describes.
_DEMANDS = {keyword for keywords in _KEYWORDS.values() for keyword in keywords} | {
    *("const", "enum", "anyOf", "oneOf", "allOf", "not", "if", "$ref", "$dynamicRef", "uniqueItems"),
    *("contains", "additionalItems", "unevaluatedItems", "minProperties", "maxProperties", "propertyNames"),
    *("patternProperties", "unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}


class Record(NamedTuple):
    properties: Mapping[str, Any]
    required: list[str]
    others: Any  # the schema of any further key's value, or False


def says_only(schema: Any, kind: str | None, *keywords: str) -> bool:
    """Whether it has this type, and no other demand than these."""
    return (
        isinstance(schema, Mapping) and schema.get("type") == kind and schema.keys() & _DEMANDS <= {*keywords}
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


def is_divisible(root: Mapping[str, Any]) -> bool:
    """Whether its parts can stand alone, which they can if they refer only to its definitions."""
    starts = tuple(f"#/{key}/" for key in DEFINITIONS)
    return all(str(each["$ref"]).startswith(starts) for each in subschemas(root) if "$ref" in each)


def takes_any_text(schema: Any) -> bool:
    return says_only(schema, "string") or says_only(schema, None)


def is_constant(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.keys() == {"const"}


def kind_of(schema: Any) -> str | None:
    """The type of its values, if it tells."""
    if is_constant(schema):
        return _KINDS.get(type(schema["const"]), "null")
    return kind if isinstance(schema, Mapping) and isinstance(kind := schema.get("type"), str) else None


def spelled_out(schema: Any) -> Any:
    """A constant list or object as the schema that only it fits."""
    value = schema["const"] if is_constant(schema) else None
    if isinstance(value, dict):
        properties = {key: {"const": each} for key, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    return schema


def items_rule(schema: Any, item: Callable[[Any], str], between: str) -> str | None:
    """The items of a list, each of whose rules `item` makes. None unless it is a plain list or a tuple."""
    if not says_only(schema, "array", *_KEYWORDS["array"]):
        return None
    least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
    if isinstance(prefix := schema.get("prefixItems"), list) and least == most == len(prefix):
        return f" {between} ".join(map(item, prefix)) or '""'
    counted = isinstance(least, int) and (most is None or (isinstance(most, int) and most >= max(least, 1)))
    if prefix is not None or not counted or not (items is True or isinstance(items, Mapping)):
        return None
    more = "" if most == 1 else f"({between} {item(items)}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
    return f"({item(items)} {more}){'' if least else '?'}"


def record_of(schema: Any) -> Record | None:
    """None unless it is an object that only says which keys it has, and what each one's value is."""
    if not says_only(schema, "object", *_KEYWORDS["object"]):
        return None
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(listed, Mapping) or not isinstance(required, list) or len(required) > _MOST_REQUIRED:
        return None
    unlisted = {
        str(key): schema.get("additionalProperties", True) for key in required if str(key) not in listed
    }
    if any(each is False for each in (*listed.values(), *unlisted.values())):
        return None
    others = schema.get("additionalProperties", "properties" not in schema or bool(unlisted))
    return Record({**listed, **unlisted}, required, others)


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
    own = kind_of({"const": value})
    return kind in (None, own) or (kind, own) == ("number", "integer")
