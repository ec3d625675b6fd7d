"""Sorts a reply into text, reasoning and tool calls as it arrives."""

import hashlib
import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from llamacore.text.replies.events import Reasoning, ReplyEvent, Text, ToolCall, ToolCallDelta

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Emit: TypeAlias = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")
# Outside a string, and in one.
_JSON_MARKS = re.compile(r'["{}\[\],\s<]'), re.compile(r'"|\\')


class Reader:
    """Reads a text that is still arriving. Each method is a generator, which yields when it needs more."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self, *marks: str) -> Reading[str | None]:
        """The first of the marks that comes next."""
        for mark in marks:
            while (
                not self.ended and len(rest := self._ahead(len(mark))) < len(mark) and mark.startswith(rest)
            ):
                yield
            if self.text.startswith(mark, self.at):
                return mark
        return None

    def take(self, *marks: str) -> Reading[str | None]:
        mark = yield from self.peek(*marks)
        self.at += len(mark or "")
        return mark

    def word(self, *marks: str) -> Reading[str | None]:
        """`take`, after any whitespace."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if self.ended:
                return None
            yield
        self.at = found.start()
        return (yield from self.take(*marks))

    def words(self, *marks: str) -> Reading[bool]:
        """Takes each in turn, up to the first that is not there."""
        for mark in marks:
            if not (yield from self.word(mark)):
                return False
        return True

    def until(self, *marks: str, emit: Emit = len, trim: bool = False) -> Reading[str]:
        """Up to the next mark or the end. With `trim`, it stops before the whitespace in front of a mark."""
        start, pattern = self.at, re.compile("|".join(map(re.escape, marks)) or "(?!)")
        while True:
            found = pattern.search(self.text, self.at)
            end = found.start() if found else len(self.text) if self.ended else self._first_unsure(marks)
            piece = self.text[self.at : end]
            if piece := piece.rstrip() if trim and marks and (found or not self.ended) else piece:
                self.at += len(piece)
                emit(piece)
            if found or self.ended:
                return self.text[start : self.at]
            yield

    def json(self, emit: Emit = len) -> Reading[str]:
        """The text of one JSON value, as far as its quotes and brackets tell."""
        yield from self.word()
        start = scanned = self.at
        depth, quoted, done = 0, False, False
        while True:
            while not done and (found := _JSON_MARKS[quoted].search(self.text, scanned)):
                mark, scanned = found[0], found.end()
                if mark == "\\":
                    scanned += 1
                elif mark == "<" or (depth == 0 and mark not in '"{['):
                    scanned, done = found.start(), True
                else:
                    quoted ^= mark == '"'
                    depth += (mark in "{[") - (mark in "}]")
                    done = depth == 0 and not quoted
            end = scanned if done else len(self.text)
            if end > self.at:
                emit(self._ahead(end - self.at))
            self.at, scanned = end, max(scanned, end)
            if done or self.ended:
                return self.text[start:end]
            yield

    def _ahead(self, length: int) -> str:
        return self.text[self.at : self.at + length]

    def _first_unsure(self, marks: tuple[str, ...]) -> int:
        """Where the text's end may be the start of a mark."""
        first = max(self.at, len(self.text) - max(map(len, marks), default=0))
        starts = (i for i in range(first, len(self.text)) for mark in marks if mark.startswith(self.text[i:]))
        return next(starts, len(self.text))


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
