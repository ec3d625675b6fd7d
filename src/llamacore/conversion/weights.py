"""The safetensors weights of a checkpoint, read a few rows at a time, and their places in the GGUF file."""

import json
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np

from llamacore.conversion.folder import CONFIG, WEIGHTS, Json, Snapshot, fp8_block, names_in, shard_names
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import CHUNK_VALUES, Rows, Tensor

_FLOATS = ("F32", "F16", "BF16")
_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "U8": np.uint8,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
_SCALES = "_scale_inv"  # follows the name of an FP8 tensor
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Weight:
    """A stored tensor, or a rearrangement of one: a vector, a matrix or a stack of matrices.

    `read(matrix, rows)` reads the given rows of one matrix. The rows of a vector are its values.
    """

    origin: str
    shape: tuple[int, ...]
    read: Callable[[int, Rows], Rows]
    changes: tuple[Callable[[Rows], Rows], ...] = ()

    def select(self, rows: Rows | slice) -> "Weight":
        """Take these rows of each matrix, in this order."""
        stack, (height, *width) = self.shape[:-2], self.shape[-2:]
        chosen = np.arange(height)[rows]
        shape = (*stack, len(chosen), *width)
        return replace(self, shape=shape, read=lambda matrix, rows: self.read(matrix, chosen[rows]))

    def transpose(self) -> "Weight":
        *stack, height, width = self.shape
        shape = (*stack, width, height)
        return replace(
            self, shape=shape, read=lambda matrix, rows: self.read(matrix, np.arange(height)).T[rows]
        )

    def change(self, function: Callable[[Rows], Rows]) -> "Weight":
        """Apply `function`, which keeps the shape, to each run of rows."""
        return replace(self, changes=(*self.changes, function))

    def chunks(self) -> Iterator[Rows]:
        """Runs of rows of one matrix, with floats as float32."""
        height, *width = self.shape[-2:]
        step = max(1, CHUNK_VALUES // math.prod(width))
        for matrix in range(math.prod(self.shape[:-2])):
            for start in range(0, height, step):
                rows = self.read(matrix, np.arange(start, min(start + step, height)))
                rows = np.asarray(rows, np.uint8 if rows.dtype == np.uint8 else np.float32, order="C")
                with np.errstate(all="ignore"):  # the writer names a weight that is not finite
                    for function in self.changes:
                        rows = function(rows)
                yield rows

    def named(self, name: str) -> Tensor:
        return Tensor(name, self.shape, self.chunks, self.origin)


class Weights:
    """A family takes the tensors that it knows; `unused` is then what it would ignore."""

    def __init__(self, snapshot: Snapshot, modules: Iterable[str] = (), shards: Iterable[str] = ()) -> None:
        """`modules` are subfolders with further tensors, whose names then start with the subfolder's.

        `shards` are the files to read, if they are not those of a checkpoint.
        """
        self._snapshot, folder = snapshot, snapshot.folder
        self._fp8_block = fp8_block(folder)
        self._stored: dict[str, tuple[Path, int, Json]] = {}
        prefixes = dict.fromkeys(shards or shard_names(folder, names_in(folder)), "")
        for shard, prefix in (prefixes | {f"{module}/{WEIGHTS}": f"{module}/" for module in modules}).items():
            start, entries = _read_header(folder / shard)
            for own_name, entry in entries.items():
                if (name := prefix + own_name) in self._stored:
                    raise ModelFileError(f"{folder} has the tensor {name} in two shards")
                self._stored[name] = (folder / shard, start + entry["data_offsets"][0], entry)
        self.unused = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return tuple(self._stored[name][2]["shape"]) if name in self._stored else ()

    def take(
        self,
        name: str,
        shape: tuple[int, ...],
        dtypes: Container[str] = _FLOATS,
        reshape: tuple[int, ...] = (),
    ) -> Weight:
        """The tensor `name`, which must have this shape and one of these types."""
        origin = f"The tensor {name} in {self._snapshot.folder}"
        if name not in self._stored:
            raise ModelFileError(f"{origin} is missing; the weights do not match {CONFIG}")
        shard, offset, entry = self._stored[name]
        dtype, stored = entry["dtype"], entry["shape"]
        is_fp8 = (
            dtype == "F8_E4M3" and dtypes is _FLOATS and len(shape) > 1 and name + _SCALES in self._stored
        )
        if dtype not in dtypes and not is_fp8:
            raise UnsupportedModelError(
                f"{origin} is {dtype}; use a checkpoint in F32, F16, BF16 or scaled FP8"
            )
        if stored != shape:
            raise ModelFileError(f"{origin} has the shape {stored}, but {CONFIG} implies {shape}")
        begin, end = entry["data_offsets"]
        if end - begin != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
            raise ModelFileError(f"{origin} has {end - begin} bytes, which do not fit its shape")
        self.unused.discard(name)
        height, *width = (reshape or shape)[-2:]

        def read(matrix: int, rows: Rows) -> Rows:
            values = np.zeros((len(rows), *width), _DTYPES[dtype])
            raw = values.view(np.uint8).reshape(len(rows), -1)
            offsets = (offset + (matrix * height + rows.astype(np.int64)) * raw.shape[1]).tolist()
            cuts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
            self._snapshot.read(shard, ((offsets[a], raw[a:b].data) for a, b in pairwise(cuts)))
            return values

        weight = Weight(origin, reshape or shape, read)
        return self._scaled(name, weight) if is_fp8 else weight

    def _scaled(self, name: str, codes: Weight) -> Weight:
        """An FP8 matrix has a scale for each block, or one in all. Those of its inputs play no part here."""
        *stack, height, width = codes.shape
        tall, wide = self._fp8_block or (height, width)
        shape, stored = (*stack, -(-height // tall), -(-width // wide)), self.shape(name + _SCALES)
        single = not self._fp8_block and math.prod(stored) == math.prod(shape)
        scales = self.take(name + _SCALES, stored if single else shape, reshape=shape)
        self.unused -= {name.removesuffix("weight") + "activation_scale", name + "_activation_scale"}

        def read(matrix: int, rows: Rows) -> Rows:
            blocks, places = np.unique(rows // tall, return_inverse=True)
            by_column = scales.read(matrix, blocks).astype(np.float32)[:, np.arange(width) // wide]
            return np.asarray(codes.read(matrix, rows).astype(np.float32) * by_column[places])

        return replace(codes, read=read)


def _read_header(shard: Path) -> tuple[int, dict[str, Json]]:
    """Where the data starts, and each tensor's entry. The safetensors library would map the file."""
    size = shard.stat().st_size
    try:
        with shard.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size, _LONGEST_HEADER):
                raise ValueError("its header does not fit")
            stored = json.loads(file.read(length))
        entries = {
            name: entry | {"dtype": str(entry["dtype"]), "shape": tuple(entry["shape"])}
            for name, entry in stored.items()
            if name != "__metadata__"
        }
        filled = 0
        for begin, end in sorted(entry["data_offsets"] for entry in entries.values()):
            if type(begin) is not int or begin != filled or end < begin:
                raise ValueError("its tensors overlap or leave gaps")
            filled = end
        if 8 + length + filled != size:
            raise ValueError(f"its header describes {8 + length + filled:,} bytes")
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelFileError(
            f"{shard} ({size:,} bytes) is cut short or not a safetensors file: {error}; "
            "download it again (in a Git clone, with `git lfs pull`)"
        ) from error
    return 8 + length, entries


@dataclass(frozen=True)
class Scope:
    """Names are read below the prefix `old`, and written to `tensors` below `new`."""

    weights: Weights
    tensors: list[Tensor]
    old: str = ""
    new: str = ""

    def __contains__(self, old: str) -> bool:
        return self.old + old in self.weights

    def within(self, old: str, new: str = "") -> "Scope":
        return replace(self, old=self.old + old, new=self.new + new)

    def ignore(self, pattern: str) -> None:
        """Leave out the tensors whose names start with a match of the regular expression."""
        match = re.compile(f"{re.escape(self.old)}(?:{pattern})").match
        self.weights.unused -= {name for name in self.weights.unused if match(name)}

    def take(self, old: str, *shape: int, packed: bool = False, reshape: tuple[int, ...] = ()) -> Weight:
        return self.weights.take(self.old + old, shape, ("U8",) if packed else _FLOATS, reshape)

    def integers(self, old: str, size: int) -> list[int]:
        """The values of a vector of integers, none of which is negative."""
        weight = self.weights.take(self.old + old, (size,), ("I64",))
        values: list[int] = weight.read(0, np.arange(size)).tolist()
        if min(values) < 0:
            raise ModelFileError(f"{weight.origin} holds a negative number; get a sound copy of the model")
        return values

    def height(self, old: str) -> int:
        """The number of a matrix's rows, where the config does not imply it."""
        return next(iter(self.weights.shape(self.old + old)), 0)

    def rows(self, old: str, height: int, width: int) -> Rows:
        """The row numbers of a matrix, to make an order from. Its shape is checked before they are made."""
        self.take(f"{old}.weight", height, width)
        return np.arange(height)

    def put(self, new: str, weight: Weight) -> None:
        self.tensors.append(weight.named(self.new + new))

    def copy(self, old: str, new: str, *shape: int, bias: bool = False, order: Rows | None = None) -> None:
        """The weight of a linear layer, a table or a norm, and maybe its bias, with their rows in `order`."""
        for part, dims in [("weight", shape), ("bias", shape[:1])][: 1 + bias]:
            weight = self.take(f"{old}.{part}", *dims)
            self.put(f"{new}.{part}", weight if order is None else weight.select(order))
