"""What single operations run on: each instruction set, emulated ARM64, OpenCL, CUDA and Metal."""

import os
import sys
from functools import cache
from unittest import mock

import metal_double
from emulated import PROCESSORS, Emulated, command

from llamacore import _core
from llamacore.cache_root import programs_folder
from llamacore.hardware.devices import _devices_of

# Each one's device, and whether it may use that device's own instructions. NVIDIA's round inputs to float16,
# and all others compute in float32.
GPUS = {
    "opencl": ("opencl:0", False),
    "opencl-tuned": ("opencl:0", True),
    "cuda": ("cuda:0", True),
    "metal-portable": ("metal:0", False),
}
if sys.platform == "darwin":
    GPUS["metal-tuned"] = ("metal:0", True)
else:  # a card with SIMD groups of 64, and unified memory with groups of 32
    GPUS |= {"metal-64": ("metal:0", True), "metal-32": ("metal:1", True)}
NVIDIA = ("opencl-tuned", "cuda")
# For the float kernels, which all ARM64 processors share.
UNITS = [*_core.instruction_sets(), *GPUS, "neon-a53"]


def is_emulated(gpu):
    return gpu.startswith("metal") and sys.platform != "darwin"


@cache
def device_of(gpu):
    backend, index = GPUS[gpu][0].split(":")
    double = {"LLAMACORE_METAL_LIBRARY": metal_double.library()} if is_emulated(gpu) else {}
    with mock.patch.dict(os.environ, double):
        return _devices_of(backend)[int(index)]


def has_tuned_kernels():
    return device_of("opencl").driver.startswith("NVIDIA")


_OPEN = {}


def open_unit(name):
    if name not in _OPEN:
        _OPEN[name] = _open(name)
    return _OPEN[name]


def _open(name):
    if name in PROCESSORS:
        return Emulated(command(name), PROCESSORS[name][1])
    if name not in GPUS:
        return _core.Cpu(name, 3)
    backend, index = device_of(name).id.split(":")
    library = os.environ.get("LLAMACORE_GEMM") == "clblast"
    options = {"isa": "scalar", "threads": 2, "tuned": GPUS[name][1], "library": library}
    return _core.Gpu(backend, int(index), cache_folder=os.fsencode(programs_folder()), **options)


def rounds_to_halves(unit):
    return any(unit is _OPEN.get(name) for name in NVIDIA)


def units_of(backend):
    """All at once, for tests whose reference is most of their work."""
    names = {"cpu": _core.instruction_sets(), "neon": PROCESSORS}.get(backend)
    names = names or [name for name in GPUS if name.startswith(backend)]
    return {name: open_unit(name) for name in names if name != "opencl-tuned" or has_tuned_kernels()}
