"""Sorts a reply into text, reasoning and tool calls as it arrives."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llamacore.text.replies.events import Reasoning, ReplyEvent, Text, ToolCall, ToolCallDelta
from llamacore.text.replies.reader import Reader, Reading


class Reply(Reader):
    """`read` takes it to its end. `tools` has each one's schema, and `salt` makes the calls' ids.

    With `has_answer`, a schema or a pattern governs the text, and a mark within that is only text.
    """

    def __init__(
        self,
        read: "Callable[[Reply], Reading[None]]",
        tools: Mapping[str, Any],
        salt: str,
        *,
        has_answer: bool,
    ) -> None:
        super().__init__()
        self.tools, self._salt, self.has_answer = tools, salt, has_answer
        self.cut = False  # something else than the model ended it
        self.said: list[str] = []
        self.thought: list[str] = []
        self.calls: list[ToolCall] = []
        self._events: list[ReplyEvent] = []
        self._reading = read(self)

    def push(self, piece: str, *, last: bool, whole: bool) -> list[ReplyEvent]:
        self.text += piece
        self.ended, self.cut = last, last and not whole
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def say(self, text: str) -> None:
        self.said.append(text)
        self._events.append(Text(text))

    def think(self, text: str) -> None:
        self.thought.append(text)
        self._events.append(Reasoning(text))

    def open_call(self, name: str) -> None:
        # Mistral's template takes nine letters or digits, and nothing else.
        id = hashlib.sha256(f"{self._salt} {len(self.calls)}".encode()).hexdigest()[:9]
        self._events.append(ToolCallDelta(len(self.calls), id, name, ""))
        self.calls.append(ToolCall(id, name, None, ""))

    def add_arguments(self, text: str) -> None:
        self.calls[-1] = replace(self.calls[-1], arguments_json=self.calls[-1].arguments_json + text)
        self._events.append(ToolCallDelta(len(self.calls) - 1, None, None, text))

    def add_characters(self, text: str) -> None:
        """To a string among the arguments."""
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def close_call(self) -> None:
        arguments = loads(self.calls[-1].arguments_json)
        self.calls[-1] = replace(self.calls[-1], arguments=arguments if isinstance(arguments, dict) else None)


def loads(text: str) -> Any:
    """`...` if it is not JSON."""
    try:
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return ...
