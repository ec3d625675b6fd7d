"""The engine's kernels, on numpy arrays in the byte layout that the `gguf` package uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from llamacore import _core
from llamacore.runtime.devices import choose_device
from llamacore.runtime.resources import default_threads, instruction_set

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

__all__ = ["dequantize", "matmul"]

_FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def dequantize(raw: NDArray[Any], format: str) -> NDArray[np.float32]:
    """Decode `uint8[rows, bytes]` in a format such as "Q4_K" to `float32[rows, cols]`."""
    return _core.dequantize(_as_bytes(raw, format), format)


def matmul(x: ArrayLike, raw: NDArray[Any], format: str, *, device: str = "cpu") -> NDArray[np.float32]:
    """`x @ dequantize(raw, format).T` as a model computes it: `x[tokens, cols]` gives `[tokens, rows]`.

    For a quantized format, each block of `x` is first rounded to 8 bits (16 for Q8_0).
    """
    choose_device(device)
    inputs = np.asarray(x, np.float32)
    if inputs.ndim != 2:
        raise ValueError(f"x must have the shape [tokens, cols], not {inputs.shape}")
    return _core.Cpu(instruction_set(), default_threads()).matmul(inputs, _as_bytes(raw, format), format)


def _as_bytes(raw: NDArray[Any], format: str) -> NDArray[np.uint8]:
    if not isinstance(format, str):
        raise TypeError(f"format must be a name such as 'Q4_K', not {format!r}")
    array = np.ascontiguousarray(raw)
    if array.dtype.name not in ("uint8", _FLOAT_DTYPES.get(format)) or not array.dtype.isnative:
        raise TypeError(f"raw must be an array of uint8 that holds {format} blocks, not of {array.dtype}")
    if array.ndim != 2:
        raise ValueError(f"raw must have the shape [rows, bytes], not {array.shape}")
    return array.view(np.uint8)
