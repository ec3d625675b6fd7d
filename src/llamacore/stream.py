"""Text as it is generated."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from llamacore.completion import Completion, Event, Token
from llamacore.runtime.reading import Reading
from llamacore.text.replies.events import Text


class _Base:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        reading.close_with(self)

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt, which is known before any work."""
        return self._reading.prompt_tokens

    @property
    def prompt_logprobs(self) -> list[Token] | None:
        """Those of the completion, which are there by the first event. None until then."""
        return self._reading.prompt_logprobs

    def close(self) -> None:
        """Stop generating. If the text was not finished, the result's reason is "cancelled". Never waits."""
        self._reading.close()


class Stream(_Base):
    """An iterator of pieces of text, each valid Unicode. The work starts when it is first read.

    Closing it, leaving its `with` block or dropping it stops the work. Any thread may close it.
    """

    def __iter__(self) -> Iterator[str]:
        return self._reading.looped_by(self._read(texts=True))

    def __next__(self) -> str:
        try:
            self._reading.held()
            return next(self._read(texts=True))  # type: ignore[no-any-return]
        except KeyboardInterrupt:
            self.close()
            raise

    def events(self) -> Iterator[Event]:
        """Iterate each `Token` as sampled, and each `Text`, `Reasoning` or `ToolCallDelta` once certain."""
        return self._reading.looped_by(self._read(texts=False))

    @property
    def result(self) -> Completion:
        """The completion. If the stream is still open, this first generates the rest of it."""
        self._reading.advance(to_end=True)
        assert self._reading.result is not None
        return self._reading.result

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, *, texts: bool) -> Iterator[Any]:
        try:
            while self._reading.advance(to_end=False) and (event := self._reading.pop()) is not None:
                if not texts:
                    yield event
                elif isinstance(event, Text):
                    yield event.text
        except KeyboardInterrupt:  # a notebook keeps the traceback, and with it the stream
            self.close()
            raise


class AsyncStream(_Base):
    """A `Stream` for `async for`. Cancelling the task that reads it also stops the work."""

    def __aiter__(self) -> AsyncIterator[str]:
        return self._reading.looped_by(self._pieces())

    async def __anext__(self) -> str:
        self._reading.held()
        if (piece := await self._next_piece()) is None:
            raise StopAsyncIteration
        return piece

    def events(self) -> AsyncIterator[Event]:
        """Like `Stream.events`."""
        return self._reading.looped_by(self._events())

    async def finish(self) -> Completion:
        """Generate the rest, and return the completion."""
        await self._reading.advance_async(to_end=True)
        return self.result

    @property
    def result(self) -> Completion:
        """The completion, once the stream has ended or is closed."""
        if self._reading.result is None:
            raise RuntimeError("the stream has not ended. Read it to its end, or await its finish()")
        return self._reading.result

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _pieces(self) -> AsyncIterator[str]:
        while (piece := await self._next_piece()) is not None:
            yield piece

    async def _events(self) -> AsyncIterator[Event]:
        while (event := await self._next_event()) is not None:
            yield event

    async def _next_piece(self) -> str | None:
        while (event := await self._next_event()) is not None:
            if isinstance(event, Text):
                return event.text
        return None

    async def _next_event(self) -> Event | None:
        await self._reading.advance_async(to_end=False)
        return self._reading.pop()
