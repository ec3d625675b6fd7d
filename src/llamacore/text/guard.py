"""Makes a fork, and the interpreter's exit, wait for the calls into other libraries that are under way.

The tokenizer and grammar libraries release the GIL. Python ends a daemon thread that asks for it back during
the exit, which crashes the process if the thread is in native code. A forked child would inherit the locks
that such a call holds, such as that of a module which is being imported, and nobody would release them.
"""

import atexit
import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

GATE = threading.RLock()  # no guarded call starts, and no fork happens, while another thread holds it
# Each thread in a guarded call holds a lock, because `with` releases one wherever a KeyboardInterrupt comes.
_calls: dict[int, threading.Lock] = {}


def guarded(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Such functions may run side by side and call each other, but must not wait for another thread's."""

    @wraps(function)
    def call(*arguments: _P.args, **named: _P.kwargs) -> _T:
        thread = threading.get_ident()
        if thread in _calls and _calls[thread].locked():
            return function(*arguments, **named)
        running = threading.Lock()
        with running:
            with GATE:
                _calls[thread] = running
            try:
                return function(*arguments, **named)
            finally:
                del _calls[thread]

    return call


def _close() -> None:
    GATE.acquire()
    for thread, running in _calls.copy().items():
        if thread != threading.get_ident():
            with running:
                pass


class _AtExit:
    """Closes the gate for good when `atexit` drops it, which is after every exit handler has run.

    Any earlier, a handler that uses a model could wait for a thread that is stopped at the gate.
    """

    exiting = False

    def __call__(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:
            _close()


atexit.register(_AtExit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=GATE.release, after_in_child=GATE.release)
