"""Reading a generation, safely against other threads, signal handlers, interrupts and forks."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from llamacore.completion import Completion, Event, Token
from llamacore.runtime.generation import Generation
from llamacore.runtime.jobs import Job
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.sequence import Owner, SequenceState

_T = TypeVar("_T")


class Reading(Owner):
    """Claims a sequence for one request, and drives the scheduler for whoever reads the reply."""

    def __init__(
        self,
        runtime: Runtime,
        request: CheckedRequest,
        state: SequenceState | None = None,
        on_end: Callable[[Completion], None] | None = None,
        *,
        streams: bool = True,
    ) -> None:
        self.result: Completion | None = None
        self._runtime, self._state, self._on_end = runtime, state or runtime.disposable_state(), on_end
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._busy = self._awaited = self._cancelled = False
        self._loop: tuple[int, weakref.ref[object]] | None = None  # the thread and iterator of a `for` loop
        self._on_drop: weakref.finalize[[], object] | None = None
        self.prompt_tokens = len(request.prompt)
        self._generation = Generation(runtime.scheduler, self._state, request, streams)
        try:
            self._state.claim(self)
            self._generation.start()
        except BaseException:
            self._release()
            raise

    @property
    def job(self) -> Job:
        return self._generation.job

    @property
    def prompt_logprobs(self) -> list[Token] | None:
        return self._generation.prompt_logprobs

    def close_with(self, stream: object) -> None:
        """Stop the work when `stream` is dropped.

        Python discards a KeyboardInterrupt that lands in a finalizer, so only an open stream has one.
        """
        self._on_drop = weakref.finalize(stream, self._release)
        self._on_drop.atexit = False

    def looped_by(self, iterator: _T) -> _T:
        self._loop = threading.get_ident(), weakref.ref(iterator)
        return iterator

    def held(self) -> None:
        """It is being read without a loop."""
        self._loop = None

    def give_way(self) -> bool:
        """Ctrl-C in a loop's body never reaches the stream, but the loop drops its iterator.

        So when the same thread then starts another call, it has left this one behind.
        """
        left = self._loop is not None and self._loop[0] == threading.get_ident() and self._loop[1]() is None
        if left and not (self._busy or self._awaited):
            self.close()
        return self.result is not None

    def pop(self) -> Event | None:
        try:
            return self._generation.events.popleft()
        except IndexError:
            return None

    def advance(self, *, to_end: bool, waits: bool = True) -> bool:
        """Go on to the next event, or to the end. Returns False if that would need a wait."""
        generation = self._generation
        if self._process != os.getpid():
            if not self._lock.acquire(blocking=False):
                raise RuntimeError("another thread was reading this stream when the process forked")
            self._process = os.getpid()
            self._lock.release()
        with self._lock:
            if self._busy:
                raise RuntimeError("a stream cannot be read by a signal handler that interrupted it")
            try:
                self._busy = True
                while not (self._cancelled or generation.finish_reason) and (to_end or not generation.events):
                    if generation.advance():
                        continue
                    if not waits:
                        return False
                    self._runtime.scheduler.wait([generation.job])
            except BaseException:
                self._cancelled = True
                raise
            finally:
                self._busy = False
                if self._cancelled or generation.finish_reason:
                    self._end()
        if self._cancelled:  # perhaps while this call still held the lock
            self.close()
        return True

    async def advance_async(self, *, to_end: bool) -> None:
        if self._awaited:
            raise RuntimeError("another task is reading this stream")
        try:
            self._awaited = True
            while not self.advance(to_end=to_end, waits=False):
                await self._runtime.async_driver.wait(self.job)
        except BaseException:
            self.close()
            raise
        finally:
            self._awaited = False

    def close(self) -> None:
        """This never waits: a call that is reading ends it when it next looks."""
        self._cancelled = True
        self._generation.events.clear()
        self._runtime.scheduler.cancel(self.job)
        if self._lock.acquire(blocking=False):
            try:
                if not self._busy:
                    self._end()
            finally:
                self._lock.release()

    def _end(self) -> None:
        try:
            if self.result is None:
                self.result = self._generation.completion()
                if self._on_end:
                    self._on_end(self.result)
        finally:
            self._release()

    def _release(self) -> None:
        self._runtime.scheduler.cancel(self.job)
        self._state.release(self)
        if self._on_drop:
            self._on_drop.detach()
