"""Perplexity, and the distance from a reference model, by llama.cpp's method."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from llamacore.errors import ModelFileError
from llamacore.measure.chunks import cut, logits_from
from llamacore.model import Model
from llamacore.progress import Progress, report_chunks
from llamacore.runtime.loaded import generator_of

_LOGITS_IN_CACHE = 1 << 16  # the passes of a softmax over this many stay in the second-level cache
_NEGLIGIBLE = -16  # llama.cpp leaves tokens below this log-probability out of the divergence


@dataclass(frozen=True)
class Perplexity:
    """`value` ± its standard `error`, over `tokens` scored tokens. `running` is the value after each chunk.

    Against a reference, `kl` ± `kl_error` is the mean KL divergence from it in nats, and `top_agreement` is
    the share of positions at which both models rank the same token first. Without one they are None.
    """

    value: float
    error: float
    tokens: int
    running: tuple[float, ...] = field(repr=False)
    kl: float | None = None
    kl_error: float | None = None
    top_agreement: float | None = None

    def __str__(self) -> str:
        text = f"PPL = {self.value:.4f} +/- {self.error:.5f}"
        if self.kl is None:
            return text
        return (
            f"{text}, KL = {self.kl:.6f} +/- {self.kl_error:.6f}, same top token = {self.top_agreement:.2%}"
        )


def perplexity(
    model: Model,
    text: str | os.PathLike[str],
    *,
    context: int = 512,
    chunks: int | None = None,
    reference: Model | None = None,
    progress: Progress = None,
) -> Perplexity:
    """Measure how well the model predicts a text, and how far its predictions are from those of `reference`.

    A `str` is the text and a `Path` is a file. It is cut into pieces of `context` tokens, of which at most
    `chunks` are used, and the second half of each is scored.
    """
    pieces = cut(model, text, context, chunks)
    if reference is not None:
        _require_same_vocabulary(model, reference)
    loss, divergence, agreement = _Mean(), _Mean(), _Mean()
    running: list[float] = []
    with report_chunks(progress, len(pieces), "Perplexity") as finished:
        for tokens in pieces:
            targets = iter(tokens[len(tokens) // 2 + 1 :])
            expected = None if reference is None else _log_probabilities(reference, tokens)
            for ours in _log_probabilities(model, tokens):
                loss.add(-ours[np.arange(len(ours)), np.fromiter(targets, np.intp, len(ours))])
                if expected is not None:
                    theirs = next(expected)
                    agreement.add(ours.argmax(1) == theirs.argmax(1))
                    divergence.add((np.exp(theirs) * (theirs > _NEGLIGIBLE) * (theirs - ours)).sum(1))
            with np.errstate(over="ignore"):
                running.append(float(np.exp(loss.value)))
            result = Perplexity(running[-1], running[-1] * loss.error, loss.count, tuple(running))
            if reference is not None:
                result = replace(
                    result, kl=divergence.value, kl_error=divergence.error, top_agreement=agreement.value
                )
            finished(str(result))
    return result


def _require_same_vocabulary(model: Model, reference: Model) -> None:
    generator_of("reference", reference)
    ours, theirs = ((m.vocab_size, m.metadata.get("tokenizer.ggml.tokens")) for m in (model, reference))
    if ours != theirs:
        raise ValueError(
            f"{reference.path} has another vocabulary than {model.path}, so their predictions cannot be "
            "compared. Use the file that the model was quantized from"
        )


def _log_probabilities(model: Model, tokens: list[int]) -> Iterator[NDArray[np.float32]]:
    """The predictions at a chunk's scored positions, a few rows at a time."""
    step = max(1, _LOGITS_IN_CACHE // model.vocab_size)
    for logits in logits_from(model, tokens[:-1], len(tokens) // 2):
        for start in range(0, len(logits), step):
            rows = logits[start : start + step]
            peaks = rows.max(1, keepdims=True)
            if not np.isfinite(peaks).all():
                raise ModelFileError(
                    f"{model.path} gives NaN or infinite logits; get a sound copy of the model"
                )
            rows -= peaks
            rows -= np.log(np.exp(rows).sum(1, keepdims=True))
            yield rows


class _Mean:
    def __init__(self) -> None:
        self.count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, values: NDArray[np.generic]) -> None:
        for value in values.tolist():
            self.count += 1
            self._sum += value
            self._squares += value * value

    @property
    def value(self) -> float:
        return self._sum / self.count

    @property
    def error(self) -> float:
        return math.sqrt(max(0, self._squares / self.count - self.value**2) / (self.count - 1))
