"""The engine lock: one thread at a time works on an engine, and a fork waits for it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

# A step makes guarded calls, so a fork must take the engines' locks first. The later hook runs earlier.
import llamacore.text.guard  # noqa: F401

_T = TypeVar("_T")

# A sleeper looks again after this long, in case an interrupt cut short the call that would have woken it.
_SLEEP_SECONDS = 0.25


class EngineLock:
    """A fair lock that a KeyboardInterrupt cannot leave locked.

    Threads wait in a line, in which a place is a plain lock that its thread holds in a `with` block. Python
    releases that on any exception, and a place that is no longer locked does not count.
    """

    def __init__(self) -> None:
        self._line: dict[threading.Lock, int] = {}  # the thread of each place, in order of arrival
        self._sleepers: list[SimpleQueue[None]] = []
        with _forking:
            _all.add(self)

    def hold(self, work: Callable[[], _T]) -> _T:
        """Wait for the lock, and do `work` with it."""
        self.refuse_reentry()
        place = threading.Lock()
        try:
            with place:
                self._queue(place)
                return work()
        finally:
            self.wake()

    def attempt(self, work: Callable[[], object]) -> bool:
        """Do `work` if the lock is free, or is this thread's already."""
        if self._line and self._others_lead():
            return False
        place = threading.Lock()
        try:
            with place:
                self._line[place] = threading.get_ident()
                if len(self._line) > 1 and self._others_lead():
                    return False
                work()
                return True
        finally:
            self._line.pop(place, None)
            if self._sleepers:
                self.wake()

    def sleep(self, unless: Callable[[], object] = lambda: False) -> None:
        """Wait for another thread to release the lock, or for `wake`."""
        bell: SimpleQueue[None] = SimpleQueue()
        self._sleepers.append(bell)
        if self._others_lead() and not unless():
            with suppress(Empty):
                bell.get(timeout=_SLEEP_SECONDS)

    def wake(self) -> None:
        for _ in range(len(self._sleepers)):
            with suppress(IndexError):
                self._sleepers.pop(0).put(None)

    @property
    def reentered(self) -> bool:
        """Whether this thread is in the line already, as a signal handler or a finalizer may find."""
        return bool(self._line) and threading.get_ident() in self._threads()

    def refuse_reentry(self) -> None:
        if self.reentered:
            raise RuntimeError("a signal handler cannot use a model while it interrupts a call to it")

    def _queue(self, place: threading.Lock) -> None:
        self._line[place] = threading.get_ident()
        while self._others_lead():
            self.sleep()

    def _others_lead(self) -> bool:
        return self._threads()[:1] not in ([], [threading.get_ident()])

    def _threads(self) -> list[int]:
        line = self._line.copy()
        for place in [place for place in line if not place.locked()]:
            del line[place]
            self._line.pop(place, None)
        return list(line.values())


# A fork takes every lock, so that the child inherits no half-done work.
_all: weakref.WeakSet[EngineLock] = weakref.WeakSet()
_forking = threading.RLock()
_held: list[tuple[EngineLock, threading.Lock]] = []


def _pause() -> None:
    _forking.acquire()
    for lock in list(_all):
        place = threading.Lock()
        _held.append((lock, place))
        place.acquire()
        lock._queue(place)


def _resume() -> None:
    while _held:
        lock, place = _held.pop()
        if place.locked():
            place.release()
        lock.wake()
    _forking.release()


def _resume_in_child() -> None:
    for lock in _all:
        lock._line = {place: id for place, id in lock._line.items() if id == threading.get_ident()}
        lock._sleepers = []
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
