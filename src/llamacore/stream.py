"""Text as it is generated."""

from __future__ import annotations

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
        self, state: State, request: Request, on_finish: Callable[[Completion], None] | None = None
    ) -> None:
        self._generation: Generation | None = None
        self._lock = threading.RLock()
        self._advancing = False
        self._unread: deque[str] = deque()
        self._on_finish = on_finish
        self._result: Completion | None = None
        state.__enter__()
        self._state: State | None = state
        self._generation = Generation(state, request)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        with self._lock:
            while not self._unread and self._generation:
                self._advance(self._generation)
            if not self._unread:
                raise StopIteration
            return self._unread.popleft()

    @property
    def result(self) -> Completion:
        """The completion. If the stream is still open, this first generates the rest of it."""
        with self._lock:
            while self._generation:
                self._advance(self._generation)
            assert self._result is not None
            return self._result

    def close(self) -> None:
        """Stop generating. If the text was not finished, the result's reason is "cancelled"."""
        if generation := self._generation:
            generation.cancelled = True
        with self._lock:
            self._unread.clear()
            if not self._advancing:  # else this is a signal handler, and the interrupted call will end it
                self._end()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_state", None):
            self.close()

    def _advance(self, generation: Generation) -> None:
        if self._advancing:
            raise RuntimeError("a stream cannot be read by a signal handler that interrupted it")
        failed = True
        try:
            self._advancing = True
            if piece := generation.advance():
                self._unread.append(piece)
            failed = False
        except Cancelled:
            pass
        finally:
            self._advancing = False
            if failed or generation.finish_reason:
                self._end()

    def _end(self) -> None:
        generation, self._generation = self._generation, None
        state, self._state = self._state, None
        try:
            if generation:
                self._result = generation.completion()
                if generation.finish_reason and self._on_finish:
                    self._on_finish(self._result)
        finally:
            self._on_finish = None
            if state:
                state.__exit__()
