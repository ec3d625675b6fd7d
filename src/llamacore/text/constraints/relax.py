"""Reduces a JSON Schema to as much of it as can be enforced."""

import json
from functools import lru_cache
from typing import Any

from llamacore.text.constraints.matcher import matches_schema
from llamacore.text.constraints.schema import NOTES
from llamacore.text.schemas.parts import rooted, subschemas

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


def _can_enforce(schema: Any) -> bool:
    try:
        matches_schema(schema, "")
    except (ValueError, TypeError):
        return False
    return True
