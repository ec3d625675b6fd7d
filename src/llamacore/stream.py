"""Text as it is generated."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from llamacore.completion import Completion, Event
from llamacore.runtime.generation import Generation
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.state import State
from llamacore.text.replies.events import Text

if TYPE_CHECKING:
    from llamacore.model import Model


class Stream:
    """An iterator of pieces of text, each valid Unicode. The work starts when it is first read.

    Closing it, leaving its `with` block or dropping it stops the work. Any thread may close it.
    """

    def __init__(
        self,
        model: Model,
        state: State,
        request: CheckedRequest,
        on_end: Callable[[Completion], None] | None = None,
    ) -> None:
        self._lock = threading.RLock()
        self._reading_in: int | None = None  # the process in which a call is advancing it
        self._cancelled = False
        self._model, self._on_end = model, on_end
        self._result: Completion | None = None
        self._generation = Generation(model._scheduler, state, request)
        # Python discards a KeyboardInterrupt that lands in a finalizer, so only an open stream has one.
        self._on_drop = weakref.finalize(self, self._generation.release)
        self._on_drop.atexit = False
        try:
            self._generation.start()
        except BaseException:
            self._release()
            raise

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        try:
            for event in self.events():
                if isinstance(event, Text):
                    return event.text
        except KeyboardInterrupt:  # a notebook keeps the traceback, and with it the stream
            self.close()
            raise
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """Iterate each `Token` as drawn, and each `Text`, `Reasoning` or `ToolCallDelta` once certain."""
        try:
            while True:
                self._advance(to_end=False)
                if (event := self._pop()) is None:
                    return
                yield event
        except KeyboardInterrupt:
            self.close()
            raise

    @property
    def result(self) -> Completion:
        """The completion. If the stream is still open, this first generates the rest of it."""
        self._advance(to_end=True)
        assert self._result is not None
        return self._result

    def close(self) -> None:
        """Stop generating. If the text was not finished, the result's reason is "cancelled".

        This never waits: a call that is reading the stream ends it when it next looks.
        """
        self._cancelled = True
        self._generation.events.clear()
        self._model._scheduler.withdraw(self._generation.job)
        if self._lock.acquire(blocking=False):
            try:
                if self._reading_in is None:
                    self._end()
            finally:
                self._lock.release()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pop(self) -> Event | None:
        try:
            return self._generation.events.popleft()
        except IndexError:
            return None

    def _advance(self, *, to_end: bool, waits: bool = True) -> bool:
        """Go on to the next event, or to the end. Returns False if that would need a wait."""
        process, generation = os.getpid(), self._generation
        if self._reading_in not in (None, process):
            raise RuntimeError("another thread was reading this stream when the process forked")
        with self._lock:
            if self._reading_in is not None:
                raise RuntimeError("a stream cannot be read by a signal handler that interrupted it")
            try:
                self._reading_in = process
                while not (self._cancelled or generation.finish_reason) and (to_end or not generation.events):
                    if generation.advance():
                        continue
                    if not waits:
                        return False
                    self._model._scheduler.wait([generation.job])
            except BaseException:
                self._cancelled = True
                raise
            finally:
                self._reading_in = None
                if self._cancelled or generation.finish_reason:
                    self._end()
        if self._cancelled:  # perhaps while this call still held the lock
            self.close()
        return True

    def _end(self) -> None:
        try:
            if self._result is None:
                self._result = self._generation.completion()
                if self._on_end:
                    self._on_end(self._result)
        finally:
            self._release()

    def _release(self) -> None:
        self._generation.release()
        self._on_drop.detach()


class AsyncStream:
    """A `Stream` for `async for`. Cancelling the task that reads it also stops the work."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._waiting = False

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> str:
        while (event := await self._next_event()) is not None:
            if isinstance(event, Text):
                return event.text
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        """Like `Stream.events`."""
        while (event := await self._next_event()) is not None:
            yield event

    async def finish(self) -> Completion:
        """Generate the rest, and return the completion."""
        await self._advance(to_end=True)
        return self.result

    @property
    def result(self) -> Completion:
        """The completion, once the stream has ended or is closed."""
        if self._stream._result is None:
            raise RuntimeError("the stream has not ended. Read it to its end, or await its finish()")
        return self._stream._result

    def close(self) -> None:
        """Like `Stream.close`."""
        self._stream.close()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _next_event(self) -> Event | None:
        await self._advance(to_end=False)
        return self._stream._pop()

    async def _advance(self, *, to_end: bool) -> None:
        if self._waiting:
            raise RuntimeError("another task is reading this stream")
        stream = self._stream
        try:
            self._waiting = True
            while not stream._advance(to_end=to_end, waits=False):
                await stream._model._proxy.wait(stream._generation.job)
        except BaseException:
            stream.close()
            raise
        finally:
            self._waiting = False
