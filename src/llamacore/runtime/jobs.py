"""The kinds of work that the scheduler batches.

Whichever thread has the engine's turn works on a job, and may be interrupted anywhere. So each method
can be called again, and the job's owner touches only `closed` and `accepted`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.completion import Token
from llamacore.runtime.adapters import Adapted
from llamacore.runtime.drafts import Drafter
from llamacore.runtime.state import State

if TYPE_CHECKING:
    from llamacore.text.constraints.matcher import Matcher

# How far drawing runs ahead of its reader. The cache can take back this many tokens even after a shift.
LOOKAHEAD = _core.PAGE_TOKENS
_MOST_GUESSES = 15


class Job(ABC):
    """Brings a state's cache up to `tokens`. With `reuses`, it takes from and adds to the shared prefixes."""

    def __init__(self, state: State, tokens: list[int], lora: Adapted | None, *, reuses: bool) -> None:
        self.state, self.tokens, self.lora, self.reuses = state, tokens, lora, reuses
        self.stops: set[int] = set()  # for a model that forgets: lengths at which others may want its cache
        self.closed = False  # its owner wants no more
        self.finished = False
        self.error: BaseException | None = None
        self.admitted = False
        self.last_step = 0
        self.cached = 0  # of the first tokens, those that needed no computing

    @property
    def over(self) -> bool:
        return self.closed or self.finished or self.error is not None

    def ready(self) -> bool:
        """Whether the owner has something to do."""
        return self.over

    @property
    def paused(self) -> bool:
        return False

    @property
    def streaming(self) -> bool:
        """Whether someone is waiting for it token by token."""
        return False

    @property
    def pending(self) -> int:
        return min(len(self.tokens) - self.state.position, self.state.room)

    @property
    @abstractmethod
    def next_output(self) -> int:
        """The first position whose logits are still needed, so the most that the cache may hold."""

    def stop_near(self, length: int) -> None:
        if self.reuses and self.state.engine.traits.forgets:
            self.stops.add(length // _core.PAGE_TOKENS * _core.PAGE_TOKENS)

    def until_stop(self) -> int:
        """The most tokens that its next step may have."""
        length = len(self.state.sequence)
        return min([self.pending, *(stop - length for stop in self.stops if stop > length)])

    def collect(self) -> None:  # noqa: B027
        """Take over what steps have left in the engine."""

    def start(self) -> None:
        """Its prefix is in the cache, and it is about to run."""
        self.cached = len(self.state.sequence)

    def guess(self, most: int, least_chance: float) -> list[int]:
        return []

    @abstractmethod
    def span(self, count: int, guesses: list[int]) -> tuple[_core.Span, int]:
        """The next `count` tokens, and the number of their outputs."""

    @abstractmethod
    def deliver(self, logits: NDArray[np.float32], seconds: float) -> None: ...

    def end(self) -> None:
        if self.state.disposable:
            self.state.vacate()


class Evaluation(Job):
    """Hands the logits of the last `outputs` tokens to `take(index of the first, rows)`, chunk by chunk."""

    def __init__(
        self,
        state: State,
        tokens: list[int],
        outputs: int,
        take: Callable[[int, NDArray[np.float32]], object],
        lora: Adapted | None = None,
        *,
        reuses: bool = False,
    ) -> None:
        super().__init__(state, tokens, lora, reuses=reuses)
        self._first_output = self._next_output = len(tokens) - outputs
        self._take = take

    @property
    def next_output(self) -> int:
        return min(self._next_output, len(self.tokens) - 1)

    def span(self, count: int, guesses: list[int]) -> tuple[_core.Span, int]:
        start = len(self.state.sequence)
        outputs = max(0, self.state.position + count - self._next_output)
        return _core.Span(self.state.sequence, self.state.content[start : start + count], outputs), outputs

    def deliver(self, logits: NDArray[np.float32], seconds: float) -> None:
        if len(logits):
            self._take(self._next_output - self._first_output, logits)
            self._next_output += len(logits)
        self.finished = self.state.position == len(self.tokens)

    def end(self) -> None:
        if not self.finished:
            self.state.aim(self.state.tokens, len(self.state.tokens))
        super().end()


class Drawing(Job):
    """Draws up to `limit` tokens after a prompt, and appends them to `drawn` and `tokens`."""

    def __init__(
        self,
        state: State,
        prompt: list[int],
        draws: _core.Draws,
        limit: int,
        drafter: Drafter | None,
        lora: Adapted | None,
        guide: Matcher | None,
        *,
        logprobs: bool,
    ) -> None:
        super().__init__(state, list(prompt), lora, reuses=True)
        self.drawn: list[Token] = []
        self.accepted = 0  # of `drawn`, by the reader
        self.prompt_seconds = self.generation_seconds = self.sampling_seconds = 0.0
        self._prompt_length = len(prompt)
        self._draws, self._limit, self._drafter, self._logprobs = draws, limit, drafter, logprobs
        self._guide = guide
        self._guess_masks: list[bytes] = []

    def ready(self) -> bool:
        return self.over or len(self.drawn) > self.accepted

    @property
    def paused(self) -> bool:
        return len(self.drawn) >= self.accepted + LOOKAHEAD

    @property
    def streaming(self) -> bool:
        return bool(self.drawn)

    @property
    def next_output(self) -> int:
        return len(self.tokens) - 1

    def collect(self) -> None:
        self.sampling_seconds = self._draws.seconds
        self.drawn += [
            Token(token, logprob, dict(best)) if self._logprobs else Token(token)
            for token, logprob, best in self._draws.since(len(self.drawn))
        ]
        self.tokens += [token.id for token in self.drawn[len(self.tokens) - self._prompt_length :]]
        if self._draws.ended or len(self.drawn) >= self._limit:
            self.error = self._draws_error()
            self.finished = True
        elif self._guide and self.drawn and not self.over:
            try:
                self._guide.mask(self._reply)
            except ValueError as error:  # which must end this job alone, and not a step
                self.error = error.with_traceback(None)

    def start(self) -> None:
        if self.drawn:
            return
        super().start()
        self.stop_near(self.next_output)
        self._mark()

    def guess(self, most: int, least_chance: float) -> list[int]:
        if self._drafter is None or not self.drawn:
            return []
        most = min(most, _MOST_GUESSES, self._most_draws() - len(self.drawn) - 1, self.state.room - 1)
        if self._guide is None:
            return self._drafter.guess(self.tokens, most, least_chance)
        reply = self._reply
        guesses = self._guide.forced_tokens(reply)[: max(most, 0)] or self._drafter.guess(
            self.tokens, most, least_chance
        )
        self._guess_masks = self._guide.masks(reply, guesses)
        return guesses[: len(self._guess_masks) - 1]

    def span(self, count: int, guesses: list[int]) -> tuple[_core.Span, int]:
        sequence = self.state.sequence
        tokens = self.state.content[len(sequence) : len(sequence) + count] + guesses
        if count < self.pending:
            return _core.Span(sequence, tokens, 0), 0
        outputs = 1 + len(guesses)
        most = min(self._most_draws(), len(self.drawn) + 1 + self.state.room - count)
        if self._guide:
            self._draws.allow(self._guess_masks if guesses else [self._guide.mask(self._reply)])
            most = 0  # the step must not go on without a mask
        return _core.Span(sequence, tokens, outputs, self._draws, most), outputs

    def deliver(self, logits: NDArray[np.float32], seconds: float) -> None:
        if self.drawn:
            self.generation_seconds += seconds
        else:
            self.prompt_seconds += seconds
            if self.pending == 0:
                self._mark()
        self.collect()

    def end(self) -> None:
        self._drafter = self._guide = None
        super().end()

    @property
    def _reply(self) -> list[int]:
        return self.tokens[self._prompt_length :]

    def _mark(self) -> None:
        """At both ends of the prompt: the next may differ from it, or spell the reply in other tokens."""
        state = self.state
        may_shift = state.shifts and len(self.tokens) + self._limit > state.shape.size
        if not state.disposable and (may_shift or state.engine.traits.forgets):
            state.mark()

    def _most_draws(self) -> int:
        """The first token goes to its reader at once."""
        return min(self._limit, self.accepted + LOOKAHEAD) if self.drawn else 1

    def _draws_error(self) -> Exception | None:
        try:
            self._draws.check()
        except Exception as error:
            return error.with_traceback(None)
        return None
