"""The parts of a reply: text, reasoning and tool calls."""

import json
from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the text."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of the call at `index`. Only its first has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str
    """A piece of JSON."""


ReplyEvent: TypeAlias = Text | Reasoning | ToolCallDelta


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] | None
    """None if the call was cut short."""
    arguments_json: str = field(repr=False)

    def result(self, value: Any) -> dict[str, Any]:
        """The message that answers this call. A value that is not a str is written as JSON."""
        content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}
