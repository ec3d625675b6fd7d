"""Walks over a JSON Schema, and follows its references."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

DEFINITIONS = ("$defs", "definitions")
NOTES = {"title", "description", "default", "examples", "deprecated", "nullable", "readOnly", "writeOnly"}
NOTES |= {"$schema", "$comment", *DEFINITIONS}
_DATA = {"const", "enum", "default", "examples", "discriminator"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}

_MOST_DEPTH = 64
_MOST_INLINED = 1000  # references, since each may double the size of a schema


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Itself and those within it, but not the dicts that are data, such as a default."""
    return (part for _, part in named_subschemas(schema))


def named_subschemas(schema: Any, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with the field that it describes, as in `Order.items.price`."""
    if isinstance(schema, list):
        for each in schema:
            yield from named_subschemas(each, name)
    elif isinstance(schema, dict):
        yield name, schema
        for key, value in list(schema.items()):
            if key in _BY_NAME and isinstance(value, dict):
                for field, each in value.items():
                    yield from named_subschemas(each, f"{name}.{field}" if name else str(field))
            elif key not in _DATA:
                yield from named_subschemas(value, name)


def values_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth > _MOST_DEPTH:
        raise ValueError(f"the schema is nested more than {_MOST_DEPTH} deep")
    yield value
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    for item in items:
        yield from values_in(item, depth + 1)


def copied(value: Any, depth: int = 0) -> Any:
    """In plain dicts and lists, none of which occurs twice."""
    if depth > _MOST_DEPTH:
        raise ValueError(f"the schema is nested more than {_MOST_DEPTH} deep")
    if isinstance(value, Mapping):
        return {key: copied(item, depth + 1) for key, item in value.items()}
    return [copied(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def rooted(schema: Any, root: Mapping[str, Any]) -> Any:
    """A part of `root`, whose references still hold."""
    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    return {**schema, **definitions} if isinstance(schema, Mapping) else schema


def target_of(part: Mapping[str, Any], root: Any) -> dict[str, Any] | None:
    """The schema within `root` that `$ref` names, if there is one."""
    start, *steps = str(part.get("$ref")).split("/")
    for step in steps:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = root[int(key)] if key.isdecimal() and int(key) < len(root) else None
        else:
            root = root.get(key) if isinstance(root, dict) else None
    return root if start == "#" and isinstance(root, dict) else None


def inlined(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each `$ref` replaced by its target, except where that would never end, or be huge."""
    root: dict[str, Any] = copied(schema)
    result: dict[str, Any] = copied({key: root[key] for key in root if key not in DEFINITIONS})
    room = 10 * sum(len(str(each)) for each in root.values()) + 10_000
    pending: list[tuple[dict[str, Any], tuple[str, ...]]] = [
        (part, ("#",)) for part in subschemas(result) if "$ref" in part
    ]
    is_whole = True
    for count, (part, within) in enumerate(pending):  # the list grows
        target = target_of(part, root)
        if target is None or part["$ref"] in within or len(within) > 8:
            is_whole = False
            continue
        room -= len(str(target))
        if room < 0 or count > _MOST_INLINED:
            return root
        within, target = (*within, part.pop("$ref")), copied(target)
        added = {key: value for key, value in target.items() if key not in part}
        part |= added
        pending += [(part if each is added else each, within) for each in subschemas(added) if "$ref" in each]
    return result if is_whole else rooted(result, root)
