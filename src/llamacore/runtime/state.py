"""One sequence's tokens, and the part of them whose keys and values are in the cache."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.errors import ContextOverflowError
from llamacore.runtime.engine import Engine

_T = TypeVar("_T")


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class State:
    """`tokens` is the truth. The cache holds a prefix of them, and catches up when it next runs.

    So a call that is interrupted loses nothing but work: `rewind` drops what the cache has in excess.
    """

    def __init__(self, engine: Engine, size: int, keep: int, *, shifts: bool) -> None:
        self.engine, self.size, self.keep, self.shifts = engine, size, keep, shifts
        self.tokens: list[int] = []
        self.observer: _core.Observations | None = None
        self._sequence = engine.core.new_sequence(size, keep)
        self._claiming = threading.RLock()
        self._owner: Callable[[], object] = lambda: None

    def claim(self, owner: object) -> None:
        """Reserve the state for one call or stream.

        The claim also ends when the owner is gone, since a KeyboardInterrupt can cut any release short.
        """
        with self._claiming:
            if self._owner() is not None:
                raise RuntimeError(
                    "the context is in use by another call or an open stream. "
                    "Close the stream, or give each thread a context of its own"
                )
            self._owner = weakref.ref(owner)

    def release(self, owner: object) -> None:
        if self._owner() is owner:
            self._owner = lambda: None

    def alone(self, work: Callable[[], _T]) -> _T:
        """Do `work` with the state claimed."""
        try:
            self.claim(work)
            return work()
        finally:
            self.release(work)

    def check_fits(self, length: int) -> None:
        if length > self.size and not self.shifts:
            raise ContextOverflowError(
                f"{length} tokens do not fit in a context of {self.size}. "
                "Use a larger one, or overflow='shift'"
            )

    def rewind(self, length: int) -> int:
        """Keep at most the first `length` tokens in the cache. Returns how many it has."""
        return self._sequence.truncate(min(length, len(self.tokens)))

    def compute(
        self,
        tokens: list[int],
        outputs: int,
        check: Callable[[], object] = lambda: None,
    ) -> NDArray[np.float32]:
        """Bring the cache up to `tokens`, of which it holds a prefix. Returns the last `outputs` logits."""
        logits = np.empty((outputs, self.engine.core.vocab_size), np.float32)
        first_output = len(tokens) - outputs
        for start in range(len(self._sequence), len(tokens), self.engine.batch_size):
            chunk = tokens[start : start + self.engine.batch_size]
            end = start + len(chunk)
            wanted = max(0, end - max(start, first_output))
            rows, _ = self.engine.step([_core.Span(self._sequence, chunk, wanted)], check, self.observer)
            if wanted == outputs > 0:
                return rows
            logits[end - first_output - wanted :][:wanted] = rows
        return logits

    def append(self, tokens: list[int], outputs: int) -> NDArray[np.float32]:
        """Add all of the tokens or none. Returns the last `outputs` logits."""
        self.check_fits(len(self.tokens) + len(tokens))
        self.rewind(len(self.tokens))
        history = self.tokens + tokens
        try:
            logits = self.compute(history, outputs)
        except BaseException:
            self.rewind(len(self.tokens))  # gives the pages back
            raise
        self.tokens = history
        return logits

    def truncate(self, length: int) -> None:
        self.rewind(length)
        del self.tokens[length:]

    def sample(self, sampler: _core.Sampler, limit: int, check: Callable[[], object]) -> list[int]:
        """Draw from 1 to `limit` tokens to follow `self.tokens`, of which the cache holds less than all."""
        known = self.tokens
        pending, batch = len(known) - len(self._sequence), self.engine.batch_size
        if pending > batch:
            self.compute(known[: len(known) - 1 - (pending - 1) % batch], 0, check)
        span = _core.Span(self._sequence, known[len(self._sequence) :], 1, sampler, limit)
        return self.engine.step([span], check)[1][0]
