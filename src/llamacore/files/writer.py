"""Writing a GGUF model, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.files.atomic import replacing
from llamacore.files.mixes import Mix
from llamacore.progress import Progress, report

Rows: TypeAlias = NDArray[np.float32]

_F16_MAX = float(np.finfo(np.float16).max)
_HEADER_ALLOWANCE = 16 << 20  # above the keys of a vocabulary of 256k tokens


@dataclass(frozen=True)
class Tensor:
    """A tensor to write. `chunks()` gives its values in order, in runs of whole rows."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[Rows]]
    origin: str  # what error messages call it


def write_model(
    out: Path, header: gguf.GGUFWriter, tensors: Sequence[Tensor], mix: Mix, progress: Progress
) -> None:
    """Write the keys in `header` and the tensors to `out`, whole or not at all."""
    header.add_file_type(mix.label)
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    kinds = [mix.type_of(tensor.name, tensor.shape) for tensor in tensors]
    total = 0
    for tensor, kind in zip(tensors, kinds, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
        total += size

    with (
        replacing(out, total + _HEADER_ALLOWANCE) as draft,
        report(progress, total, f"Converting to {mix.label.name.partition('_')[2]}", "B") as advance,
    ):
        try:
            header.write_header_to_file(draft)
            header.write_kv_data_to_file()
            header.write_ti_data_to_file()
        finally:
            header.close()
        # GGUFWriter takes only whole tensors, and an embedding table alone can be gigabytes.
        with draft.open("ab") as file:
            header.write_padding(file, file.tell())
            for tensor, kind in zip(tensors, kinds, strict=True):
                for rows in tensor.chunks():
                    _check_range(rows, kind, tensor.origin)
                    advance(file.write(_encode(rows, kind).data))
                header.write_padding(file, file.tell())


def _encode(rows: Rows, kind: GGMLQuantizationType) -> NDArray[np.uint8]:
    # The reciprocal of a subnormal scale overflows; such a block's stored scale is zero anyway.
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(gguf.quantize(rows, kind)).view(np.uint8)


def _check_range(rows: Rows, kind: GGMLQuantizationType, origin: str) -> None:
    peak = max(float(rows.max()), -float(rows.min()))  # a NaN comes through both
    if not math.isfinite(peak):
        raise ModelFileError(f"{origin} holds NaN or infinite weights; get a sound copy of the model")
    if peak > _F16_MAX and kind not in (GGMLQuantizationType.F32, GGMLQuantizationType.BF16):
        raise UnsupportedModelError(
            f"{origin} holds a weight of {peak:g}, too large for {kind.name}; convert to BF16 or F32"
        )
