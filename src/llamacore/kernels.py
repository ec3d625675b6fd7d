"""The engine's kernels, on numpy arrays in the byte layout that the `gguf` package uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from llamacore import _core
from llamacore.hardware.devices import DeviceChoice
from llamacore.hardware.resources import instruction_set, thread_count

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

__all__ = ["dequantize", "matmul", "quantize"]

_FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def quantize(
    x: ArrayLike,
    format: str,
    *,
    importance: ArrayLike | None = None,
    means: ArrayLike | None = None,
    threads: int | None = None,
) -> NDArray[np.uint8]:
    """Encode `x[rows, cols]` in a format such as "Q4_K", as `uint8[rows, bytes]`.

    The scales are searched for the least squared error, which `importance[cols]` weighs by column.
    If that is the inputs' mean square, their `means[cols]` let errors cancel along a row.
    The bytes are the same on every processor.
    """
    by_column = (None if given is None else np.asarray(given, np.float32) for given in (importance, means))
    return _cpu(threads).quantize(_as_floats(x, "rows"), _name(format), *by_column)


def dequantize(raw: NDArray[Any], format: str) -> NDArray[np.float32]:
    """Decode `uint8[rows, bytes]` in a format such as "Q4_K" to `float32[rows, cols]`."""
    return _cpu().dequantize(_as_bytes(raw, format), format)


def matmul(x: ArrayLike, raw: NDArray[Any], format: str, *, device: str = "cpu") -> NDArray[np.float32]:
    """`x @ dequantize(raw, format).T` as a model computes it: `x[tokens, cols]` gives `[tokens, rows]`.

    For a quantized format, the CPU first rounds each block of `x` to 8 bits (16 for Q8_0 on x86).
    A GPU may round it to 8 bits or to float16.
    """
    unit = DeviceChoice(device, None, thread_count(None)).gpu or _cpu()
    return unit.matmul(_as_floats(x, "tokens"), _as_bytes(raw, format), format)


def _cpu(threads: int | None = None) -> _core.Cpu:
    return _core.Cpu(instruction_set(), thread_count(threads))


def _name(format: str) -> str:
    if not isinstance(format, str):
        raise TypeError(f"format must be a name such as 'Q4_K', not {format!r}")
    return format


def _as_floats(x: ArrayLike, rows: str) -> NDArray[np.float32]:
    array = np.asarray(x, np.float32)
    if array.ndim != 2:
        raise ValueError(f"x must have the shape [{rows}, cols], not {array.shape}")
    return array


def _as_bytes(raw: NDArray[Any], format: str) -> NDArray[np.uint8]:
    array = np.ascontiguousarray(raw)
    if array.dtype.name not in ("uint8", _FLOAT_DTYPES.get(_name(format))) or not array.dtype.isnative:
        raise TypeError(f"raw must be an array of uint8 that holds {format} blocks, not of {array.dtype}")
    if array.ndim != 2:
        raise ValueError(f"raw must have the shape [rows, bytes], not {array.shape}")
    return array.view(np.uint8)
