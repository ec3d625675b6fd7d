"""Gathers a reply's text, reasoning and tool calls as it arrives."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from llamacore.text.replies.detokenizer import Stops
from llamacore.text.replies.events import Reasoning, ReplyEvent, Text, ToolCall, ToolCallDelta
from llamacore.text.replies.reader import Parsing, Reader


class Reply(Reader):
    """`read` takes it to its end. `tools` has each one's schema, and `salt` makes the calls' ids."""

    def __init__(
        self,
        read: "Callable[[Reply], Parsing[None]]",
        tools: Mapping[str, Any],
        salt: str = "",
        stops: Sequence[str] = (),
        several: bool = True,
    ) -> None:
        super().__init__()
        self.tools, self._salt, self.stops, self.several = tools, salt, Stops(stops), several
        self.said: list[str] = []
        self.thought: list[str] = []
        self.calls: list[ToolCall] = []
        self.is_thinking = False
        self.held: list[ReplyEvent] | None = None  # the events of calls that may yet prove to be reasoning
        self._events: list[ReplyEvent] = []
        self._parsing = read(self)

    def push(self, piece: str, *, last: bool, whole: bool) -> list[ReplyEvent]:
        self.text += piece
        self.ended, self.cut = last, last and not whole
        next(self._parsing, None)
        if last:
            self._release(self.stops.finish())
            self._events += self.held or ()
        events, self._events = self._events, []
        return events

    def say(self, text: str) -> None:
        self._release(self.stops.push(text))

    def think(self, text: str) -> None:
        self.thought.append(text)
        self._events.append(Reasoning(text))

    def open_call(self, name: str) -> None:
        self._release(self.stops.finish())
        # Mistral's template takes nine letters or digits, and nothing else.
        id = hashlib.sha256(f"{self._salt} {len(self.calls)}".encode()).hexdigest()[:9]
        self.calls.append(ToolCall(id, name, None, ""))
        self._add_delta(id, name, "")

    def add_arguments(self, text: str) -> None:
        self.calls[-1] = replace(self.calls[-1], arguments_json=self.calls[-1].arguments_json + text)
        self._add_delta(None, None, text)

    def add_characters(self, text: str) -> None:
        """To a string among the arguments."""
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def close_call(self) -> None:
        arguments = loads(self.calls[-1].arguments_json)
        self.calls[-1] = replace(self.calls[-1], arguments=arguments if isinstance(arguments, dict) else None)

    def _add_delta(self, id: str | None, name: str | None, text: str) -> None:
        events = self._events if self.held is None else self.held
        events.append(ToolCallDelta(len(self.calls) - 1, id, name, text))

    def _release(self, text: str) -> None:
        if text:
            self.said.append(text)
            self._events.append(Text(text))


def loads(text: str) -> Any:
    """`...` if it is not JSON."""
    try:
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return ...
