"""Finds what cannot be enforced of a JSON Schema: to leave it out, or to name it in an error."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from llamacore.text.constraints.matcher import matches_schema
from llamacore.text.constraints.schema import UnenforceableError
from llamacore.text.schemas.parts import NOTES, copied, named_subschemas, rooted, subschemas

# These can be enforced whenever the schemas within them can.
_STRUCTURE = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "prefixItems",
    "anyOf",
    "allOf",
}
_MOST_SEARCHED = 2_000_000  # characters compiled in search of a fault; a small part counts as 5,000


def relaxed(schema: dict[str, Any]) -> Any:
    """The schema of an object, without what cannot be enforced. It allows every value that `schema` does."""
    return _relaxed(json.dumps(schema, default=dict))


@lru_cache(128)  # a chat sends its tools with every turn
def _relaxed(source: str) -> Any:
    schema = json.loads(source)
    if _can_enforce(schema):
        return schema
    for part in reversed(list(subschemas(schema))):
        _drop_keywords(part)
    if not _can_enforce(schema):  # its keywords fail only together, so whole properties go
        properties = schema.get("properties") or {}
        properties |= {key: {} for key, each in properties.items() if not _can_enforce(rooted(each, schema))}
    return schema if _can_enforce(schema) else {"type": "object"}


def _drop_keywords(part: dict[str, Any]) -> None:
    if "oneOf" in part:
        part.setdefault("anyOf", part.pop("oneOf"))
    for keyword in part.keys() - _STRUCTURE - NOTES:
        is_local_reference = keyword == "$ref" and str(part[keyword]).startswith("#")
        if not is_local_reference and not _can_enforce({keyword: part[keyword]}):
            del part[keyword]
            if keyword == "patternProperties":  # or the keys that it allowed would now be refused
                part["additionalProperties"] = True


@contextmanager
def naming_fields(schemas: Mapping[str, Any]) -> Iterator[None]:
    """Adds to an error where its cause lies, which llguidance does not say. Each schema is under its name."""
    try:
        yield
    except UnenforceableError:
        for owner, schema in schemas.items():
            if found := _faulty_field(schema):
                field = f"the field {found[0]!r} of " if found[0] else ""
                raise ValueError(f"in {field}{owner}, {found[1]}") from None
        raise


def _faulty_field(schema: Any) -> tuple[str, str] | None:
    """The innermost field that cannot be enforced, which is "" for the schema itself, and the error."""
    root = copied(schema)
    parts = reversed(list(named_subschemas(root)))
    suspects = {
        str(part): (name, part) for name, part in parts if part.keys() - _STRUCTURE - NOTES - {"$ref"}
    }
    searched = 0
    for name, part in suspects.values():
        whole = rooted(part, root) if any("$ref" in each for each in subschemas(part)) else part
        searched += max(len(str(whole)), 5000)
        if searched > _MOST_SEARCHED:
            break
        if fault := _fault(whole):
            return name, fault
    return None


def _fault(schema: Any) -> str | None:
    try:
        matches_schema(schema, "")
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def _can_enforce(schema: Any) -> bool:
    return _fault(schema) is None
