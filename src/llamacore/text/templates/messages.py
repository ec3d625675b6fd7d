"""Checks OpenAI-style messages and tools, and puts them in the shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, with text parts joined and tool-call arguments parsed."""
    copies = _dicts(messages, "messages")
    if not copies:
        raise ValueError("messages is empty; give at least one, such as {'role': 'user', 'content': 'Hi'}")
    for index, message in enumerate(copies):
        where = f"messages[{index}]"
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not role:
            raise ValueError(f"{where} needs a 'role', such as 'system', 'user', 'assistant' or 'tool'")
        if content is not None:
            message["content"] = _text(content, f"{where}['content']")
        elif role != "assistant":
            raise ValueError(f"{where} has no 'content'; only an assistant's message may go without")
        # Templates ask `'tool_calls' in message`, and clients send None or [] for "no calls".
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _parse_arguments(call) for call in _dicts(calls, f"{where}['tool_calls']")
            ]
        else:
            message.pop("tool_calls", None)
    return copies


def normalize_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]] | None:
    """None for no tools, since some templates announce tools whenever they are `not none`."""
    return None if tools is None else _dicts(tools, "tools") or None


def _dicts(items: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise TypeError(f"{where} must be a list of dicts, not {type(items).__name__}")
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise TypeError(f"{where}[{index}] must be a dict, not {type(item).__name__}")
    return [dict(item) for item in items]


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise TypeError(f"{where} must be a str or a list of text parts, not {type(content).__name__}")
    parts = _dicts(content, where)
    for index, part in enumerate(parts):
        if part.get("type") != "text":
            raise ValueError(f"{where}[{index}] has the type {part.get('type')!r}; only 'text' is supported")
        if not isinstance(part.get("text"), str):
            raise TypeError(f"{where}[{index}] needs a str under 'text'")
    return "".join(part["text"] for part in parts)


def _parse_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends the arguments as JSON text, which a template would encode a second time."""
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:  # a model may have written it, and the history should show what it wrote
        return call
    return call | {"function": {**function, "arguments": arguments}} if isinstance(arguments, dict) else call
