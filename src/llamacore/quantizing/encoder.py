"""Writing a model in the formats that a recipe asks for."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType

from llamacore import _core
from llamacore.errors import OutOfMemoryError, UnsupportedModelError
from llamacore.formats.atomic import check_room, scratch_file
from llamacore.formats.writer import CHUNK_VALUES, Rows, Tensor, alignment_of, file_size, write_gguf
from llamacore.hardware import memory
from llamacore.progress import Progress, report
from llamacore.quantizing.calibration import Calibration, Work, calibration_chunks, stage_bytes
from llamacore.quantizing.mixes import FLOATS, FORMATS, file_type, find_mix, head_of, is_matrix, layer_of
from llamacore.quantizing.recipe import Recipe
from llamacore.quantizing.rounding import Rounder
from llamacore.quantizing.sizing import Survey, choose_within, options_of
from llamacore.text.tokenizer import Tokenizer


def write_model(
    out: Path,
    keys: Mapping[str, GGUFValue],
    tensors: Sequence[Tensor],
    recipe: Recipe,
    progress: Progress,
    kept: Container[str] = (),
    source: Path | None = None,
) -> None:
    """Write the keys and the tensors to `out`, whole or not at all. The `kept` ones keep their format.

    `source` is a GGUF file with these tensors, if there is one.
    """
    job = _Job(out, keys, tensors, recipe, kept)
    if recipe.mix and not recipe.calibration:
        job.write(job.rounder.chunks, progress)
    else:
        job.run_model_and_write(source, progress)


class _Job:
    def __init__(
        self,
        out: Path,
        keys: Mapping[str, GGUFValue],
        tensors: Sequence[Tensor],
        recipe: Recipe,
        kept: Container[str],
    ) -> None:
        self._out, self._tensors, self._recipe, self._kept = out, tensors, recipe, kept
        self._plain = {key: value.value for key, value in keys.items()}
        self._matrices = [tensor for tensor in tensors if is_matrix(tensor) and tensor.name not in kept]
        self._formats = recipe.formats(self._plain, self._matrices)
        importance = recipe.imatrix.for_model(self._plain, tensors) if recipe.imatrix else {}
        self.rounder = Rounder(recipe.cpu(), importance, head_of(tensors))
        for tensor in self._matrices:
            if self._formats.get(tensor.name) != tensor.format and tensor.format not in FORMATS:
                raise UnsupportedModelError(
                    f"{tensor.origin} is {tensor.format}, which llamacore cannot decode; "
                    "start from an F16 file"
                )
        self._keys = dict(keys)
        self._label("general.file_type", file_type(recipe.mix or "F16"))
        self._label("general.quantization_version", GGML_QUANT_VERSION)
        if recipe.imatrix:
            self._label("quantize.imatrix.file", recipe.imatrix.path.name)
            self._label("quantize.imatrix.entries_count", len(importance))

    def write(self, chunks: Callable[[Tensor, str], Iterable[Rows]], progress: Progress) -> None:
        pairs = zip(self._tensors, self._in_formats(self._formats), strict=True)
        encoded = [replace(new, chunks=partial(chunks, old, new.format)) for old, new in pairs]
        write_gguf(self._out, self._keys, encoded, progress, f"Converting to {self._recipe.mix}")

    def run_model_and_write(self, source: Path | None, progress: Progress) -> None:
        """For a calibration or a size. All that can be refused is refused before the model runs."""
        if self._is_draft_head():
            raise UnsupportedModelError(
                "A calibration or a size needs a model that runs by itself, and this is a draft head; "
                "give only a mix"
            )
        recipe, tokenizer = self._recipe, self._tokenizer()
        chunks = calibration_chunks(recipe.calibration, tokenizer, self._plain) if recipe.calibration else []
        if tokens := sum(map(len, chunks)):
            self._label("quantize.calibration.tokens", tokens)
        free = [tensor for tensor in self._matrices if tensor.name not in self._formats]
        options = {tensor.name: options_of(tensor, alignment_of(self._keys)) for tensor in free}
        smallest = {name: min(sizes, key=sizes.__getitem__) for name, sizes in options.items()}
        least = file_size(self._keys, self._in_formats(self._formats | smallest))
        if recipe.size is not None and recipe.size < least:
            raise ValueError(
                f"size is {recipe.size:,} bytes, and the least that this model can take is {least:,} bytes"
            )
        size = min(recipe.size or least, least + sum(max(sizes.values()) for sizes in options.values()))
        halves = self._in_formats({tensor.name: "F16" for tensor in self._matrices})
        check_room(
            self._out, (2 * size if chunks else size) + (0 if source else file_size(self._keys, halves))
        )

        work = Work(self._plain, self.rounder.head)
        survey = Survey(self.rounder, work, free, tokenizer, chunks) if free else None
        total = sum(work.of(tensor, tokens) for tensor in self._tensors)
        total += (survey.total if survey else 0) + (0 if source else sum(map(work.copying, self._tensors)))
        with ExitStack() as stack:
            advance = stack.enter_context(report(progress, total, "Quantizing", ""))
            source = source or self._write_floats(stack.enter_context(scratch_file(self._out)), advance)
            stepper = recipe.stepper(source)
            rounded = [t for t in self._matrices if self._formats.get(t.name) not in (*FLOATS, t.format)]
            _require_runnable(stepper, chunks, [t for t in rounded if work.per_token(t)])
            if survey:
                self._formats |= choose_within(
                    options, survey.losses(stepper, options, advance), size - least
                )
            if not recipe.mix:
                self._label("general.file_type", file_type(self._nearest_mix()))
            spool = _Spool(stack.enter_context(TemporaryFile(dir=self._out.resolve().parent)))
            calibration = Calibration(
                stepper, self.rounder, chunks, recipe.stepper(source) if chunks else None
            )
            for tensor, blocks in calibration.quantize(self._matrices, self._formats):
                spool.add(tensor.name, blocks)
                advance(work.of(tensor, tokens))
            del calibration, stepper

            def stored(tensor: Tensor, format: str) -> Iterator[Rows]:
                if tensor.name in spool:
                    yield from spool.chunks(tensor.name)
                else:
                    yield from self.rounder.chunks(tensor, format)
                    advance(work.of(tensor, tokens))

            self.write(stored, progress=False)

    def _is_draft_head(self) -> bool:
        """In a file of its own. It has either none of the model's layers, or projections around its own."""
        names = [tensor.name for tensor in self._tensors]
        alone = any(".nextn." in name for name in names) and 0 not in map(layer_of, names)
        return alone or any(name.startswith("nextn.") for name in names)

    def _tokenizer(self) -> Tokenizer:
        """The keys go through a file, since a converter's values do not yet have the types that are read."""
        with scratch_file(self._out) as path:
            write_gguf(path, self._keys, [])
            return Tokenizer.load(path)

    def _write_floats(self, path: Path, advance: Callable[[int], None]) -> Path:
        """A file that the engine can run, for tensors that come from a checkpoint."""

        def chunks(tensor: Tensor, format: str) -> Iterator[Rows]:
            yield from self.rounder.chunks(tensor, format)
            advance(Work.copying(tensor))

        _Job(path, self._keys, self._tensors, Recipe("F16"), self._kept).write(chunks, progress=False)
        return path

    def _label(self, key: str, value: Any) -> None:
        self._keys[key] = GGUFValue(
            value, GGUFValueType.STRING if isinstance(value, str) else GGUFValueType.UINT32
        )

    def _in_formats(self, formats: Mapping[str, str]) -> list[Tensor]:
        return [replace(tensor, format=formats.get(tensor.name, tensor.format)) for tensor in self._tensors]

    def _nearest_mix(self) -> str:
        """The one that is named after the format with the most weights."""
        weights: Counter[str] = Counter()
        for tensor in self._matrices:
            weights[self._formats[tensor.name]] += math.prod(tensor.shape)
        return find_mix(weights.most_common(1)[0][0])


def _require_runnable(stepper: _core.Stepper, chunks: list[list[int]], rounded: Sequence[Tensor]) -> None:
    if not stepper.generates:
        raise UnsupportedModelError(
            "A calibration or a size needs a model that predicts tokens, and this is an encoder; "
            "give only a mix"
        )
    free = memory.HOST.free()
    if not chunks:
        # A size's trial holds two copies of a block's matrices, of which three may be large.
        if (trial := 4 * max((math.prod(tensor.shape) for tensor in rounded), default=0)) > free:
            raise OutOfMemoryError(
                f"Measuring for a size takes {trial:,} bytes, and {free:,} are free; give a mix instead"
            )
        return
    # The text also goes through the original, of which one more stream is kept.
    activations = 3 * sum(stepper.bytes_for(len(chunk)) for chunk in chunks)
    # The input of a GLU's last matrix is kept, and no matrix has a wider one.
    activations += 4 * sum(map(len, chunks)) * max((tensor.shape[-1] for tensor in rounded), default=0)
    stage = max(map(stage_bytes, rounded), default=0)
    if activations + stage > free:
        remedy = "use a shorter text" if stage < free else "use an imatrix instead"
        raise OutOfMemoryError(
            f"The calibration takes {activations:,} bytes for its {sum(map(len, chunks)):,} tokens and "
            f"{stage:,} for the largest matrices, and {free:,} are free; {remedy}"
        )


class _Spool:
    """Finished tensors, on disk. They come in the order of the model's pass, and not of the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places: dict[str, range] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def add(self, name: str, blocks: Rows) -> None:
        start = self._file.tell()
        self._places[name] = range(start, start + self._file.write(blocks.data), CHUNK_VALUES)

    def chunks(self, name: str) -> Iterator[Rows]:
        place = self._places[name]
        self._file.seek(place.start)
        for start in place:
            yield np.frombuffer(self._file.read(min(place.step, place.stop - start)), np.uint8)
