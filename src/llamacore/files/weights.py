"""The safetensors weights of a checkpoint, read a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy, and so safetensors, bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.files.container import CHUNK_VALUES, Rows, Tensor
from llamacore.files.folder import CONFIG, shard_names


@dataclass(frozen=True)
class _Stored:
    shard: Path
    dtype: str
    shape: tuple[int, ...]


class Weights:
    """A family takes the tensors that it knows; `unused` is then what it would ignore."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, _Stored] = {}
        for shard in shard_names(folder, [path.name for path in folder.iterdir() if path.exists()]):
            with _open(folder / shard) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in self._stored:
                        raise ModelFileError(f"{folder} has the tensor {name} in two shards")
                    view = file.get_slice(name)
                    self._stored[name] = _Stored(folder / shard, view.get_dtype(), tuple(view.get_shape()))
        self.unused = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def take(self, name: str, new_name: str, shape: tuple[int, ...], *, group: int = 1) -> Tensor:
        """The tensor `name`, which must have this shape. No chunk of it splits a `group` of rows."""
        origin = f"The tensor {name} in {self._folder}"
        if name not in self._stored:
            raise ModelFileError(f"{origin} is missing; the weights do not match {CONFIG}")
        stored = self._stored[name]
        if stored.dtype not in ("F32", "F16", "BF16"):
            raise UnsupportedModelError(f"{origin} is {stored.dtype}; use a checkpoint in F32, F16 or BF16")
        if stored.shape != shape:
            raise ModelFileError(f"{origin} has the shape {stored.shape}, but {CONFIG} implies {shape}")
        self.unused.discard(name)
        step = group * max(1, CHUNK_VALUES // (group * math.prod(shape[1:])))

        def chunks() -> Iterator[Rows]:
            # Mapping the shard anew for each tensor gives the pages of the earlier ones back.
            with _open(stored.shard) as file:
                view = file.get_slice(name)
                for start in range(0, shape[0], step):
                    yield view[start : min(start + step, shape[0])].astype(np.float32, copy=False)

        return Tensor(new_name, shape, chunks, origin)


def _open(shard: Path) -> Any:
    try:
        return safe_open(shard, framework="numpy")
    except SafetensorError as error:
        raise ModelFileError(
            f"{shard} ({shard.stat().st_size:,} bytes) is cut short or not a safetensors file: {error}; "
            "download it again (in a Git clone, with `git lfs pull`)"
        ) from error
