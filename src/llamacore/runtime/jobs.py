"""The kinds of work that the scheduler batches. Only this module changes a job's state.

Whichever thread holds the engine lock works on a job, and may be interrupted anywhere, so each method can be
called again. The job's owner, who may not hold the lock, calls only `cancel`, `accept` and `prepare_draft`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.completion import Token
from llamacore.images.rows import Tile, tiles_in, uncuttable, without_rows
from llamacore.runtime.adapters import LoadedLora
from llamacore.runtime.drafts import Drafter
from llamacore.runtime.prefixes import PrefixCache, whole_pages
from llamacore.runtime.sequence import SequenceState
from llamacore.runtime.turns import likely_branches

if TYPE_CHECKING:
    from llamacore.text.constraints.matcher import Matcher
    from llamacore.text.constraints.reasoning_budget import ReasoningBudget

# How far decoding runs ahead of its reader. The cache can take back this many tokens even after a shift.
LOOKAHEAD = _core.PAGE_TOKENS
_MOST_DRAFT_TOKENS = 15
_MOST_RECURRENT_DRAFT_TOKENS = 7  # each needs a copy of the state


class Job(ABC):
    """Brings a state's KV cache up to `tokens`. With `reuses`, it takes from and adds to the prefix cache."""

    output = "logits"
    policy: _core.DraftPolicy | None = None  # if the draft head follows its sequence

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


class PrefillJob(Job):
    """Computes the `output` of the last `outputs` tokens: "logits", "hidden" states or a reranker's "scores".

    The rows gather in `rows`, or go to `take(index of the first, rows)` chunk by chunk. `second` counts the
    tokens of a pair's second text.
    """

    def __init__(
        self,
        state: SequenceState,
        tokens: list[int],
        outputs: int,
        *,
        take: Callable[[int, NDArray[np.float32]], object] | None = None,
        output: str = "logits",
        second: int = 0,
        lora: LoadedLora | None = None,
        reuses: bool = False,
    ) -> None:
        super().__init__(state, tokens, lora, reuses=reuses)
        self._output, self._second, self._take = output, second, take
        self.rows = np.empty((0, 0), np.float32)
        self._outputs = outputs
        self._first_output = self._next_output = len(tokens) - outputs

    @property
    def next_output(self) -> int:
        return min(self._next_output, len(self.tokens) - 1)

    def _span(self, tokens: list[int], draft: list[int]) -> _core.Span:
        state = self.state
        outputs = max(0, state.position + len(tokens) - self._next_output)
        return _core.Span(state.sequence, tokens, outputs, second=self._second, output=self._output)

    def deliver(self, rows: NDArray[np.float32], seconds: float) -> None:
        if len(rows):
            (self._take or self._gather)(self._next_output - self._first_output, rows)
            self._next_output += len(rows)
        self.finished = self.state.position == self._next_output == len(self.tokens)

    def end(self, prefixes: PrefixCache) -> None:
        if not self.finished:
            self.state.seek(self.state.tokens, len(self.state.tokens))
        super().end(prefixes)

    def _gather(self, first: int, rows: NDArray[np.float32]) -> None:
        if len(rows) == self._outputs and rows.base is not None and rows.base.size == rows.size:
            self.rows = rows
            return
        if first == 0:
            self.rows = np.empty((self._outputs, rows.shape[1]), np.float32)
        self.rows[first : first + len(rows)] = rows


class Decoding(NamedTuple):
    """How a reply is sampled. It lasts for the whole reply, which may take several jobs."""

    samples: _core.SampleStream
    matcher: Matcher | ReasoningBudget | None
    logprobs: list[Token] | None  # gains an entry for each sampled token, if they were asked for
    seconds: dict[str, float]  # spent on "prefill", "decode" and "sampling"


class DecodeJob(Job):
    """Appends sampled tokens to the prompt, until the reply has `limit` of them or ends.

    `reply` has those of an earlier job that this one goes on from, of which the last is not yet accepted.
    """

    def __init__(
        self,
        state: SequenceState,
        prompt: list[int],
        reply: list[int],
        limit: int,
        decoding: Decoding,
        drafter: Drafter | None,
        lora: LoadedLora | None,
        salt: str | None,
    ) -> None:
        super().__init__(state, prompt + reply, lora, reuses=True, salt=salt)
        self.prompt_length = len(prompt)
        self._prompt_text = without_rows(prompt)
        self.accepted = max(0, len(reply) - 1)  # of the sampled tokens, by the reader
        self._inherited = len(reply)
        self._limit, self._drafter = limit, drafter
        self._samples, self._matcher, self._logprobs, self._seconds = decoding
        self._draft_masks: list[bytes] = []
        self.policy, self._head_drafts = drafter.policy if drafter else None, (0, 1.0)

    @property
    def sampled(self) -> int:
        return len(self.tokens) - self.prompt_length

    def ready(self) -> bool:
        return self.over or self.sampled > self.accepted

    @property
    def paused(self) -> bool:
        return self.sampled >= self.accepted + LOOKAHEAD

    @property
    def decoding(self) -> bool:
        return self.sampled > self._inherited

    @property
    def next_output(self) -> int:
        return len(self.tokens) - 1

    def accept(self) -> None:
        self.accepted += 1

    def collect(self) -> None:
        self._seconds["sampling"] = self._samples.seconds
        new = self._samples.since(self.sampled)
        if self._logprobs is not None:
            self._logprobs[self.sampled :] = [Token(id, logprob, dict(best)) for id, logprob, best in new]
        self.tokens += [id for id, _, _ in new]
        try:
            if self._samples.ended or self.sampled >= self._limit:
                self._samples.check()
                self.finished = True
            elif self._matcher and self.decoding and not self.over:
                self._matcher.mask(self._reply)
        except Exception as error:  # which must end this job alone, and not the step
            self.fail(error)

    def admit(self, end_tokens: Collection[int]) -> None:
        super().admit(end_tokens)
        if not self.decoding:
            if self.state.engine.traits.forgets:
                for length in likely_branches(self.tokens, len(self.state.sequence), end_tokens):
                    self._stop_at(length)
            self._checkpoint()

    def prepare_draft(self, least_chance: float) -> None:
        if (drafter := self._drafter) and self.decoding and not self.paused:
            drafter.prepare(self._text, self._most_draft_tokens(), least_chance)

    def draft(self, most: int, least_chance: float) -> list[int]:
        if self._drafter is None or not self.decoding:
            return []
        most = min(most, self._most_draft_tokens(), self.state.room - 1)
        if self._matcher is None:
            return self._drafter.propose(self._text, most, least_chance)
        reply = self._reply
        forced = self._matcher.forced_tokens(reply)[: max(most, 0)]
        draft = (
            forced
            or self._drafter.propose(self._text, most, least_chance)
            or self._drafter.ask_head(self.state.sequence, self.tokens[-1], most, least_chance)
        )
        self._draft_masks = self._matcher.masks(reply, draft)
        return draft[: len(self._draft_masks) - 1]

    def allow_head(self, most: int, least_chance: float) -> None:
        self._head_drafts = most, least_chance

    def encoded(self, seconds: float) -> None:
        self._seconds["prefill"] += seconds

    def _span(self, tokens: list[int], draft: list[int]) -> _core.Span:
        sequence, count = self.state.sequence, len(tokens)
        (most_drafts, least_chance), self._head_drafts = self._head_drafts, (0, 1.0)
        tokens = tokens + draft
        if count < self.pending:
            return _core.Span(sequence, tokens, 0, policy=self.policy)
        outputs = 1 + len(draft)
        most = min(self._most_samples(), self.sampled + 1 + self.state.room - count)
        if self._matcher:
            self._samples.allow(self._draft_masks if draft else [self._matcher.mask(self._reply)])
            most = 0  # the step must not go on without a mask
        return _core.Span(
            sequence,
            tokens,
            outputs,
            self._samples,
            most,
            policy=self.policy,
            most_drafts=most_drafts,
            least_chance=least_chance,
        )

    def deliver(self, rows: NDArray[np.float32], seconds: float) -> None:
        self._seconds["decode" if self.sampled else "prefill"] += seconds
        if not self.decoding and self.pending == 0:
            self._checkpoint()
        self.collect()

    def end(self, prefixes: PrefixCache) -> None:
        self._drafter = self._matcher = None
        super().end(prefixes)

    @property
    def _reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def _text(self) -> list[int]:
        """What a drafter sees: the tokens without the rows of images."""
        return self._prompt_text + self._reply if self._tiles else self.tokens

    def _checkpoint(self) -> None:
        """At both ends of the prompt: the next may differ from it, or spell the reply in other tokens."""
        state = self.state
        may_shift = self.prompt_length + self._limit > state.config.size + 1
        if not state.disposable and (may_shift or state.engine.traits.forgets):
            state.checkpoint()

    def _most_samples(self) -> int:
        """The first token goes to its reader at once."""
        return min(self._limit, self.accepted + LOOKAHEAD) if self.decoding else self.sampled + 1

    def _most_draft_tokens(self) -> int:
        most = _MOST_RECURRENT_DRAFT_TOKENS if self.state.engine.traits.recurrent else _MOST_DRAFT_TOKENS
        return min(most, self._most_samples() - self.sampled - 1)
