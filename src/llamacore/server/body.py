"""A request's body, from bytes to checked fields."""

import math
from typing import Any, TypeVar

import anyio
import numpy as np
from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from llamacore.server.errors import ApiError
from llamacore.server.limits import Limits

_Fields = TypeVar("_Fields", bound=BaseModel)

_LISTS = ("messages", "tools", "logit_bias", "input", "documents")
_SCHEMAS = ("response_format", "json_schema", "tools")
CLIENT_LEFT = 499  # nginx's status for it. No client sees it, but the metrics do.


async def read(request: Request, limits: Limits) -> bytes:
    def check(size: int) -> None:
        if size > limits.body_bytes:
            raise ApiError(f"the body is larger than the limit of {limits.body_bytes} bytes", status=413)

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
