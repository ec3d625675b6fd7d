"""Progress of long work, as a bar or as calls to the user's function."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], object] | None

_PATIENCE = 0.5  # seconds
_SHARE_ONLY = {"bar_format": "{l_bar}{bar}| [{elapsed}<{remaining}]", "smoothing": 0, "miniters": 0}


@contextmanager
def report(progress: Progress, total: int, description: str, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`, which reports that `n` more of the `total` units are done.

    `None` shows a bar on a terminal or in a notebook only, `True` always and `False` never.
    A function is called with `(done, total)`, starting at zero. The unit "B" is shown as kB, MB or GB.
    Without a unit, the bar shows only the share that is done, and the time left at the mean pace so far.
    """
    if callable(progress):
        yield _counter(progress, total)
    elif _wants_bar(progress):
        style = {"unit": unit, "unit_scale": unit == "B"} if unit else _SHARE_ONLY
        with _bar(total=total, desc=description, **style) as bar:
            yield _counter(lambda done, _: bar.update(done - bar.n), total)
    else:
        yield lambda n: None


@contextmanager
def report_count(
    progress: Progress, description: str, count: Callable[[], int]
) -> Iterator[Callable[[], None]]:
    """For work of unknown length, which often takes no time. Yields `show()`, to be called now and then.

    A bar with the growth of `count()` appears if that still grows after half a second. A `progress` that is a
    function is not called.
    """
    started, first, last, bar = time.monotonic(), count(), 0, None

    def show() -> None:
        nonlocal last, bar
        done = count() - first
        if bar is not None:
            bar.update(done - bar.n)
        elif (
            done > last
            and time.monotonic() - started > _PATIENCE
            and not callable(progress)
            and _wants_bar(progress)
        ):
            bar = stack.enter_context(
                _bar(desc=description, initial=done, bar_format="{desc}: {n}", leave=False)
            )
        last = done

    with ExitStack() as stack:
        yield show


@contextmanager
def report_chunks(progress: Progress, total: int, description: str) -> Iterator[Callable[[str], None]]:
    """Like `report`, for equal steps after a warm-up. Yields `finished(note)`, to be called after each.

    The note and the time left go to the bar and to the log.
    """
    with ExitStack() as stack:
        bar = None
        if not callable(progress) and _wants_bar(progress):
            layout = "{desc}: {n}/{total} |{bar}| {elapsed}{postfix}"
            bar = stack.enter_context(_bar(total=total, desc=description, bar_format=layout))
        advance = _counter(progress, total) if callable(progress) else lambda n: None
        pace = Pace(total)

        def finished(note: str) -> None:
            left = pace.step()
            status = ", ".join(filter(None, [note, f"{timedelta(seconds=round(left))} left" if left else ""]))
            logging.getLogger(__name__).info(
                "%s %d/%d%s", description, pace.done, total, status and f": {status}"
            )
            if bar is not None:
                bar.set_postfix_str(status, refresh=False)
                bar.update()
            advance(1)

        yield finished


class Pace:
    """The time that equal steps have left. The first is not timed, since it also faults in the weights."""

    def __init__(self, total: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.done, self._total, self._clock, self._warm_since = 0, total, clock, 0.0

    def step(self) -> float | None:
        """Count a finished step. Returns the seconds left, from the second step on."""
        self.done += 1
        if self.done == 1:
            self._warm_since = self._clock()
            return None
        return (self._clock() - self._warm_since) / (self.done - 1) * (self._total - self.done)


def _counter(callback: Callable[[int, int], object], total: int) -> Callable[[int], None]:
    done = 0

    def advance(n: int) -> None:
        nonlocal done
        done += n
        callback(done, total)

    advance(0)
    return advance


def _bar(**settings: Any) -> Any:
    """A widget in a notebook that has ipywidgets, and else text. Without them, `tqdm.auto` would warn."""
    if _in_notebook() and find_spec("ipywidgets"):
        from tqdm import auto

        return auto.tqdm(file=sys.stderr, **settings)
    from tqdm import tqdm

    return tqdm(file=sys.stderr, **settings)


def _wants_bar(progress: bool | None) -> bool:
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be None, True, False or a function f(done, total), not {progress!r}")
    if sys.stderr is None:
        return False
    return sys.stderr.isatty() or _in_notebook() if progress is None else progress


def _in_notebook() -> bool:
    """A program that only starts kernels imports ipykernel too, but keeps its own standard error."""
    return "ipykernel" in sys.modules and sys.stderr is not sys.__stderr__
