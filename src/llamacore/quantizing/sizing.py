"""The best mix for a size: what each tensor loses in each format, and the choice that loses the least.

Small errors add up in the KL divergence of a model's predictions, and each counts by its square. So the
divergence is measured with one block at a time in a trial format, and is shared out among its tensors.
The squared errors of a few rows then say what it would be in the other formats.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from llamacore import _core
from llamacore.errors import ModelFileError
from llamacore.formats.writer import Rows, Tensor
from llamacore.quantizing.calibration import Calibration, Work
from llamacore.quantizing.mixes import FLOATS, FORMATS, fits, layer_of
from llamacore.quantizing.rounding import Rounder, Rounding
from llamacore.quantizing.varied import VARIED
from llamacore.text.tokenizer import Tokenizer

_PROBE_TOKENS = 128
_SURVEY_CHUNKS = 4  # of the calibration, for the covariances
_SAMPLE_ROWS = 32
_STEPS = 1 << 17  # of size, that the choice tells apart


def options_of(tensor: Tensor, alignment: int) -> dict[str, int]:
    """The formats that a tensor may get, with the bytes that it takes in each."""
    exact = "BF16" if tensor.format == "BF16" else "F16"
    formats = [format for format in FORMATS if format not in FLOATS and fits(tensor, format)]
    return {format: replace(tensor, format=format).padded_bytes(alignment) for format in (*formats, exact)}


class _Trial(NamedTuple):
    """A tensor in its trial format."""

    tensor: Tensor
    block: int | None  # the only one that uses it
    raw: Rows | None  # if the engine can use it
    rounding: Rounding


class Survey:
    """Measures what the tensors lose. `chunks` are those of the calibration, if there is one."""

    def __init__(
        self,
        rounder: Rounder,
        work: Work,
        tensors: Sequence[Tensor],
        tokenizer: Tokenizer,
        chunks: list[list[int]],
    ) -> None:
        self._rounder, self._tensors = rounder, tensors
        # The divergence is measured on other tokens than the covariances.
        self._probe = (chunks[0] if chunks else tokenizer.encode(VARIED))[:_PROBE_TOKENS]
        rest = chunks[1:]
        self._chunks = rest[:: max(1, len(rest) // _SURVEY_CHUNKS)][:_SURVEY_CHUNKS]
        layers = sum(work.per_token(tensor) for tensor in tensors if tensor.name != rounder.head)
        head = sum(map(work.per_token, tensors)) - layers
        self._work, tokens = {}, sum(map(len, self._chunks))
        for tensor in tensors:
            layer = layer_of(tensor.name)
            # The tensors of a layer share two trials, as most layers have two blocks.
            trials = 1 if layer < 0 else 2 * work.layers * work.per_token(tensor) / (layers or 1)
            trial = len(self._probe) * (1.5 * head + 1.2 * layers * (1 - max(0, layer) / work.layers))
            self._work[tensor.name] = round(trials * trial) + work.of(tensor, tokens, aimed=False)
        self.total = sum(self._work.values())

    def losses(
        self, stepper: _core.Stepper, options: Mapping[str, Mapping[str, int]], advance: Callable[[int], None]
    ) -> dict[str, dict[str, float]]:
        """The KL divergence that each tensor causes in each of its formats."""
        probe = _Probe(stepper, self._probe)
        wanted = {tensor.name: tensor for tensor in self._tensors if len(options[tensor.name]) > 1}
        advance(sum(work for name, work in self._work.items() if name not in wanted))
        errors: dict[str, dict[str, float]] = {tensor.name: {} for tensor in self._tensors}
        divergences: dict[str, float] = {}
        for block, trials in groupby(self._trials(stepper, wanted), lambda trial: trial.block):
            together = []
            for trial in trials:
                name = trial.tensor.name
                errors[name] = _relative_errors(self._rounder, trial.tensor, trial.rounding, options[name])
                if trial.raw is not None and block is None:
                    divergences[name] = probe.alone(trial.tensor, trial.raw)
                elif trial.raw is not None:
                    together.append((trial.tensor, trial.raw))
                advance(self._work[name])
            if block is not None:
                divergences |= probe.together(block, together)

        # A tensor that could not be tried, such as a draft head's, counts as typical for its size.
        weights = {tensor.name: math.prod(tensor.shape) for tensor in self._tensors}
        typical = float(np.median([kl / weights[name] for name, kl in divergences.items()] or [1]))
        return {
            name: {
                f: divergences.get(name, typical * weights[name]) * relative.get(f, 0) for f in options[name]
            }
            for name, relative in errors.items()
        }

    def _trials(self, stepper: _core.Stepper, wanted: dict[str, Tensor]) -> Iterator[_Trial]:
        """In the order of the model's pass."""
        rounder, runs, text = self._rounder, stepper.tensors, stepper.start(self._probe)

        def plain(tensor: Tensor) -> tuple[Rows | None, Rounding]:
            format = _trial_format(tensor)
            raw = np.concatenate(list(rounder.chunks(tensor, format))) if tensor.name in runs else None
            return raw, rounder.first_rounding(tensor, format)

        calibration = Calibration(stepper, rounder, self._chunks)
        while inputs := stepper.advance(text, set(wanted)):
            stage = calibration.next_stage(wanted)
            tensors = [wanted.pop(name.partition("#")[0]) for name in inputs[0][0]]
            block = text.block if layer_of(tensors[0].name) >= 0 else None  # the head may be a table too
            if stage:
                done, rounding = stage.quantize(rounder, list(map(_trial_format, tensors)))
                yield from (_Trial(t, block, raw, rounding) for t, raw in zip(tensors, done, strict=True))
            else:
                yield from (_Trial(tensor, block, *plain(tensor)) for tensor in tensors)
        for tensor in wanted.values():  # tables, and what the pass does not use
            yield _Trial(tensor, None, *plain(tensor))


class _Probe:
    """A short text, on which trials are compared with the model as it is.

    Its first eighth is only context. The first token's own prediction is hardly ever used, and yet its
    massive activations can make it lose a thousand times as much as any other.
    """

    def __init__(self, stepper: _core.Stepper, tokens: list[int]) -> None:
        self._stepper, self._tokens, self._text = stepper, tokens, stepper.start(tokens)
        self._scored = slice(len(tokens) // 8, None)
        self._reference = stepper.finish(self._text)[self._scored]
        if not np.isfinite(self._reference).all():
            raise ModelFileError("The model gives NaN or infinite logits; get a sound copy of it")
        self._chances = np.exp(self._reference - self._reference.max(1, keepdims=True))
        self._chances /= self._chances.sum(1, keepdims=True)

    def alone(self, tensor: Tensor, raw: Rows) -> float:
        with self._trying([(tensor, raw)]):
            return self._divergence(self._stepper.start(self._tokens))

    def together(self, block: int, trials: Sequence[tuple[Tensor, Rows]]) -> dict[str, float]:
        """The divergence with all of a block's trials, shared out by how far each moves the stream."""
        self._stepper.run_to([self._text], block)
        stream, moves = self._stepper.next_stream(self._text)[self._scored], {}
        sizes = np.square(stream, dtype=float).sum(1) + 1e-30
        for tensor, raw in trials:
            with self._trying([(tensor, raw)]):
                change = self._stepper.next_stream(self._text)[self._scored] - stream
            moves[tensor.name] = float((np.square(change, dtype=float).sum(1) / sizes).sum())
        with self._trying(trials):
            divergence = self._divergence(self._text)
        return {name: divergence * move / (sum(moves.values()) or 1) for name, move in moves.items()}

    @contextmanager
    def _trying(self, trials: Sequence[tuple[Tensor, Rows]]) -> Iterator[None]:
        for tensor, raw in trials:
            self._stepper.replace(tensor.name, _trial_format(tensor), raw)
        yield
        for tensor, _ in trials:
            self._stepper.restore(tensor.name)

    def _divergence(self, text: _core.SteppedText) -> float:
        """The mean KL divergence to second order: half the variance of the logits' change."""
        total = 0.0
        for change, old, weights in zip(
            self._stepper.finish(text)[self._scored], self._reference, self._chances, strict=True
        ):
            change -= old
            change -= (weights * change).sum()
            total += float((weights * change * change).sum())
        return total / (2 * len(self._reference))


def choose_within(
    options: Mapping[str, Mapping[str, int]], losses: Mapping[str, Mapping[str, float]], spare: int
) -> dict[str, str]:
    """The formats with the least sum of losses, that take at most `spare` bytes more than the smallest do.

    This is a knapsack problem, solved for every budget up to `spare`, in steps that sizes are rounded up to.
    """
    extras = {
        name: {f: size - min(sizes.values()) for f, size in sizes.items()} for name, sizes in options.items()
    }
    common = math.gcd(*(extra for each in extras.values() for extra in each.values()))
    step = max(common, -(-spare // _STEPS), 1)
    counts = {name: [-(-extra // step) for extra in each.values()] for name, each in extras.items()}
    best, picks = np.zeros(spare // step + 1), {}
    for name, formats in options.items():
        totals = np.full((len(formats), len(best)), np.inf)
        for row, format, count in zip(totals, formats, counts[name], strict=True):
            row[count:] = best[: max(0, len(best) - count)] + losses[name][format]
        best, picks[name] = totals.min(0), totals.argmin(0).astype(np.uint8)
    chosen, left = {}, len(best) - 1
    for name in reversed(picks):
        chosen[name] = list(options[name])[picks[name][left]]
        left -= counts[name][picks[name][left]]
    return chosen


def _trial_format(tensor: Tensor) -> str:
    return "IQ4_NL" if tensor.format == "Q4_0" else "Q4_0"


def _relative_errors(
    rounder: Rounder, tensor: Tensor, rounding: Rounding, formats: Mapping[str, int]
) -> dict[str, float]:
    """The squared error of some rows in each format that changes them, over that in the trial format."""
    rows = next(next(rounder.matrices(tensor)))
    rows = np.ascontiguousarray(rows[:: max(1, len(rows) // _SAMPLE_ROWS)][:_SAMPLE_ROWS])
    costs = {f: rounding.cost(rows, f) for f in formats if f not in (*FLOATS, tensor.format)}
    return {format: cost / (costs[_trial_format(tensor)] or 1) for format, cost in costs.items()}
