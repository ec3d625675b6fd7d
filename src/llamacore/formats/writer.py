"""The bytes of a GGUF file.

The gguf package's writer takes only whole tensors, and an embedding table alone can be gigabytes. Nor can it
write every key that a file may hold, such as an empty array.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValue, GGUFValueType
from numpy.typing import NDArray

from llamacore.formats.atomic import replacing
from llamacore.progress import Progress, report

Rows: TypeAlias = NDArray[Any]

CHUNK_VALUES = 1 << 20

_VERSION = 3
_STRUCT_CODES = "BbHhIif?..Qqd"  # by GGUFValueType


@dataclass(frozen=True)
class Tensor:
    """`chunks()` gives the values in runs of whole rows of one matrix: float32 for F32, else raw bytes."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[Rows]]
    origin: str  # what error messages call it
    format: str = "F32"

    @property
    def nbytes(self) -> int:
        values, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.format]]
        return math.prod(self.shape) // values * size

    def padded_bytes(self, alignment: int) -> int:
        return self.nbytes + -self.nbytes % alignment


def write_gguf(
    out: Path,
    keys: Mapping[str, GGUFValue],
    tensors: Sequence[Tensor],
    progress: Progress = False,
    description: str = "",
) -> None:
    """Write the file whole or not at all."""
    header, alignment = _header(keys, tensors), alignment_of(keys)
    with (
        replacing(out, len(header) + sum(t.padded_bytes(alignment) for t in tensors)) as partial,
        report(progress, sum(tensor.nbytes for tensor in tensors), description, "B") as advance,
        partial.open("wb") as file,
    ):
        file.write(header)
        for tensor in tensors:
            for rows in tensor.chunks():
                advance(file.write(np.ascontiguousarray(rows).data))
            file.write(bytes(-tensor.nbytes % alignment))


def alignment_of(keys: Mapping[str, GGUFValue]) -> int:
    return int(keys["general.alignment"].value) if "general.alignment" in keys else 32


def file_size(keys: Mapping[str, GGUFValue], tensors: Sequence[Tensor]) -> int:
    return len(_header(keys, tensors)) + sum(t.padded_bytes(alignment_of(keys)) for t in tensors)


def _header(keys: Mapping[str, GGUFValue], tensors: Sequence[Tensor]) -> bytes:
    alignment = alignment_of(keys)
    header = bytearray(struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(keys)))
    for key, value in keys.items():
        header += _string(key) + encode_value(value)
    offset = 0
    for tensor in tensors:
        rank, kind = len(tensor.shape), GGMLQuantizationType[tensor.format]
        header += _string(tensor.name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], kind, offset)
        offset += tensor.padded_bytes(alignment)
    return bytes(header) + bytes(-len(header) % alignment)


def encode_value(value: GGUFValue) -> bytes:
    if value.type != GGUFValueType.ARRAY:
        return struct.pack("<I", value.type) + _items(value.type, [value.value])
    kind = GGUFValueType.get_type(value.value[0]) if value.sub_type is None else value.sub_type
    return struct.pack("<IIQ", value.type, kind, len(value.value)) + _items(kind, value.value)


def _items(kind: GGUFValueType, items: Sequence[Any]) -> bytes:
    if kind == GGUFValueType.STRING:
        return b"".join(map(_string, items))
    return struct.pack(f"<{len(items)}{_STRUCT_CODES[kind]}", *items)


def _string(text: str | bytes) -> bytes:
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data
