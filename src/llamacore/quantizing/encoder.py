"""Writing a model in the formats that a recipe asks for, a few rows at a time."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType

from llamacore import _core
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import Rows, Tensor, write_gguf
from llamacore.progress import Progress
from llamacore.quantizing.mixes import EMBEDDINGS, FLOATS, FORMATS, file_type, head_of
from llamacore.quantizing.recipe import Recipe

# For estimated importance. Chosen on SmolLM2-1.7B against its real imatrix; powers of 2 to 4 do as well.
_POWER = 3
_FARTHEST = 10


def write_model(
    out: Path,
    keys: Mapping[str, GGUFValue],
    tensors: Sequence[Tensor],
    recipe: Recipe,
    progress: Progress,
    kept: Container[str] = (),
) -> None:
    """Write the keys and the tensors to `out`, whole or not at all. The `kept` ones keep their format."""
    plain = {key: value.value for key, value in keys.items()}
    formats = recipe.formats(plain, [tensor for tensor in tensors if tensor.name not in kept])
    importance = recipe.imatrix.for_model(plain, tensors) if recipe.imatrix else {}
    cpu = recipe.cpu()
    encoded = []
    for tensor in tensors:
        format = formats.get(tensor.name, tensor.format)
        if format != tensor.format and tensor.format not in FORMATS:
            raise UnsupportedModelError(
                f"{tensor.origin} is {tensor.format}, which llamacore cannot decode; start from an F16 file"
            )
        inputs = [] if format in FLOATS else importance.get(tensor.name, [])
        # Q8_0 loses too little to be worth a second pass, and a table that is only looked up has no inputs.
        looked_up = tensor.name.endswith(EMBEDDINGS) and tensor.name != head_of(tensors)
        estimate = format not in (*FLOATS, "Q8_0") and not looked_up
        chunks = partial(_encode, cpu, tensor, format, inputs, estimate)
        encoded.append(replace(tensor, format=format, chunks=chunks))

    labels = {
        "general.file_type": GGUFValue(file_type(recipe.mix), GGUFValueType.UINT32),
        "general.quantization_version": GGUFValue(GGML_QUANT_VERSION, GGUFValueType.UINT32),
    }
    if recipe.imatrix:
        labels["quantize.imatrix.file"] = GGUFValue(recipe.imatrix.path.name, GGUFValueType.STRING)
        labels["quantize.imatrix.entries_count"] = GGUFValue(len(importance), GGUFValueType.UINT32)
    write_gguf(out, {**keys, **labels}, encoded, progress, f"Converting to {recipe.mix}")


def _encode(
    cpu: _core.Cpu, tensor: Tensor, format: str, inputs: list[Rows], estimate: bool
) -> Iterator[Rows]:
    """The tensor's chunks in `format`. `inputs` is what an imatrix knows, with a row for each expert."""
    if tensor.format not in FORMATS:
        yield from tensor.chunks()
        return

    def decode(rows: Rows) -> Rows:
        return rows if tensor.format == "F32" else cpu.dequantize(rows, tensor.format)

    if not inputs and estimate and format != tensor.format and tensor.nbytes:
        inputs = [_estimate_importance(map(decode, tensor.chunks()), tensor.shape[-2])]
    done = 0
    for rows in tensor.chunks():
        values = decode(rows)
        if format == tensor.format:
            _require_finite(values, tensor)
            yield rows
            continue
        by_column = [known[done // tensor.shape[-2]] for known in inputs]
        done += len(rows)
        try:
            blocks = cpu.quantize(values, format, *by_column)
        except ValueError as error:
            _require_finite(values, tensor)
            raise UnsupportedModelError(
                f"{tensor.origin} holds a weight of {np.abs(values).max():g}, too large for {format}; "
                "convert to BF16 or F32"
            ) from error
        yield blocks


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
