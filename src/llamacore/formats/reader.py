"""A GGUF file's keys and tensors, in the form that writes them again."""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGUFValue, GGUFValueType

from llamacore import _core
from llamacore.formats.writer import CHUNK_VALUES, Rows, Tensor


def read_model(path: Path) -> tuple[dict[str, GGUFValue], list[Tensor]]:
    """The keys with their exact types, and the tensors of all parts. No weight is read yet."""
    file = _core.Gguf(os.fsencode(path))
    types = file.value_types
    keys = {}
    for key, value in file.metadata.items():
        kind = GGUFValueType(types[key])
        keys[key] = (
            GGUFValue(value, GGUFValueType.ARRAY, kind)
            if isinstance(value, tuple)
            else GGUFValue(value, kind)
        )
    return keys, [
        Tensor(t.name, t.shape, partial(_chunks, t), f"The tensor {t.name} in {path}", t.format)
        for t in file.tensors
    ]


def _chunks(tensor: _core.Tensor) -> Iterator[Rows]:
    if not tensor.nbytes:
        return
    *stack, height, width = (1, 1, *tensor.shape)
    step = max(1, CHUNK_VALUES // width)
    for matrix in range(math.prod(stack)):
        for row in range(0, height, step):
            raw = tensor.read(matrix * height + row, min(step, height - row))
            yield raw.view(np.float32) if tensor.format == "F32" else raw
