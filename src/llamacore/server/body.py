"""A request's body, from bytes to checked fields. None is ever dropped if it could change the result."""

import json
import math
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

import anyio
import numpy as np
from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from llamacore.server.errors import ApiError
from llamacore.server.limits import Limits

Json: TypeAlias = dict[str, Any]

_Fields = TypeVar("_Fields", bound="Fields")

_LISTS = ("messages", "tools", "logit_bias", "input", "documents")
_SCHEMAS = ("response_format", "json_schema", "tools", "text", "output_config")
CLIENT_LEFT = 499  # nginx's status for it. No client sees it, but the metrics do.


class Fields(BaseModel):
    """A null is the same as no value."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    neutral: ClassVar[Json] = {}
    """Unsupported fields, each with the value at which it does nothing."""
    hints: ClassVar[set[str]] = {
        "user",
        "metadata",
        "safety_identifier",
        "service_tier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    }
    """Labels and hints, which are accepted with any value."""

    model: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        ignored = cls.hints.difference(cls.model_fields)
        given = {name: value for name, value in body.items() if value is not None and name not in ignored}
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


async def read(request: Request, most_bytes: int, limits: Limits) -> bytes:
    def check(size: int) -> None:
        if size > most_bytes:
            raise ApiError(f"the body is larger than the limit of {most_bytes} bytes", status=413)

    if (stated := request.headers.get("content-length", "")).isdecimal():
        check(int(stated))
    data = bytearray()
    try:
        with anyio.fail_after(limits.stall_seconds):
            async for chunk in request.stream():
                data += chunk
                check(len(data))
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {limits.stall_seconds} s", status=408) from None
    except ClientDisconnect:
        raise ApiError("the client left", status=CLIENT_LEFT) from None
    return bytes(data)


def parse(data: bytes, kind: type[_Fields], limits: Limits) -> _Fields:
    if _count_containers(data) > limits.json_containers:  # the parser would hold the GIL for all of them
        raise ApiError(f"the body has more objects and arrays than the limit of {limits.json_containers}")
    try:  # unlike the json module, this refuses lone surrogates, and deep nesting without recursing
        body = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    _check_values("the body", body, limits.json_depth)
    for name in _SCHEMAS:
        _check_values(name, body.get(name), limits.schema_depth)
    for name in _LISTS:
        if isinstance(items := body.get(name), list | dict) and len(items) > limits.items:
            raise ApiError(f"{name} has {len(items)} items, and the limit is {limits.items}", name)
    return validated(kind, body)


def validated(kind: type[_Fields], body: Json) -> _Fields:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])[1:]
        raise ApiError(f"{path}: {fault['msg'].removeprefix('Value error, ')}", path) from None


def _count_containers(data: bytes) -> int:
    codes = np.frombuffer(data.replace(rb"\\", b"").replace(rb"\"", b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    return outside_strings.count(b"[") + outside_strings.count(b"{")


def _check_values(name: str, value: Any, most_levels: int) -> None:
    param = name if name in _SCHEMAS else None
    level = [value]
    for _ in range(most_levels + 1):
        if set(map(type, level)).isdisjoint((float, dict, list)):  # as in a long list of token ids
            return
        if any(isinstance(each, float) and math.isinf(each) for each in level):
            raise ApiError(f"{name} has a number that is too large to be finite", param)
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    raise ApiError(f"{name} is nested more deeply than the limit of {most_levels} levels", param)
