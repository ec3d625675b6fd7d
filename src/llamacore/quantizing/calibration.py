"""Calibrated quantizing (GPTQ): each matrix is rounded against the covariance of its inputs on a text.

All chunks of the text go through the model together, and stop before each matrix that is not yet quantized.
So the inputs of a matrix come through the quantized form of all that precedes it. A matrix that adds to the
residual stream is aimed at the stream of the unquantized model, and so takes back some of the errors so far.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llamacore import _core
from llamacore.errors import ModelFileError
from llamacore.formats.writer import Rows, Tensor
from llamacore.quantizing.mixes import FLOATS, is_matrix, layer_of, setting
from llamacore.quantizing.rounding import ByImportance, Rounder, Rounding, WithFeedback, rounded
from llamacore.quantizing.text import Text, cut
from llamacore.quantizing.varied import VARIED
from llamacore.text.tokenizer import Tokenizer

_CHUNK_TOKENS = 512
_FEWEST_INPUTS = 32  # an expert with fewer says nothing of how its columns go together
_LONGEST_INPUT = 2  # as a multiple of the median
_OPENING = 10  # what the inputs of a chunk's first token are multiplied by
_CATCHING_UP = 0.5  # the share of the stream's error that one matrix aims to take back; more fits chance
_VALUES_AT_ONCE = 1 << 23


def calibration_chunks(text: Text, tokenizer: Tokenizer, keys: Mapping[str, Any]) -> list[list[int]]:
    """The user's text, and up to a seventh as much of other kinds."""
    length = min(_CHUNK_TOKENS, max(1, setting(keys, "context_length", _CHUNK_TOKENS)))
    chunks = text.chunks(tokenizer, length, "Use a longer text, of about 16,000 tokens")
    varied = tokenizer.encode(VARIED, parse_special=False)
    return chunks + cut(tokenizer, varied, min(length, len(varied)))[: -(-len(chunks) // 7)]


def stage_bytes(tensor: Tensor) -> int:
    """About the memory of its stage: a covariance for each expert, one factor, and copies of the matrix."""
    covariances = 4 * tensor.shape[-1] ** 2 * (math.prod(tensor.shape[:-2]) + 1.5)
    may_be_aimed = len(tensor.shape) == 2 and tensor.shape[0] <= tensor.shape[1]
    return round(covariances + (25 if may_be_aimed else 3) * math.prod(tensor.shape))


class Covariance:
    """The lower triangle of xᵀx, for `count` inputs x. `squares` is its diagonal, with no token favoured.

    For a matrix that is aimed at some `outputs` y, the rows of yᵀx follow.
    """

    def __init__(self, width: int, outputs: int = 0) -> None:
        self.sums, self.count = np.zeros((width + outputs, width), np.float32), 0
        self.squares = np.zeros(width, np.float32)

    def add(self, cpu: _core.Cpu, x: Rows, has_opening: bool = False, y: Rows | None = None) -> None:
        """A token with massive activations is scaled down, as the next norm will do to its errors.

        Otherwise it would outweigh all other tokens together. But the token that opens a text is scaled up:
        it is the attention sink, so an error in its keys and values reaches every later token.
        """
        if not len(x):
            return
        with np.errstate(all="ignore"):  # inputs that are not finite stay so
            both = x.copy() if y is None else np.concatenate([x, y], axis=1)
            both *= _shortening(x)
            x = both[:, : x.shape[1]]
            self.squares += np.einsum("ij,ij->j", x, x)
            both[0] *= _OPENING if has_opening else 1
        _core.add_covariance(cpu, self.sums, both)
        self.count += len(x)

    def damping(self) -> Rows:
        """What is added to the diagonal. The fewer the inputs for each column, the more of xᵀx is chance.

        The numbers were chosen on held-out text, in SmolLM2-135M and in one layer of SmolLM2-1.7B. Half or
        twice does almost as well. The median is used since a few large columns can make up most of the mean.
        """
        typical = np.median(self.squares) or self.squares.mean() or 1
        share = min(0.1 + 4.5 * len(self.squares) / max(self.count, 1), 12)
        return np.asarray(share * (typical + 0.15 * self.squares), np.float32)

    def rounding(self, cpu: _core.Cpu, aimed: Rows | None = None) -> Rounding:
        """`aimed` is the matrix that has the outputs. The damping holds it near its own weights.

        Outputs that are not finite are ignored, so that the error can name the tensor at fault.
        """
        damping = self.damping()
        if self.count < _FEWEST_INPUTS:
            return ByImportance(cpu, (self.sums.diagonal() + damping,))
        sums, aims = np.split(self.sums, [len(damping)])
        if aimed is not None and np.isfinite(aims).all():
            aims += aimed * damping
            sums = self.sums
        return WithFeedback(cpu, _core.Feedback(cpu, sums, damping.tolist()))


@dataclass
class Stage:
    """Tensors that share their input. A stack has a covariance for each of its matrices."""

    tensors: list[Tensor]
    is_aimed: bool = False  # then it is one matrix
    covariances: dict[int, Covariance] = field(default_factory=dict)

    def quantize(self, rounder: Rounder, formats: Sequence[str]) -> tuple[list[Rows], Rounding]:
        """The tensors' bytes, and how the last matrices were rounded. This uses up the covariances."""
        if self.is_aimed:
            values = np.concatenate(list(next(rounder.matrices(self.tensors[0]))))
            rounding = self.covariances.pop(0).rounding(rounder.cpu, values)
            return [rounded(rounding, values, formats[0], self.tensors[0])], rounding
        pieces: list[list[Rows]] = [[] for _ in self.tensors]
        for index, matrices in enumerate(zip(*map(rounder.matrices, self.tensors), strict=True)):
            if index in self.covariances:
                rounding = self.covariances.pop(index).rounding(rounder.cpu)
            for tensor, format, matrix, own in zip(self.tensors, formats, matrices, pieces, strict=True):
                own += (rounded(rounding, values, format, tensor) for values in _joined(matrix))
        return [np.concatenate(own) for own in pieces], rounding


class Calibration:
    """The chunks of a text, on their way through a model, and through the `original` that it is aimed at."""

    def __init__(
        self,
        stepper: _core.Stepper,
        rounder: Rounder,
        chunks: list[list[int]],
        original: _core.Stepper | None = None,
    ) -> None:
        self._stepper, self._rounder, self._original = stepper, rounder, original
        self._originals = [original.start(chunk) for chunk in chunks] if original else []
        self._texts = [stepper.start(chunk) for chunk in chunks]

    def next_stage(self, wanted: Mapping[str, Tensor]) -> Stage | None:
        """Runs the text up to the next of the wanted tensors, if the model multiplies by any more of them."""
        stage, aims = None, iter(list[Rows]())
        for text in self._texts:
            for matrices, values, has_opening, added_bias in self._stepper.advance(text, set(wanted)):
                if not stage:
                    stage = Stage([wanted[name.partition("#")[0]] for name in matrices])
                    if self._original and added_bias is not None:
                        stage.is_aimed, aims = True, self._aims(self._original, text.block, added_bias)
                index, (height, width) = int(matrices[0].partition("#")[2] or 0), stage.tensors[0].shape[-2:]
                if index not in stage.covariances:
                    stage.covariances[index] = Covariance(width, height * stage.is_aimed)
                x = values.reshape(-1, width)
                stage.covariances[index].add(self._rounder.cpu, x, has_opening, next(aims, None))
        if stage and not all(np.isfinite(each.squares).all() for each in stage.covariances.values()):
            raise ModelFileError(
                f"{stage.tensors[0].origin} gets NaN or infinite inputs; get a sound copy of the model"
            )
        return stage

    def _aims(self, model: _core.Stepper, block: int, bias: list[float]) -> Iterator[Rows]:
        """For each text in turn, once it is at the block: what would bring its stream to the original's."""
        model.run_to(self._originals, block)
        befores = [text.stream for text in self._originals]
        model.run_to(self._originals, block + 1)
        for text, original, before in zip(self._texts, self._originals, befores, strict=True):
            with np.errstate(all="ignore"):
                behind = before - text.stream
                aim = original.stream - before + behind * (_CATCHING_UP * _shortening(behind))
                aim -= np.array(bias or 0, np.float32)
            yield aim

    def quantize(
        self, tensors: Iterable[Tensor], formats: Mapping[str, str]
    ) -> Iterator[tuple[Tensor, Rows]]:
        """The bytes of each tensor that is to be rounded to a quantized format, and that the text reaches."""
        wanted = {t.name: t for t in tensors if formats[t.name] not in (*FLOATS, t.format)}
        in_use: dict[str, int] = {}  # the block of each tensor that the model has in its quantized form
        while wanted and (stage := self.next_stage(wanted)):
            block = self._texts[0].block
            for name in [name for name in in_use if in_use[name] < block]:
                self._stepper.restore(name)
                del in_use[name]
            done = stage.quantize(self._rounder, [formats[tensor.name] for tensor in stage.tensors])[0]
            for tensor, blocks in zip(stage.tensors, done, strict=True):
                del wanted[tensor.name]
                self._stepper.replace(tensor.name, formats[tensor.name], blocks)
                in_use[tensor.name] = block
                yield tensor, blocks


class Work:
    """Estimates of the time that steps take, for the progress bar, in units of one float multiply-add."""

    def __init__(self, keys: Mapping[str, Any], head: str) -> None:
        self._head = head
        self._routed = setting(keys, "expert_used_count", 1) / (setting(keys, "expert_count", 0) or 1)
        self.layers = setting(keys, "block_count", 0) or 1

    @staticmethod
    def copying(tensor: Tensor) -> int:
        return 200 * math.prod(tensor.shape)

    def per_token(self, tensor: Tensor) -> int:
        """Of the forward pass."""
        used = is_matrix(tensor) and (layer_of(tensor.name) >= 0 or tensor.name == self._head)
        return round(used * math.prod(tensor.shape) * (self._routed if "_exps." in tensor.name else 1))

    def of(self, tensor: Tensor, tokens: int, aimed: bool = True) -> int:
        """Of quantizing a tensor on a calibration of so many tokens, which may be none."""
        weights = math.prod(tensor.shape)
        if not is_matrix(tensor) or not tokens or not self.per_token(tensor):
            return 2000 * weights
        rows, columns = tensor.shape[-2:]
        covariance = columns / rows * (0.55 if rows < columns else 0.3)  # the other matrices share theirs
        # Aiming runs the original too, and sums the products of inputs and outputs.
        forward = 1.5 + (rows < columns) if aimed else 1.3
        passes = covariance + (0 if tensor.name == self._head else forward)
        return round(
            tokens * self.per_token(tensor) * passes + weights * (5000 + columns * (0.6 + covariance / 2))
        )


def _shortening(x: Rows) -> Rows:
    """A column of factors that leave no row much longer than the median."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x))[:, None]
    longest = _LONGEST_INPUT * np.median(lengths)
    return np.where((lengths > longest) & (longest > 0), longest / lengths, np.float32(1))


def _joined(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Larger chunks, which have work for many threads."""
    held: list[Rows] = []
    for rows in chunks:
        held.append(rows)
        if sum(each.size for each in held) >= _VALUES_AT_ONCE:
            yield np.concatenate(held)
            held = []
    if held:
        yield np.concatenate(held)
