"""Checks OpenAI-style messages and tools, and puts them in the shape that chat templates expect."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from llamacore.images.decoding import is_data_url
from llamacore.text.templates.probes import image_mark

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
# The second row tells a model nothing that it needs, but clients send it back with a reply.
_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}
_KEYS |= {"id", "annotations", "parsed", "cache_control", "provider_specific_fields", "metadata"}
_KEYS |= {"reasoning_details", "thinking_blocks"}  # which repeat the reasoning, for other providers
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # also the types of a content's parts
_IMAGE_PARTS = ("image", "image_url")
_MEDIA_KEYS = ("images", "audio")  # a template that reads these writes only a placeholder


def normalize_messages(messages: Sequence[Message], images: list[Any] | None = None) -> list[dict[str, Any]]:
    """Copies in one form: text in `content` and `reasoning_content`, and whole calls and results.

    Each image is appended to `images`, and leaves a mark with its index in the text.
    """
    images = [] if images is None else images
    # Templates ask whether a key is there, and clients send None or [] for what a message does not have.
    copies = [
        {key: value for key, value in message.items() if not _is_blank(value)}
        for message in dicts(messages, "messages")
    ]
    if not copies:
        raise ValueError("messages is empty; give at least one, such as {'role': 'user', 'content': 'Hi'}")
    for index, (message, given) in enumerate(zip(copies, messages, strict=True)):
        where, role = f"messages[{index}]", message.get("role")
        if not isinstance(role, str) or not role:
            raise ValueError(f"{where} needs a 'role', such as 'system', 'user', 'assistant' or 'tool'")
        refusal, content = message.pop("refusal", None), given.get("content")
        if role == "assistant":
            content = _without_reasoning(message, content or refusal or content, where)
        if content is not None:
            message["content"] = _text(content, f"{where}['content']", images)
        elif role in ("assistant", "tool"):
            message["content"] = None if "tool_calls" in message else ""
        else:
            raise ValueError(f"{where} has no 'content'; only an assistant's or a tool's may go without")
        if "tool_calls" in message:
            calls = enumerate(dicts(message["tool_calls"], f"{where}['tool_calls']"))
            message["tool_calls"] = [_whole_call(call, index, place) for place, call in calls]
    return _with_matched_results(copies)


def replace_images(messages: Sequence[Message], replace: Callable[[Any, str], Any]) -> list[Message]:
    """The messages, with `replace(image, where it is)` for each image."""

    def replaced(part: Any, where: str) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in _IMAGE_PARTS:
            return part
        image = replace(_image_in(part, where), f"the image in {where}")
        if is_data_url(image):  # as OpenAI spells it
            return {"type": "image_url", "image_url": {"url": image}}
        return {"type": "image", "image": image}

    out = list(messages)
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            content = [replaced(part, f"messages[{index}]['content'][{i}]") for i, part in enumerate(parts)]
            out[index] = {**message, "content": content}
    return out


def check_known(messages: Sequence[Message], source: str) -> None:
    """Refuses a role or a key that is not OpenAI's and that the template's source does not name."""
    for role in {message["role"] for message in messages}.difference(_ROLES):
        if not knows_role(source, role):
            raise ValueError(
                f"the chat template does not know the role {role!r}; use one of {', '.join(_ROLES)}"
            )
    for key in {key for message in messages for key in message if message[key] not in ("", False)} - _KEYS:
        if key in _MEDIA_KEYS or not re.search(rf"""[.'"]{re.escape(str(key))}\b""", source):
            way_out = "give them as parts of its content" if key == "images" else "remove it"
            raise ValueError(f"a message has the key {key!r}, which the model would not see; {way_out}")


def knows_role(source: str, role: str) -> bool:
    """Whether a statement of the template has both the word `role` and this one as a string."""
    return any(
        "role" in statement and (f"'{role}'" in statement or f'"{role}"' in statement)
        for statement in re.split("{%|%}", source)
    )


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def dicts(items: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise TypeError(f"{where} must be a list of dicts, not {type(items).__name__}")
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise TypeError(f"{where}[{index}] must be a dict, not {type(item).__name__}")
    return [dict(item) for item in items]


def _text(content: object, where: str, images: list[Any] | None = None) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise TypeError(f"{where} must be a str or a list of parts, not {type(content).__name__}")
    texts, kinds = [], ("text",) if images is None else ("text", *_IMAGE_PARTS)
    for index, part in enumerate(dicts(content, where)):
        if (kind := part.get("type")) not in kinds:
            raise ValueError(f"{where}[{index}] has the type {kind!r}; use {' or '.join(map(repr, kinds))}")
        if images is not None and kind != "text":
            texts.append(image_mark(len(images)))
            images.append(_image_in(part, f"{where}[{index}]"))
        elif isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise TypeError(f"{where}[{index}] needs a str under 'text'")
    return "".join(texts)


def _image_in(part: Mapping[str, Any], where: str) -> Any:
    if (image := part.get(part["type"])) is None:
        raise ValueError(f"{where} needs its image under {part['type']!r}")
    if part["type"] == "image":
        return image
    url = image.get("url") if isinstance(image, Mapping) else image
    if not is_data_url(url):
        raise ValueError(
            f"{where} needs a URL of the form 'data:image/png;base64,...', since no address is fetched"
        )
    return url


def _without_reasoning(message: dict[str, Any], content: Any, where: str) -> Any:
    """The rest of the content, once the reasoning has moved to `reasoning_content` from wherever it was."""
    thoughts = [message.pop(key, "") for key in _REASONING_KEYS]
    if isinstance(content, list | tuple):
        parts = dicts(content, f"{where}['content']")
        content = [part for part in parts if part.get("type") not in _REASONING_KEYS]
        kinds = ((part, part["type"]) for part in parts if part.get("type") in _REASONING_KEYS)
        thoughts.append("".join(_text(part.get(kind, part.get("text", "")), where) for part, kind in kinds))
    if thought := next(filter(None, thoughts), None):
        message["reasoning_content"] = _text(thought, f"the reasoning of {where}")
    return content


def _whole_call(call: dict[str, Any], index: int, place: int) -> dict[str, Any]:
    function = call.pop("function", None) or {key: call.pop(key, None) for key in ("name", "arguments")}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"messages[{index}]['tool_calls'][{place}] needs a 'function' with a 'name'")
    own = {"id": str(call.get("id") or f"c{index:05}{place:03}"), "type": "function"}
    return (
        call | own | {"function": {"name": function["name"], "arguments": _parsed(function.get("arguments"))}}
    )


def _parsed(arguments: Any) -> dict[str, Any] | str:
    """OpenAI sends the arguments as JSON text, which a template would encode a second time."""
    if isinstance(arguments, Mapping):
        return dict(arguments)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    try:
        value = json.loads(text.strip() or "null")
    except (ValueError, RecursionError):  # a model may have written it, and the history should show that
        return text
    return value if isinstance(value, dict) else text if value else {}


def _with_matched_results(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Results get their calls' ids and names, and their order, since templates go by any one of the three."""
    out: list[dict[str, Any]] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and out and (calls := out[-1].get("tool_calls")):
            places = {call["id"]: place for place, call in enumerate(calls)}
            places = places if len(places) == len(calls) else {}
            known = [places.get(str(result.get("tool_call_id"))) for result in run]
            free = iter(sorted(set(range(len(calls))).difference(known)))
            order = [next(free, len(calls) - 1) if place is None else place for place in known]
            run = [
                {"name": calls[place]["function"]["name"]} | result | {"tool_call_id": calls[place]["id"]}
                for place, result in sorted(zip(order, run, strict=True), key=itemgetter(0))
            ]
        out += run
    return out
