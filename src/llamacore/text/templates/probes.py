"""Small conversations whose texts are marks, so that a prompt shows which of them a template keeps."""

import os
import re
from typing import Any

Json = dict[str, Any]

# A mark is all digits, so that tojson, upper and trim leave it alone, and random, so that no text holds it.
_STEM = str(int.from_bytes(os.urandom(8), "big") | 1 << 64)
_MARK = re.compile(_STEM + "([0-9]{7})")
_IMAGE_STEM = str(int.from_bytes(os.urandom(16), "big") | 1 << 127)
IMAGE_MARK = re.compile(_IMAGE_STEM + "([0-9]{7})")


class UnusableTemplateError(ValueError):
    """The template does not compile or passes a limit, so other messages would fare no better."""


def mark(number: int) -> str:
    return f"{_STEM}{number:07}"


def image_mark(index: int) -> str:
    """Holds an image's place in a message's text."""
    return f"{_IMAGE_STEM}{index:07}"


def marks_in(value: object) -> set[int]:
    return set(map(int, _MARK.findall(str(value))))


def call(number: int) -> Json:
    function = {"name": f"function_{number}", "arguments": {"key": mark(100 + number)}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number: int) -> Json:
    ids = {"tool_call_id": f"call{number:05}", "name": f"function_{number}"}
    return {"role": "tool", **ids, "content": mark(200 + number)}


def tool(**properties: Any) -> Json:
    properties = properties or {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": "function_0", "description": mark(300), "parameters": parameters}
    return {"type": "function", "function": function}


def conversation(outline: str) -> list[Json]:
    """Each word is a role, `silence`, `call`, `calls`, `text+call`, or `result` for the calls before it."""
    messages: list[Json] = []
    for index, word in enumerate(outline.split()):
        if word == "result":
            messages += map(result, range(2 if "calls" in outline else 1))
        elif word == "silence":
            messages.append({"role": "assistant", "content": ""})
        elif "call" in word:
            calls = [call(0), call(1)] if word == "calls" else [call(0)]
            text = mark(index) if word == "text+call" else ""
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        else:
            messages.append({"role": word, "content": mark(index)})
    return messages
