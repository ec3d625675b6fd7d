"""Running a model over a text in separate chunks, cut as llama.cpp cuts them."""

import logging
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.arguments import integer
from llamacore.model import Model
from llamacore.quantizing.text import Text
from llamacore.runtime.loaded import generator_of
from llamacore.runtime.sequence import CacheConfig, SequenceState

_SHORTEST_CONTEXT = 8
_LOGITS_AT_ONCE = 1 << 24


def cut(model: Model, text: str | os.PathLike[str], context: int, limit: int | None) -> list[list[int]]:
    """The text's first `limit` chunks of `context` tokens. Each starts with BOS if the model uses one."""
    generator_of("model", model)
    context = integer("context", context, _SHORTEST_CONTEXT)
    limit = None if limit is None else integer("chunks", limit, 1)
    chunks = Text("text", text).chunks(model.tokenizer, context, "Use a longer text or a smaller context")
    if context > model.context_length:
        logging.getLogger("llamacore").warning(
            "chunks of %d tokens are longer than the %d that the model was trained for",
            context,
            model.context_length,
        )
    return chunks[:limit]


def logits_from(
    model: Model, tokens: list[int], first: int, observer: _core.Observations | None = None
) -> Iterator[NDArray[np.float32]]:
    """The logits of the positions from `first` on, out of an empty cache, in pieces of bounded size."""
    runtime = generator_of("model", model)
    state = SequenceState(runtime.engine, CacheConfig(len(tokens), 0, runtime.cache_types), shifts=False)
    state.observer = observer
    if observer and state.long_rope_from < len(tokens):
        state.long_rope_from = 0  # or the first tokens would be computed, and counted, twice
    step = max(1, _LOGITS_AT_ONCE // model.vocab_size)
    for start in range(first, len(tokens), step):
        end = min(start + step, len(tokens))
        yield runtime.scheduler.evaluate(state, tokens[:end], end - start)
