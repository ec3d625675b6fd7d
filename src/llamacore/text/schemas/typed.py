"""Python's types as JSON Schemas, and JSON as their values. pydantic is imported on first use."""

from __future__ import annotations

import inspect
import json
import operator
import sys
import types
import typing
from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any

from llamacore.text.guard import guarded
from llamacore.text.schemas.parts import subschemas

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def json_schema(given: Any) -> Any:
    """Of the option `schema`."""
    if not _is_type(given):
        return given
    if inspect.isroutine(given) or isinstance(given, str | bytes | int | float | list | tuple | set):
        raise TypeError(f"a schema must be a dict or a pydantic class, or another type, not {given!r}")
    return typed_schema(given, "the schema")


def parsed(given: Any, text: str) -> Any:
    """A reply to the option `schema`. It runs the user's validators, which may wait, so it is not guarded."""
    if not _is_type(given):
        return json.loads(text)
    own = getattr(given, "model_validate_json", None)
    return own(text) if own else adapter_of(given).validate_json(text)


@guarded
def typed_schema(typed: Any, what: str) -> dict[str, Any]:
    """Of a type, or of a function's arguments."""
    from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError

    from llamacore.text.schemas.generator import ParsableSchema

    if typed is BaseModel:
        raise TypeError(f"{what} must be a subclass of pydantic.BaseModel with fields, not BaseModel itself")
    try:
        make = getattr(typed, "model_json_schema", None) or adapter_of(typed).json_schema
        takes_generator = inspect.signature(make).parameters.keys() & {"schema_generator", "kwargs"}
        schema: dict[str, Any] = make(schema_generator=ParsableSchema) if takes_generator else make()
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
        raise TypeError(f"the types of {what} have no JSON Schema: {str(error).splitlines()[0]}") from None
    for part in list(subschemas(schema)):
        # A class drops the keys that it does not know, so a model is kept from writing any.
        if part.get("type") == "object" and part.keys() & {"properties", "patternProperties"}:
            part.setdefault("additionalProperties", False)
    return schema


@guarded
def adapter_of(typed: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    if isinstance(typed, TypeAdapter):
        return typed
    if sys.version_info < (3, 12) and inspect.isfunction(typed):  # one that only stands for a tool
        hints = typing.get_type_hints(
            typed, vars(sys.modules.get(typed.__module__, sys)), include_extras=True
        )
        typed.__annotations__ = {name: _with_new_typed_dicts(hint) for name, hint in hints.items()}
    elif sys.version_info < (3, 12):
        typed = _with_new_typed_dicts(typed)
    return TypeAdapter(typed)


def _is_type(given: Any) -> bool:
    return not isinstance(given, Mapping) and given is not True


def _with_new_typed_dicts(hint: Any, within: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, pydantic takes a TypedDict only from typing_extensions."""
    import typing_extensions as new

    if typing.is_typeddict(hint) and hint not in within:
        fields = {
            name: _with_new_typed_dicts(each, (*within, hint))
            for name, each in typing.get_type_hints(hint, include_extras=True).items()
        }
        for name, each in fields.items():
            if name in hint.__optional_keys__ and typing.get_origin(each) not in (
                new.Required,
                new.NotRequired,
            ):
                fields[name] = new.NotRequired[each]
        return typing.cast(Any, new.TypedDict)(hint.__name__, fields)
    old = getattr(hint, "__args__", ()) if typing.get_origin(hint) else ()
    arguments = tuple(_with_new_typed_dicts(each, within) for each in old)
    if all(map(operator.is_, arguments, old)):
        return hint
    if isinstance(hint, types.UnionType):
        return reduce(operator.or_, arguments)
    return hint.copy_with(arguments) if hasattr(hint, "copy_with") else typing.get_origin(hint)[arguments]
