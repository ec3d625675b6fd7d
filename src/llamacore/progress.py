"""Progress of long work, as a bar on standard error or as calls to the user's function."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], object] | None


@contextmanager
def report(progress: Progress, total: int, description: str, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`, which reports that `n` more of the `total` units are done.

    `None` shows a bar on a terminal or in a notebook only, `True` always and `False` never.
    A function is called with `(done, total)`, starting at zero. The unit "B" is shown as kB, MB or GB.
    """
    if callable(progress):
        yield _counter(progress, total)
    elif progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be None, True, False or a function f(done, total), not {progress!r}")
    elif sys.stderr is not None and (progress or (progress is None and _someone_is_watching())):
        from tqdm import tqdm

        with tqdm(total=total, desc=description, unit=unit, unit_scale=unit == "B", file=sys.stderr) as bar:
            yield _counter(lambda done, _: bar.update(done - bar.n), total)
    else:
        yield lambda n: None


def _counter(callback: Callable[[int, int], object], total: int) -> Callable[[int], None]:
    done = 0

    def advance(n: int) -> None:
        nonlocal done
        done += n
        callback(done, total)

    advance(0)
    return advance


def _someone_is_watching() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules
