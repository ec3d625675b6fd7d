"""Jobs that compute given tokens, and sample nothing."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.errors import ModelFileError
from llamacore.runtime.adapters import LoadedLora
from llamacore.runtime.jobs.job import Job
from llamacore.runtime.prefixes import PrefixCache
from llamacore.runtime.sequence import SequenceState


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
            try:
                (self._take or self._gather)(self._next_output - self._first_output, rows)
            except ModelFileError as error:  # which must end this job alone, and not the step
                self.fail(error)
                return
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


class HiddenStatesJob(PrefillJob):
    """Fills `states` with every token's hidden state after each of the numbers of `layers`."""

    def __init__(
        self, state: SequenceState, tokens: list[int], layers: list[int], lora: LoadedLora | None
    ) -> None:
        super().__init__(state, tokens, 0, output="hidden", lora=lora)
        self._layers = layers
        self.states = np.empty((len(layers), len(tokens), state.engine.traits.width), np.float32)

    def _span(self, tokens: list[int], draft: list[int]) -> _core.Span:
        span, start = super()._span(tokens, draft), self.state.position
        for layer, rows in zip(self._layers, self.states, strict=True):
            span.tap(layer, rows[start : start + len(tokens)])
        return span
