"""Python's types as JSON Schemas."""

from typing import Any

from llamacore.text.guard import guarded
from llamacore.text.schemas.parts import subschemas


@guarded
def typed_schema(typed: Any, what: str) -> dict[str, Any]:
    """Of a class's fields or a function's arguments."""
    from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

    if typed is BaseModel:
        raise TypeError(f"{what} must be a subclass of pydantic.BaseModel with fields, not BaseModel itself")
    try:
        own = getattr(typed, "model_json_schema", None)
        return closed(own() if own else TypeAdapter(typed).json_schema())
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
        raise TypeError(f"the types of {what} have no JSON Schema: {str(error).splitlines()[0]}") from None


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A class drops the keys that it does not know, so a model is kept from writing any."""
    for part in list(subschemas(schema)):
        if part.get("type") == "object" and "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema
