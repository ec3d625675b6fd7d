"""The job of a reply with a `logits_processor`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamacore import _core
from llamacore.runtime.jobs.decode import DecodeJob
from llamacore.runtime.logprobs import largest_logit

LogitsProcessor: TypeAlias = Callable[[list[int], NDArray[np.float32]], ArrayLike]


class ProcessedJob(DecodeJob):
    """A step only computes the logits. The job then pauses until its owner has sampled from them.

    So the user's function runs once for each token, in its caller's thread and without the engine lock. It
    may use the model, and neither its time nor its exceptions concern other calls.
    """

    def __init__(self, processor: LogitsProcessor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._processor = processor
        self._draft: list[int] = []
        # The logits that wait for the owner, each with the draft token that the next were computed after.
        self._rows: list[tuple[NDArray[np.float32], int]] = []

    def ready(self) -> bool:
        return self.over or self.paused

    @property
    def paused(self) -> bool:
        return bool(self._rows)

    def collect(self) -> None:
        """Steps leave only the prompt's scores, and `sample` takes over its own tokens."""
        if self._scores:
            super().collect()

    def draft(self, most: int, least_chance: float) -> list[int]:
        """Recurrent layers can take a draft token back only within the step."""
        return [] if self.state.engine.traits.recurrent else super().draft(most, least_chance)

    def sample(self) -> bool:
        if not self._rows:
            return False
        logits, drafted = self._rows[0]
        if matcher := self._matcher:
            self._samples.allow([matcher.mask(self._reply)])
        self._samples.sample(self._processed(logits), logits)
        self._samples.check()
        super().collect()
        self._rows = self._rows[1:] if self.tokens[-1] == drafted else []
        return True

    def _span(self, tokens: list[int], draft: list[int]) -> _core.Span:
        state, self._draft = self.state, draft
        if self._scores or len(tokens) < self.pending:
            return super()._span(tokens, draft)
        if draft:  # the next `seek` takes back those that were wrong
            state.target = state.target + draft
        return _core.Span(state.sequence, tokens + draft, 1 + len(draft))

    def deliver(self, rows: NDArray[np.float32], seconds: float) -> None:
        if self._scores or not len(rows):
            super().deliver(rows, seconds)
            return
        self._seconds["decode" if self.sampled else "prefill"] += seconds
        if not self.decoding:
            self._checkpoint()
        self._rows = list(zip(rows.copy(), [*self._draft, -1], strict=True))

    def _processed(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        largest_logit(logits)  # so that damaged weights are not taken for the function's fault
        result = self._processor(list(self._text), logits.copy())
        if np.shape(result) != logits.shape:
            given = f"one of shape {np.shape(result)}" if np.ndim(result) else repr(result)
            raise ValueError(f"logits_processor must return an array of shape {logits.shape}, not {given}")
        processed = np.ascontiguousarray(result, np.float32)
        if not (processed < np.inf).all():
            raise ValueError(
                "logits_processor returned a NaN or +inf. To force a token, give the others -inf"
            )
        return processed
