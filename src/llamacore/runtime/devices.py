"""Where a model runs."""

import warnings

from llamacore.arguments import integer
from llamacore.errors import DeviceError, DeviceWarning


def choose_device(device: str, gpu_layers: int | None = None) -> str:
    """The back end for a `device` argument. The CPU is the only one in this build."""
    if not isinstance(device, str):
        raise TypeError(f"device must be a str, not {device!r}")
    if device.partition(":")[0] in ("opencl", "metal"):
        raise DeviceError(f"this build of llamacore has no {device} back end; use device='cpu'")
    if device not in ("auto", "cpu"):
        raise ValueError(f"device must be 'auto', 'cpu', 'opencl' or 'metal', not {device!r}")
    if gpu_layers is not None and integer("gpu_layers", gpu_layers, 0) > 0:
        if device == "cpu":
            raise ValueError(f"gpu_layers={gpu_layers} cannot take effect on device='cpu'")
        message = (
            f"gpu_layers={gpu_layers}, but this build of llamacore has no GPU back end: running on the CPU"
        )
        warnings.warn(message, DeviceWarning, stacklevel=3)
    return "cpu"
