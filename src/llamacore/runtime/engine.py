"""The C++ engine, made safe to share between threads, to close and to fork."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
from numpy.typing import NDArray

from llamacore import _core

# Taking the GIL back can cost 5 ms, so a step that samples goes on for this long.
_BURST_SECONDS = 0.02

_thread = threading.local()


class Engine:
    def __init__(self, core: _core.Engine, batch_size: int) -> None:
        self.batch_size = batch_size
        self._core: _core.Engine | None = core
        self._lock = threading.RLock()
        self._queue = threading.Lock()  # held while waiting, so that a busy caller cannot go twice in a row
        with _forking:
            _engines.add(self)

    @property
    def core(self) -> _core.Engine:
        core = self._core
        if core is None:
            raise ValueError("the model is closed")
        return core

    def close(self) -> None:
        """Free the weights. A step that is running holds them until it notices and raises."""
        self._core = None

    def step(
        self,
        spans: Sequence[_core.Span],
        check: Callable[[], object] = lambda: None,
        observer: _core.Observations | None = None,
    ) -> tuple[NDArray[np.float32], list[list[int]]]:
        """Run the spans as one batch. Returns the logits of their outputs, and each one's sampled tokens.

        `check` is called every 50 ms or so, as are signal handlers. An exception abandons the step.
        """
        if getattr(_thread, "stepping", False):
            raise RuntimeError("a signal handler cannot use a model while it interrupts a call to one")
        try:
            _thread.stepping = True
            with self._queue, self._lock:
                pass
            with self._lock:
                check()
                return self.core.step(spans, _BURST_SECONDS, lambda: (self.core, check()), observer)
        finally:
            _thread.stepping = False


# A fork waits for running steps to end, so that the child inherits no half-done work and no held lock.
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_forking = threading.RLock()
_paused: list[Engine] = []


def _pause() -> None:
    _forking.acquire()
    for engine in list(_engines):
        # A signal handler that forks may be the very one that the queue is waiting for.
        with nullcontext() if getattr(_thread, "stepping", False) else engine._queue:
            engine._lock.acquire()
        _paused.append(engine)


def _resume() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _forking.release()


def _resume_in_child() -> None:
    for engine in _paused:
        engine._queue = threading.Lock()
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
