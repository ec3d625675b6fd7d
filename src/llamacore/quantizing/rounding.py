"""Rounding a tensor's weights to a format, a few rows at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

from llamacore import _core
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import Rows, Tensor
from llamacore.quantizing.mixes import EMBEDDINGS, FLOATS, FORMATS

# For estimated importance. Chosen on SmolLM2-1.7B against its real imatrix; powers of 2 to 4 do as well.
_POWER = 3
_FARTHEST = 10


@dataclass(frozen=True)
class ByImportance:
    """Rounds one matrix by what is known of each column's input: its mean square, and maybe its mean."""

    cpu: _core.Cpu
    known: tuple[Rows, ...] = ()

    def round(self, values: Rows, format: str) -> Rows:
        return self.cpu.quantize(values, format, *self.known)

    def cost(self, values: Rows, format: str) -> float:
        squares = np.square(values - self.cpu.dequantize(self.round(values, format), format), dtype=float)
        return float((squares * self.known[0] if self.known else squares).sum())


@dataclass(frozen=True)
class WithFeedback:
    """Rounds one matrix so that each column makes up for the errors of the earlier ones."""

    cpu: _core.Cpu
    feedback: _core.Feedback

    def round(self, values: Rows, format: str) -> Rows:
        return self.feedback.quantize(self.cpu, values, format)[0]

    def cost(self, values: Rows, format: str) -> float:
        return self.feedback.quantize(self.cpu, values, format)[1]


Rounding = ByImportance | WithFeedback


@dataclass(frozen=True)
class Rounder:
    """`importance` is what an imatrix knows, with a row for each expert. `head` gives the logits."""

    cpu: _core.Cpu
    importance: Mapping[str, list[Rows]]
    head: str

    def chunks(self, tensor: Tensor, format: str) -> Iterator[Rows]:
        """The tensor in `format`, without a calibration."""
        if format == tensor.format:
            for rows in tensor.chunks():
                if format in FORMATS:
                    _require_finite(self._decode(rows, format), tensor)
                yield rows
            return
        known = self._known(tensor, format)
        for index, matrix in enumerate(self.matrices(tensor)):
            rounding = ByImportance(self.cpu, tuple(each[index] for each in known))
            yield from (rounded(rounding, values, format, tensor) for values in matrix)

    def first_rounding(self, tensor: Tensor, format: str) -> ByImportance:
        """How `chunks` rounds the tensor's first matrix."""
        return ByImportance(self.cpu, tuple(each[0] for each in self._known(tensor, format)))

    def matrices(self, tensor: Tensor) -> Iterator[Iterator[Rows]]:
        """The values of each matrix of a stack, in chunks. Each must be used before the next is taken."""
        done = 0

        def index_of(rows: Rows) -> int:
            nonlocal done
            done += len(rows)
            return (done - 1) // tensor.shape[-2]

        for _, chunks in groupby(tensor.chunks(), index_of):
            yield (self._decode(rows, tensor.format) for rows in chunks)

    def _decode(self, rows: Rows, format: str) -> Rows:
        return rows if format == "F32" else self.cpu.dequantize(rows, format)

    def _known(self, tensor: Tensor, format: str) -> list[Rows]:
        if format in FLOATS:
            return []
        if tensor.name in self.importance:
            return self.importance[tensor.name]
        # Q8_0 loses too little to be worth a second pass, and a table that is only looked up has no inputs.
        looked_up = tensor.name.endswith(EMBEDDINGS) and tensor.name != self.head
        if format == "Q8_0" or looked_up or not tensor.nbytes:
            return []
        return [_estimate_importance(chain.from_iterable(self.matrices(tensor)), tensor.shape[-2])]


def rounded(rounding: Rounding, values: Rows, format: str, tensor: Tensor) -> Rows:
    """Some of the tensor's rows in `format`."""
    try:
        return rounding.round(values, format)
    except ValueError as error:
        _require_finite(values, tensor)
        raise UnsupportedModelError(
            f"{tensor.origin} holds a weight of {np.abs(values).max():g}, too large for {format}; "
            "convert to BF16 or F32"
        ) from error


def _require_finite(values: Rows, tensor: Tensor) -> None:
    if not np.isfinite(values).all():
        raise ModelFileError(f"{tensor.origin} holds NaN or infinite weights; get a sound copy of the model")


def _estimate_importance(chunks: Iterable[Rows], height: int) -> Rows:
    """Importance without an imatrix, as `float32[matrices, columns]`, for matrices of `height` rows.

    Training treats a column with unusual inputs unusually: its weights end up much larger or smaller than
    the others. So a column counts for more the further its mean square is from the median, either way.
    """
    sums: list[Rows] = []
    done = 0
    with np.errstate(all="ignore"):  # weights that are not finite get their error from the quantizer
        for rows in chunks:
            if done % height == 0:
                sums.append(np.zeros(rows.shape[1]))
            sums[-1] += np.square(rows).sum(0, np.float64)
            done += len(rows)
        ratio = np.array(sums) / np.median(sums, axis=1, keepdims=True)
        distance = np.nan_to_num(np.maximum(ratio, 1 / ratio), nan=1).clip(1, _FARTHEST)
    return np.asarray(distance**_POWER, np.float32)
