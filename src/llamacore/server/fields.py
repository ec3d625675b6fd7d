"""What all requests' fields have in common: none is ever dropped if it could change the result."""

import json
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from llamacore.server.errors import ApiError

Json: TypeAlias = dict[str, Any]

# Labels and hints, whose values change no result.
_IGNORED = {
    "model",
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}


class Fields(BaseModel):
    """A null is the same as no value."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    neutral: ClassVar[Json] = {}
    """Unsupported fields, each with the value at which it does nothing."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
        for name, value in given.items():
            if name not in cls.model_fields and value != cls.neutral.get(name):
                but = f" except as {json.dumps(cls.neutral[name])}" if name in cls.neutral else ""
                raise ApiError(f"{name} is not supported{but}", name[:100], code="unsupported_parameter")
        return given


def _strings(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("must be a string or a list of strings")
    return items


Strings: TypeAlias = Annotated[list[str], BeforeValidator(_strings)]
