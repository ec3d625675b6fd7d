"""The safetensors weights of a checkpoint, read a few rows at a time."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from llamacore.conversion.folder import CONFIG, Json, names_in, shard_names
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import CHUNK_VALUES, Rows, Tensor

_FLOATS = ("F32", "F16", "BF16")
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "U8": np.uint8}


@dataclass(frozen=True)
class Weight:
    """A stored tensor, or a rearrangement of one. Nothing is read before `chunks` is called."""

    origin: str
    mapped: Callable[[], Rows]  # maps the file anew, so that the pages read earlier are given back
    order: Rows | None = None
    changes: tuple[Callable[[Rows], Rows], ...] = ()

    def view(self, select: Callable[[Rows], Rows]) -> "Weight":
        """A slice or a transpose. `select` must not copy."""
        return replace(self, mapped=lambda: select(self.mapped()))

    def reorder(self, order: Rows) -> "Weight":
        """Row i becomes the stored row `order[i]`."""
        return replace(self, order=order)

    def change(self, function: Callable[[Rows], Rows]) -> "Weight":
        """Apply `function`, which keeps the shape, to each run of rows."""
        return replace(self, changes=(*self.changes, function))

    def chunks(self) -> Iterator[Rows]:
        """Runs of rows of one matrix, with floats as float32."""
        shape = self.mapped().shape
        stack, inner = shape[:-2], shape[-2:]
        step = max(1, CHUNK_VALUES // math.prod(inner[1:]))
        for matrix in np.ndindex(stack):
            for start in range(0, inner[0], step):
                run = slice(start, start + step)
                rows = self.mapped()[matrix][run if self.order is None else self.order[run]]
                rows = np.array(rows, np.uint8 if rows.dtype == np.uint8 else np.float32, order="C")
                with np.errstate(all="ignore"):  # the writer names a weight that is not finite
                    for function in self.changes:
                        rows = function(rows)
                yield rows

    def named(self, name: str) -> Tensor:
        return Tensor(name, self.mapped().shape, self.chunks, self.origin)


class Weights:
    """A family takes the tensors that it knows; `unused` is then what it would ignore."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, tuple[Path, int, Json]] = {}
        for shard in shard_names(folder, names_in(folder)):
            start, entries = _read_header(folder / shard)
            for name, entry in entries.items():
                if name in self._stored:
                    raise ModelFileError(f"{folder} has the tensor {name} in two shards")
                self._stored[name] = (folder / shard, start + entry["data_offsets"][0], entry)
        self.unused = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def take(self, name: str, shape: tuple[int, ...], *, packed: bool = False) -> Weight:
        """The tensor `name`, which must have this shape, and hold floats or, if `packed`, bytes."""
        origin = f"The tensor {name} in {self._folder}"
        if name not in self._stored:
            raise ModelFileError(f"{origin} is missing; the weights do not match {CONFIG}")
        shard, offset, entry = self._stored[name]
        dtype, stored = entry["dtype"], tuple(entry["shape"])
        if dtype not in (("U8",) if packed else _FLOATS):
            raise UnsupportedModelError(f"{origin} is {dtype}; use a checkpoint in F32, F16 or BF16")
        if stored != shape:
            raise ModelFileError(f"{origin} has the shape {stored}, but {CONFIG} implies {shape}")
        self.unused.discard(name)
        return Weight(origin, lambda: np.memmap(shard, _DTYPES[dtype], "r", offset, shape))


def _read_header(shard: Path) -> tuple[int, dict[str, Json]]:
    """Where the data starts, and each tensor's entry. The library checks them, but does not tell offsets."""
    try:
        with safe_open(shard, framework="numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise ModelFileError(
            f"{shard} ({shard.stat().st_size:,} bytes) is cut short or not a safetensors file: {error}; "
            "download it again (in a Git clone, with `git lfs pull`)"
        ) from error
    with shard.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return file.tell(), {name: entries[name] for name in names}
