"""One sequence's tokens, and the part of them that is in the KV cache."""

from __future__ import annotations

import sys
import weakref
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.arguments import one_of
from llamacore.errors import ContextOverflowError
from llamacore.images.rows import tiles_in, uncuttable
from llamacore.runtime.adapters import LoadedLora
from llamacore.runtime.engine import Engine

_T = TypeVar("_T")

CacheTypes: TypeAlias = tuple[str, str]  # of keys and values
CacheKey: TypeAlias = tuple[Any, ...]  # sequences with equal keys can share a prefix


def cache_types(cache_type: Any) -> CacheTypes:
    is_pair = isinstance(cache_type, tuple | list) and len(cache_type) == 2
    keys, values = (
        one_of("cache_type", kind, ("f16", "q8_0", "q4_0"))
        for kind in (cache_type if is_pair else [cache_type] * 2)
    )
    return keys, values


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """For two lists, or two tuples."""
    most = min(len(a), len(b))
    if a[:most] == b[:most]:
        return most
    return bisect_left(range(most), True, key=lambda i: a[: i + 1] != b[: i + 1])


class CacheConfig(NamedTuple):
    """After a context shift, the `size` tokens in view are the first `keep` and the latest."""

    size: int
    keep: int
    types: CacheTypes


class Owner:
    """The call or stream that has claimed a sequence."""

    def give_way(self) -> bool:
        """Another call wants the sequence. Returns whether this owner has released it."""
        return False


class SequenceState:
    """`tokens` is the truth, and the KV cache in `sequence` is disposable.

    `seek` points the state at the tokens that a job needs, as `target`, and `sequence` always holds a prefix
    of those. So a call that is interrupted or preempted loses nothing but time. `sequence` and `target`
    change only under the engine lock, and a list that is `target` may only grow.

    Two kinds of model must compute their tokens again at certain lengths. Learned positions cannot shift, so
    there `target` leaves out the `skipped` tokens after the kept ones. LongRoPE changes every key once the
    text is longer than the original context, which `long_rope` records.
    """

    def __init__(
        self, engine: Engine, config: CacheConfig, *, shifts: bool, disposable: bool = False
    ) -> None:
        if engine.traits.learned_positions and config.size > engine.core.context_length:
            raise ValueError(
                f"the model has learned {engine.core.context_length} positions, "
                f"so its context cannot hold {config.size} tokens"
            )
        self.engine, self.config, self.shifts = engine, config, shifts
        self.disposable = disposable  # it ends with its one job
        self.shares = True  # its pages may go into the prefix cache
        self.tokens: list[int] = []
        self.forgotten = 0  # the tokens of a chat's earlier turns, which are not among `tokens`
        self.target: list[int] = []
        self._images: list[_core.ImageSpan] | None = None  # those in `target`, once `extend` has looked
        self.skipped = 0
        short = engine.traits.short_context
        self.long_rope_from = short if config.size > short else sys.maxsize  # a position
        self.long_rope = False
        self.lora: LoadedLora | None = None
        self.sequence = self.new_sequence(None, False)
        self.observer: _core.Observations | None = None
        self.checkpoints: list[tuple[_core.Sequence, list[int]]] = []
        self._claims: list[weakref.ref[Owner]] = []  # the first that is alive holds

    @property
    def cache_key(self) -> CacheKey:
        return self.config.types, self.lora[:2] if self.lora else (), self.long_rope

    @property
    def position(self) -> int:
        """Of the next token to compute, among those that were given to `seek`."""
        return len(self.sequence) + self.skipped

    @property
    def room(self) -> int:
        """How many more tokens the sequence can take before it needs another `seek`."""
        if self.engine.traits.learned_positions:
            return self.config.size - len(self.sequence)
        return sys.maxsize if self.long_rope else self.long_rope_from - len(self.sequence)

    @property
    def dropped(self) -> int:
        """How many tokens the last position no longer attends to."""
        length = len(self.tokens)
        return self.forgotten + (self._skipped_at(length - 1) or max(0, length - self.config.size))

    def new_sequence(self, lora: LoadedLora | None, long_rope: bool) -> _core.Sequence:
        size, keep, types = self.config
        if not long_rope and size > self.long_rope_from:  # the engine chooses the factors by the size
            size, keep = self.long_rope_from, 0
        adapter = (lora.core, lora.scale) if lora else (None, 1.0)
        return self.engine.core.new_sequence(size, keep, types, *adapter)

    def adapt(self, lora: LoadedLora | None) -> None:
        """The KV cache holds for one adapter alone."""
        if lora != self.lora:
            self._restart(lora, self.long_rope)

    def claim(self, owner: Owner) -> None:
        """Reserve the state for one call or stream.

        The claim also ends when the owner is gone, since a KeyboardInterrupt can cut any release short.
        """
        claim = weakref.ref(owner)
        self._claims.append(claim)
        for other in takewhile(lambda each: each is not claim, self._claims.copy()):
            if (earlier := other()) is not None and not earlier.give_way():
                self.release(owner)
                raise RuntimeError(
                    "the context is in use by another call or an open stream. "
                    "Close the stream, or give each thread a context of its own"
                )

    def release(self, owner: Owner) -> None:
        for claim in self._claims.copy():
            if claim() in (owner, None):
                with suppress(ValueError):
                    self._claims.remove(claim)

    def alone(self, work: Callable[[], _T]) -> _T:
        """Do `work` with the state claimed."""
        owner = Owner()
        try:
            self.claim(owner)
            return work()
        finally:
            self.release(owner)

    def overflow_error(self, length: int) -> ContextOverflowError:
        return ContextOverflowError(
            f"{length} tokens do not fit in a context of {self.config.size}. "
            "Use a larger one, or overflow='shift'"
        )

    def seek(self, tokens: list[int], position: int) -> None:
        """Keep in the cache only what helps to compute `tokens[position]`: a prefix of those before it."""
        if self.long_rope != (position >= self.long_rope_from):
            self._restart(self.lora, not self.long_rope)
        self.skipped = self._skipped_at(position)
        if self.skipped:
            size, keep, _ = self.config
            tokens = tokens[:keep] + tokens[keep + self.skipped : size + self.skipped]
            position -= self.skipped
        shared = len(tokens) if tokens is self.target else common_prefix(self.target, tokens)
        wanted = uncuttable(tokens, min(position, shared, len(self.sequence))).start
        reached = self.sequence.truncate(wanted)
        self.target, self._images = tokens, None
        for saved, its_tokens in self.checkpoints if reached < wanted else ():
            earlier = saved.fork()
            if earlier.truncate(min(position, common_prefix(its_tokens, tokens))) > len(self.sequence):
                self.sequence = earlier
        while cut := uncuttable(tokens, len(self.sequence)):
            self.sequence.truncate(cut.start)

    def can_extend(self, ids: list[int]) -> bool:
        """Whether one plain step computes these tokens after its own, with no `seek`."""
        is_current = self.target is self.tokens and len(self.sequence) == len(self.tokens) and not self.lora
        return is_current and len(ids) <= min(self.room, self.engine.batch_size) and min(ids) >= 0

    def extend(self, ids: list[int], outputs: int) -> NDArray[np.float32]:
        """If this raises, `tokens` may have gained the ids."""
        if self._images is None:
            self._images = [
                _core.ImageSpan(at, tile.count, tile.columns, tile.attention, None)
                for at, tile in tiles_in(self.target)
            ]
        span = _core.Span(self.sequence, ids, outputs)
        if self._images:
            span.images = self._images
        self.tokens += ids  # which is `target` too
        (rows,) = self.engine.step([span], observer=self.observer)
        self.sequence.drop_spare_states()
        return rows

    def checkpoint(self) -> None:
        """Keep the way back to this length open, although a window will move past these pages."""
        self.checkpoints = [*self.checkpoints[-1:], (self.sequence.fork(), self.target)]

    def truncate(self, length: int) -> None:
        self.tokens = self.tokens[:length]
        self.seek(self.tokens, length)
        self.checkpoints = [each for each in self.checkpoints if len(each[0]) < len(self.sequence)]

    def evict(self) -> None:
        """Give back every page."""
        self.checkpoints = []
        self.sequence.truncate(0)

    def fork(self) -> SequenceState:
        twin = SequenceState(self.engine, self.config, shifts=self.shifts)
        twin.tokens, twin.forgotten, twin.shares = list(self.tokens), self.forgotten, self.shares
        twin.lora, twin.long_rope, twin.checkpoints = self.lora, self.long_rope, self.checkpoints
        twin.target, twin.sequence = self.target, self.sequence.fork()
        twin.seek(twin.tokens, len(twin.tokens))
        return twin

    def _restart(self, lora: LoadedLora | None, long_rope: bool) -> None:
        empty = self.new_sequence(lora, long_rope)
        self.sequence, self.lora, self.long_rope, self.checkpoints = empty, lora, long_rope, []

    def _skipped_at(self, position: int) -> int:
        """Each time that learned positions run out, half of what is not kept goes."""
        size, keep, _ = self.config
        if position < size or not self.engine.traits.learned_positions:
            return 0
        stride = (size - keep + 1) // 2
        return ((position - size) // stride + 1) * stride
