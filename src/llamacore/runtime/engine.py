"""The C++ engine, made safe to close while it is in use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.runtime.lock import EngineLock

# Taking the GIL back can cost 5 ms, so a step that samples goes on decoding for this long.
_BURST_SECONDS = 0.02

_BATCH_SIZE = 256
_LARGE_BATCH_SIZE = 512  # each expert sees only a few of the tokens, and a GPU or AMX wants many


class Traits(NamedTuple):
    """What the runtime must know about a model's architecture and placement."""

    layers: int
    width: int
    streams: int  # residual ones
    stream_scale: float  # by which the engine's residual stream differs from the publisher's
    labels: int  # of a reranker's head
    causal: bool
    generates: bool
    learned_positions: bool
    forgets: bool  # it has sliding or recurrent layers, so a sequence cannot go back to every length
    recurrent: bool
    draft_head: bool
    experts: bool
    on_gpu: bool  # some of it
    short_context: int  # LongRoPE's original length, beyond which a text has other frequencies


class Engine:
    """A step, and any change to a sequence that a step may be using, needs the `lock`."""

    def __init__(self, core: _core.Engine, batch_size: int | None, isa: str) -> None:
        self.traits = Traits(**core.traits)
        large = self.traits.experts or self.traits.on_gpu or isa == "amx"
        usual = _core.STREAMED_BATCH if core.streamed_from else _LARGE_BATCH_SIZE if large else _BATCH_SIZE
        self.batch_size = batch_size or usual
        self.lock = EngineLock()
        self._core: _core.Engine | None = core

    @property
    def core(self) -> _core.Engine:
        core = self._core
        if core is None:
            raise ValueError("the model is closed")
        return core

    @property
    def closed(self) -> bool:
        return self._core is None

    def close(self) -> None:
        """Free the weights. A step that is running holds them until it notices and raises."""
        self._core = None

    def step(
        self,
        spans: Sequence[_core.Span],
        check: Callable[[], object] = lambda: None,
        observer: _core.Observations | None = None,
    ) -> list[NDArray[np.float32]]:
        """Run the spans as one batch, and return the outputs of each.

        `check` is called every 50 ms or so, as are signal handlers. An exception abandons the step.
        """
        return self.core.step(spans, _BURST_SECONDS, lambda: (self.core, check()), observer)
