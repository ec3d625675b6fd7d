"""Text as it is generated."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from llamacore.completion import Completion
from llamacore.runtime.generation import Cancelled, Generation
from llamacore.runtime.request import Request
from llamacore.runtime.state import State


class Stream:
    """An iterator of pieces of text, each valid Unicode. The work happens as it is read.

    Closing it, leaving its `with` block or dropping it stops the work. Any thread may close it.
    """

    def __init__(
        self, state: State, request: Request, on_end: Callable[[Completion], None] | None = None
    ) -> None:
        self._lock = threading.RLock()
        self._reading_in: int | None = None  # the process in which a call is advancing it
        self._unread: deque[str] = deque()
        self._on_end = on_end
        self._result: Completion | None = None
        self._generation = Generation(state, request)
        try:
            self._generation.start()
        except BaseException:
            self._generation.release()
            raise

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        self._advance(until=lambda: bool(self._unread))
        try:
            return self._unread.popleft()
        except IndexError:
            raise StopIteration from None

    @property
    def result(self) -> Completion:
        """The completion. If the stream is still open, this first generates the rest of it."""
        self._advance(until=lambda: False)
        assert self._result is not None
        return self._result

    def close(self) -> None:
        """Stop generating. If the text was not finished, the result's reason is "cancelled".

        This never waits: a call that is reading the stream ends it when it next looks.
        """
        self._generation.cancelled = True
        self._unread.clear()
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

    def _advance(self, until: Callable[[], bool]) -> None:
        process, generation = os.getpid(), self._generation
        if self._reading_in not in (None, process):
            raise RuntimeError("another thread was reading this stream when the process forked")
        with self._lock:
            if self._reading_in is not None:
                raise RuntimeError("a stream cannot be read by a signal handler that interrupted it")
            try:
                self._reading_in = process
                while self._result is None and not generation.finish_reason and not until():
                    if piece := generation.advance():
                        self._unread.append(piece)
            except BaseException as error:
                generation.cancelled = True
                if not isinstance(error, Cancelled):
                    raise
            finally:
                self._reading_in = None
                if generation.cancelled or generation.finish_reason:
                    self._end()
        if generation.cancelled:  # perhaps while this call still held the lock
            self.close()

    def _end(self) -> None:
        if self._result is None:
            self._result = self._generation.completion()
            if self._on_end:
                self._on_end(self._result)
        self._generation.release()
