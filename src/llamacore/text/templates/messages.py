"""Checks OpenAI-style messages and tools, and puts them in the shape that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
# The second row tells a model nothing that it needs, but clients send it back with a reply.
_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"}
_KEYS |= {"id", "annotations", "parsed", "cache_control", "provider_specific_fields", "metadata"}
_MEDIA_KEYS = ("images", "audio")  # a template that reads these writes only a placeholder


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, with text parts joined and tool-call arguments parsed."""
    # Templates ask whether a key is there, and clients send None or [] for what a message does not have.
    copies = [
        {key: value for key, value in message.items() if key == "content" or not _is_blank(value)}
        for message in _dicts(messages, "messages")
    ]
    if not copies:
        raise ValueError("messages is empty; give at least one, such as {'role': 'user', 'content': 'Hi'}")
    for index, message in enumerate(copies):
        where = f"messages[{index}]"
        if refusal := message.pop("refusal", None):
            message["content"] = message.get("content") or refusal
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not role:
            raise ValueError(f"{where} needs a 'role', such as 'system', 'user', 'assistant' or 'tool'")
        if content is not None:
            message["content"] = _text(content, f"{where}['content']")
        elif role != "assistant":
            raise ValueError(f"{where} has no 'content'; only an assistant's message may go without")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _parse_arguments(call) for call in _dicts(calls, f"{where}['tool_calls']")
            ]
    return copies


def check_known(messages: Sequence[Message], source: str) -> None:
    """Refuses a role or a key that is not OpenAI's and that the template's source does not name."""
    for role in {message["role"] for message in messages}.difference(_ROLES):
        if not knows_role(source, role):
            raise ValueError(
                f"the chat template does not know the role {role!r}; use one of {', '.join(_ROLES)}"
            )
    for key in {key for message in messages for key in message if message[key] not in ("", False)} - _KEYS:
        if key in _MEDIA_KEYS or not re.search(rf"""[.'"]{re.escape(str(key))}\b""", source):
            raise ValueError(f"a message has the key {key!r}, which the model would not see; remove it")


def knows_role(source: str, role: str) -> bool:
    """Whether a statement of the template has both the word `role` and this one as a string."""
    return any(
        "role" in statement and (f"'{role}'" in statement or f'"{role}"' in statement)
        for statement in re.split("{%|%}", source)
    )


def normalize_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]] | None:
    """None for no tools, since some templates announce tools whenever they are `not none`."""
    return None if tools is None else _dicts(tools, "tools") or None


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)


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
