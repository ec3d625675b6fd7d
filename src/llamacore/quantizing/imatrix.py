"""llama.cpp's imatrix files, which hold the mean squared input of each matrix's columns."""

import logging
import math
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValue, GGUFValueType

from llamacore import _core
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import Rows, Tensor, write_gguf
from llamacore.quantizing.mixes import is_matrix, layer_of, setting

_VERSION_KEY, _VERSION = "llamacore.imatrix.version", 1
_SUMS, _COUNTS = ".in_sum2", ".counts"
_PLAIN_SUMS = ".in_sum"  # our addition, which llama.cpp passes over
_SUFFIXES = (_SUMS, _COUNTS, _PLAIN_SUMS)


def write_importance(
    out: Path,
    sums: Mapping[str, tuple[Any, ...]],
    dataset: str,
    chunks: int,
    chunk_size: int,
    experts: int = 0,
) -> None:
    """`sums` has each matrix's summed squares of inputs, their count, and maybe their plain sums.

    Matrix e of a stack of `experts` is named "NAME#e". One that no input reached may be left out.
    """
    sums = _stack_experts(sums, experts)

    def tensor(name: str, values: Any) -> Tensor:
        with np.errstate(over="ignore"):
            row = np.array(values, np.float32, ndmin=2)
        if not np.isfinite(row).all():
            raise ModelFileError(
                f"The inputs of {name.removesuffix(_SUMS)} are NaN or infinite; get a sound copy of the model"
            )
        return Tensor(name, row.shape, lambda: [row], name)

    keys = {
        "general.type": GGUFValue("imatrix", GGUFValueType.STRING),
        "imatrix.datasets": GGUFValue([dataset], GGUFValueType.ARRAY),
        "imatrix.chunk_count": GGUFValue(chunks, GGUFValueType.UINT32),
        "imatrix.chunk_size": GGUFValue(chunk_size, GGUFValueType.UINT32),
        _VERSION_KEY: GGUFValue(_VERSION, GGUFValueType.UINT32),
    }
    tensors = [
        tensor(name + suffix, values)
        for name in sorted(sums)
        for suffix, values in zip(_SUFFIXES, sums[name], strict=False)
    ]
    write_gguf(out, keys, tensors)


def _stack_experts(sums: Mapping[str, tuple[Any, ...]], experts: int) -> dict[str, tuple[Any, ...]]:
    stacked = {name: parts for name, parts in sums.items() if "#" not in name}
    for key in sums.keys() - stacked.keys():
        name, _, expert = key.rpartition("#")
        if name not in stacked:
            # The matrices of latent attention's heads are stacked too, and none of those is left out.
            count = experts if "_exps." in name else sum(other.startswith(f"{name}#") for other in sums)
            stacked[name] = tuple(np.zeros((count, np.size(part))) for part in sums[key])
        for rows, part in zip(stacked[name], sums[key], strict=True):
            rows[int(expert)] = part
    return stacked


class ImportanceFile:
    """An imatrix in the GGUF format or the legacy one.

    `means` has the mean squared inputs of each matrix, flat, and `centres` the mean inputs if known.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.centres: dict[str, Rows] = {}
        with path.open("rb") as file:
            self.means = self._read_gguf() if file.read(4) == b"GGUF" else self._read_legacy(file)
        if not self.means:
            raise self._damaged("it has no entries")
        for name, values in self.means.items():
            if not (np.isfinite(values) & (values >= 0)).all():
                raise self._damaged(f"the entry for {name} is negative, NaN or infinite")

    def for_model(self, keys: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, list[Rows]]:
        """Each matrix's `means`, and `centres` if known, as `[experts or 1, columns]`."""
        shapes = {t.name: (math.prod(t.shape[:-2]), *t.shape[-1:]) for t in tensors}
        for name, values in self.means.items():
            if name not in shapes:
                raise self._foreign(f"it has an entry for {name}, and the model has no such tensor")
            if len(values) != math.prod(shapes[name]):
                raise self._foreign(f"it has {len(values)} values for {name}, not {math.prod(shapes[name])}")
        # Layers that predict further tokens do not run while importance is collected.
        depth = setting(keys, "block_count", 0) - setting(keys, "nextn_predict_layers", 0)
        missing = [
            t.name
            for t in tensors
            if is_matrix(t) and 0 <= layer_of(t.name) < depth and t.name not in self.means
        ]
        if unseen := set(map(layer_of, missing)) - set(map(layer_of, self.means)):
            raise self._foreign(f"it has nothing for layer {min(unseen)}")
        if missing:
            logging.getLogger("llamacore").warning(
                "%s lacks %s (%d in all), so those are quantized without it",
                self.path,
                missing[0],
                len(missing),
            )
        return {
            name: [known[name].reshape(shapes[name]) for known in (self.means, self.centres) if name in known]
            for name in self.means
        }

    def _read_gguf(self) -> dict[str, Rows]:
        file = _core.Gguf(os.fsencode(self.path))
        keys = file.metadata
        if keys.get("general.type") != "imatrix":
            raise ModelFileError(
                f"{self.path} is a GGUF file but not an imatrix; `llamacore imatrix` makes one"
            )
        if keys.get(_VERSION_KEY, _VERSION) != _VERSION:
            raise UnsupportedModelError(
                f"{self.path} is an imatrix of version {keys[_VERSION_KEY]!r}; upgrade llamacore to read it"
            )
        arrays = {}
        for tensor in file.tensors:
            if tensor.format != "F32" or not tensor.nbytes or not tensor.name.endswith(_SUFFIXES):
                raise self._damaged(f"the tensor {tensor.name} holds neither sums nor counts in F32")
            arrays[tensor.name] = tensor.read(0, math.prod(tensor.shape[:-1])).view(np.float32).ravel()
        means = {}
        for name in dict.fromkeys(name.rpartition(".")[0] for name in arrays):
            sums, counts = arrays.get(name + _SUMS), arrays.get(name + _COUNTS)
            if sums is None or counts is None or len(sums) % len(counts) or not (counts >= 0).all():
                raise self._damaged(f"the sums and counts of {name} do not agree")
            counts = np.repeat(counts, len(sums) // len(counts))
            with np.errstate(all="ignore"):  # no input reached an expert with a count of 0
                means[name] = np.where(counts > 0, sums / counts, np.float32(1))
                if (plain := arrays.get(name + _PLAIN_SUMS)) is not None:
                    if len(plain) != len(sums) or not np.isfinite(plain).all():
                        raise self._damaged(f"the plain sums of {name} are not valid")
                    self.centres[name] = np.where(counts > 0, plain / counts, np.float32(0))
        return means

    def _read_legacy(self, file: BinaryIO) -> dict[str, Rows]:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)

        def take(length: int) -> bytes:
            if not 0 <= length <= size - file.tell():
                raise self._damaged(f"what it lists does not fit in its {size:,} bytes")
            return file.read(length)

        def number() -> int:
            return int(struct.unpack("<i", take(4))[0])

        means = {}
        for _ in range(number()):
            name, calls = take(number()).decode(errors="replace"), number()
            values = np.frombuffer(take(4 * number()), "<f4")
            if not name or not len(values):
                raise self._damaged("an entry is empty")
            with np.errstate(all="ignore"):
                means[name] = values / np.float32(max(calls, 1))
        if file.tell() < size:  # the number of chunks, and the text's name
            number()
            take(number())
        return means

    def _damaged(self, cause: str) -> ModelFileError:
        return ModelFileError(
            f"{self.path} is damaged or not an imatrix: {cause}; download or collect it again"
        )

    def _foreign(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is the imatrix of another model: {cause}; collect one for this model")
