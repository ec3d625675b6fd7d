"""What all jobs have in common: a sequence to bring up to date, and its part in the prefix cache."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.images.rows import Tile, tiles_in, uncuttable
from llamacore.runtime.adapters import LoadedLora
from llamacore.runtime.prefixes import PrefixCache, whole_pages
from llamacore.runtime.sequence import SequenceState


class Job(ABC):
    """Brings a state's KV cache up to `tokens`. With `reuses`, it takes from and adds to the prefix cache."""

    policy: _core.DraftPolicy | None = None  # if the draft head follows its sequence
    origin: SequenceState | None = None  # an idle state whose cache holds a prefix of its tokens

    def __init__(
        self,
        state: SequenceState,
        tokens: list[int],
        lora: LoadedLora | None,
        *,
        reuses: bool,
        salt: str | None = None,
    ) -> None:
        self.state, self.tokens, self.lora, self.reuses, self.salt = state, tokens, lora, reuses, salt
        self._tiles = tiles_in(tokens)
        self.admitted = False
        self.cancelled = False
        self.finished = False
        self.error: BaseException | None = None
        self.last_step = 0
        self.cached = 0  # of the first tokens, those that needed no computing
        self._stops: set[int] = set()  # for a model that forgets: lengths at which others may want its cache

    @property
    def over(self) -> bool:
        return self.cancelled or self.finished or self.error is not None

    def ready(self) -> bool:
        """Whether the owner has something to do."""
        return self.over

    @property
    def paused(self) -> bool:
        """Whether it is as far ahead of its reader as it may be."""
        return False

    @property
    def decoding(self) -> bool:
        """Whether its prefill is done, so that someone waits for it token by token."""
        return False

    @property
    def pending(self) -> int:
        return min(len(self.tokens) - self.state.position, self.state.room)

    @property
    @abstractmethod
    def next_output(self) -> int:
        """The first position whose result is still needed, so the most that the cache may hold."""

    def cancel(self) -> None:
        self.cancelled = True

    def fail(self, error: BaseException) -> None:
        self.error = error.with_traceback(None)

    def catch_up(self, prefixes: PrefixCache) -> None:
        """Take all that the state's cache and the prefix cache already hold of its tokens."""
        state = self.state
        state.adapt(self.lora)
        state.seek(self.tokens, self.next_output)
        if (origin := self.origin) and origin.cache_key == state.cache_key and not len(state.sequence):
            state.sequence.adopt(origin.sequence, len(origin.sequence))
        if self.reuses and (had := state.position) < self.next_output:
            self.stop_near(prefixes.reuse(state, self.next_output - state.skipped, self.salt))
            self.cached += 0 if self.decoding else state.position - had

    def admit(self, end_tokens: Collection[int]) -> None:
        if not self.decoding:
            self.cached = len(self.state.sequence)
        self.admitted = True

    def preempt(self) -> None:
        """Give up its pages. It computes its tokens again when it is next admitted."""
        self.admitted = False
        self.state.evict()

    def scheduled(self, step: int) -> None:
        self.last_step = step

    def stop_near(self, length: int) -> None:
        """End a step near this length, since sliding and recurrent layers cannot go back to it later."""
        self._stop_at(whole_pages(length))

    def _stop_at(self, length: int) -> None:
        if self.reuses and self.state.engine.traits.forgets:
            self._stops.add(length if self.salt is None else whole_pages(length))

    def until_stop(self) -> int:
        """The most tokens that its next step may have."""
        length = len(self.state.sequence)
        return min([self.pending, *(stop - length for stop in self._stops if stop > length)])

    def whole_tiles(self, count: int) -> int:
        """At least `count` tokens, so that its next step does not end among rows that see one another."""
        if not self._tiles:
            return count
        length = len(self.state.sequence)
        return uncuttable(self.state.target, length + count).stop - length

    def unencoded(self, count: int) -> Tile | None:
        """The first tile among its next `count` tokens that has no embeddings yet."""
        length = len(self.state.sequence) if self._tiles else 0
        ahead = (tile for at, tile in self._tiles if length - tile.count < at < length + count)
        return next((tile for tile in ahead if tile.embeddings is None), None)

    def encoded(self, seconds: float) -> None:  # noqa: B027
        """The image encoder has spent this long on it."""

    def share(self, prefixes: PrefixCache, count: int) -> None:
        """After a step of `count` tokens, offer its pages to others, unless that was a mere decode step."""
        state, length = self.state, len(self.state.sequence)
        if self._shares and length in self._stops:
            prefixes.add(state, length, self.salt)
        elif self._shares and count > 1 and not state.engine.traits.forgets:
            prefixes.add(state, whole_pages(length), self.salt)  # or it would have to copy its last page

    def collect(self) -> None:  # noqa: B027
        """Take over what steps have left in the engine."""

    def prepare_draft(self, least_chance: float) -> None:  # noqa: B027
        pass

    def draft(self, most: int, least_chance: float) -> list[int]:
        return []

    def allow_head(self, most: int, least_chance: float) -> None:  # noqa: B027
        """Let the draft head draft in the next step."""

    def span(self, count: int, draft: list[int]) -> _core.Span:
        """The next `count` tokens, and what is wanted of them."""
        start = len(self.state.sequence)
        tokens = self.state.target[start : start + count]
        if not self._tiles:
            return self._span(tokens, draft)
        span = self._span([max(token, -1) for token in tokens], draft)
        span.images = [
            _core.ImageSpan(at, tile.count, tile.columns, tile.attention, tile.embeddings)
            for at, tile in self._tiles
            if at < start + count
        ]
        return span

    @abstractmethod
    def _span(self, tokens: list[int], draft: list[int]) -> _core.Span: ...

    @abstractmethod
    def deliver(self, rows: NDArray[np.float32], seconds: float) -> None: ...

    def end(self, prefixes: PrefixCache) -> None:
        if self._shares:
            prefixes.add(self.state, len(self.state.sequence), self.salt)
        if self.state.disposable:
            self.state.evict()
        self.state.sequence.drop_spare_states()

    @property
    def _shares(self) -> bool:
        return self.reuses and self.state.shares and not self.state.engine.closed
