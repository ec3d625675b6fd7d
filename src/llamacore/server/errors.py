"""Errors, in Anthropic's shape on its routes and in OpenAI's on all others."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse
from starlette.types import Scope

from llamacore import ContextOverflowError, Model, OutOfMemoryError, UnsupportedModelError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_CODES: dict[type, str] = {ContextOverflowError: "context_length_exceeded", OutOfMemoryError: "out_of_memory"}
_LONGEST_MESSAGE = 2000  # one may quote the request


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self, scope: Scope | None = None) -> dict[str, Any]:
        message = str(self)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        if scope and "/v1/messages" in scope["path"]:
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            if self.code == _CODES[ContextOverflowError]:  # it has no codes, so clients look for these words
                message = f"prompt is too long: {message}"
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope | None = None) -> JSONResponse:
        return JSONResponse(self.body(scope), self.status, self.headers)


def for_client(error: Exception) -> ApiError:
    """The details of a fault that is not the client's go to the log alone."""
    if isinstance(error, ApiError):
        return error
    logging.getLogger("llamacore").error("a request failed", exc_info=error)
    return ApiError(f"the server failed with {type(error).__name__}; its log has the details", status=500)


@contextmanager
def refusals(model: Model, name: str, fields: Collection[str]) -> Iterator[None]:
    """Make a 400 of what the library refuses. Its `param` is the first of `fields` that the message names."""
    try:
        yield
    except RecursionError:  # as in JSON that a string holds, such as an earlier call's arguments
        raise ApiError("a value in the request is nested too deeply") from None
    except (ValueError, TypeError, ContextOverflowError, OutOfMemoryError, UnsupportedModelError) as error:
        message = str(error).replace(str(model.path), name)
        param = next((word for word in re.findall(r"\w+", message[:200]) if word in fields), None)
        raise ApiError(message, param, code=_CODES.get(type(error))) from None
