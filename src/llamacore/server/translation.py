"""The parts of a chat request, as the Responses and Messages APIs make them from their own."""

from collections.abc import Iterator, Mapping
from typing import Any

from llamacore.server.body import Json
from llamacore.server.errors import ApiError

# They say how a host loads, calls or streams a tool. Here the model sees all tools, and calls them directly.
_TOOL_HINTS = ("type", "allowed_callers", "defer_loading", "eager_input_streaming", "output_schema")


def parts(content: Any, where: str, text_type: str) -> Iterator[tuple[Any, str]]:
    """Each part of a content, and its place. A string is one part."""
    if isinstance(content, str):
        content = [{"type": text_type, "text": content}]
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a string or a list", where)
    return ((part, f"{where}[{index}]") for index, part in enumerate(content))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: Any, where: str) -> Json:
    if not (isinstance(url, str) and url.startswith("data:")):
        raise ApiError(f"{where} must hold its image in base64, since no address or file is fetched", where)
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(tool: Json, where: str, kind: str) -> Json:
    """`kind` is the API's type for a tool that the client runs. The library checks the other keys."""
    if tool.get("type") not in (None, kind):
        fault = (
            f"{where} has the type {tool['type']!r}. This server has no built-in tools, only {kind!r} ones"
        )
        raise ApiError(fault, f"{where}.type", code="unsupported_parameter")
    return {"type": "function", "function": {key: tool[key] for key in tool if key not in _TOOL_HINTS}}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def response_format(given: Json | None, where: str) -> Json | None:
    match given:
        case None:
            return None
        case {"type": "json_schema", "schema": dict() as schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"type": "text" | "json_object" as kind} if given.get("schema") is None:
            return {"type": kind}
    raise ApiError(f"{where} must have the type 'text', 'json_object', or 'json_schema' with a schema", where)


def unreadable(value: Any, where: str, needs: Mapping[str, str]) -> ApiError:
    """`needs` has each type that may stand there, with what it must hold."""
    kind = value.get("type") if isinstance(value, dict) else None
    if isinstance(kind, str) and kind in needs:
        return ApiError(f"{where} has the type {kind!r}, so it needs {needs[kind]}", where)
    found = f"has the type {kind!r}" if kind else "is not an object with a type"
    return ApiError(f"{where} {found}. Here the server takes only {', '.join(needs)}", where)
