"""The devices of this machine, and which of them a model takes."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from llamacore import _core
from llamacore.arguments import INT_MAX, integer, one_of
from llamacore.errors import DeviceError, DeviceWarning, OutOfMemoryError
from llamacore.hardware import memory
from llamacore.hardware.placement import Placement
from llamacore.hardware.resources import available_memory, instruction_set, thread_count

_GPU_NODES = ("nvidiactl", "kfd", "dxg", "mali*", "kgsl*", "dri/renderD*")


class Device(NamedTuple):
    """`id` is what `Model(device=...)` takes. `memory` is in bytes: all of a device's, or the host's free."""

    id: str
    name: str
    driver: str
    is_gpu: bool
    memory: int

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"


def devices() -> list[Device]:
    """The CPU, and then every Metal, CUDA and OpenCL device, best first."""
    found = [Device("cpu", instruction_set(), "", False, available_memory())]
    remedy = ""
    for driver in _drivers():
        try:
            found += _devices_of(driver)
        except DeviceError as error:
            remedy = remedy or _remedy(driver, error)
    if remedy and not any(device.is_gpu for device in found):
        warnings.warn(f"this machine's GPU cannot be used: {remedy}", DeviceWarning, stacklevel=2)
    return found


def self_test(device: str) -> list[tuple[str, str | None]]:
    """Compile a GPU's kernels for every format and for common head sizes, and compare each with the CPU.

    Returns what was tested, each with its fault or None. A kernel that stands in for a failed one follows it.
    """
    if device in ("auto", "cpu"):
        raise ValueError(f"name a device from devices(), such as 'metal' or 'opencl:0', not {device!r}")
    gpu = DeviceChoice(device, None, thread_count(None)).gpu
    assert gpu is not None
    return [(what, fault or None) for what, fault in gpu.check_all()]


def _drivers() -> list[str]:
    return [name for name, driver in _core.drivers().items() if driver.may_exist]


@cache
def _load_libraries(driver: str) -> None:
    """pip puts them where the system does not look. Once they are loaded, the engine finds them by name."""
    for pattern in _core.drivers()[driver].libraries.split():
        package, _, files = pattern.partition("/")
        spec = find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            for library in Path(folder).glob(files):
                with suppress(OSError):
                    ctypes.CDLL(str(library))


def _devices_of(driver: str) -> list[Device]:
    _load_libraries(driver)
    return [Device(f"{driver}:{index}", *facts) for index, facts in enumerate(_core.find_gpus(driver))]


def _remedy(driver: str, error: DeviceError) -> str:
    """What a driver lacks, on a machine that may have a GPU for it."""
    return str(error) if _has_node(_core.drivers()[driver].nodes.split()) else ""


def _has_node(patterns: Iterable[str]) -> bool:
    return any(any(Path("/dev").glob(pattern)) for pattern in patterns)


def _may_have_gpu() -> bool:
    """Starting OpenCL loads every driver into the process, which a machine without a GPU is spared."""
    if (setting := _setting("LLAMACORE_GPU", ("0", "1"))) != "auto":
        return setting == "1"
    return sys.platform != "linux" or _has_node(_GPU_NODES)


def _setting(name: str, choices: tuple[str, ...]) -> str:
    return one_of(name, os.environ.get(name) or "auto", ("auto", *choices))


class DeviceChoice:
    """The outcome of a `device` argument: a `gpu` or None. `auto` tries each driver, and then the CPU."""

    def __init__(
        self,
        device: str,
        layers: int | None,
        threads: int,
        budget: int | None = None,
        cpu_moe: bool | int = False,
    ) -> None:
        if not isinstance(device, str):
            raise TypeError(f"device must be a str, not {device!r}")
        if not re.fullmatch(f"auto|cpu|({'|'.join(_core.drivers())})(:[0-9]{{1,9}})?", device):
            *others, last = "'auto'", "'cpu'", *(f"'{name}[:N]'" for name in _core.drivers())
            raise ValueError(f"device must be {', '.join(others)} or {last}, not {device!r}")
        self.layers = None if layers is None else min(integer("gpu_layers", layers, 0), 1 << 30)
        self.cpu_moe = cpu_moe * INT_MAX if isinstance(cpu_moe, bool) else integer("cpu_moe", cpu_moe, 0)
        self._budget = sys.maxsize if budget is None else integer("gpu_bytes", budget, 1, sys.maxsize)
        self.gpu: _core.Gpu | None = None
        self._device: Device | None = None
        self._problems: list[str] = []
        self._untried: list[str] = []
        self._remedy = ""
        self._name, self._threads = device, threads

        if device == "cpu" and self.layers:
            raise ValueError(f"gpu_layers={layers} cannot take effect on device='cpu'")
        if device == "cpu" or self.layers == 0:
            return
        self._gemm = _setting("LLAMACORE_GEMM", ("clblast", "own"))
        self._tuned = _setting("LLAMACORE_KERNELS", ("portable",)) == "auto"
        if device != "auto":
            self._untried = [device.partition(":")[0]]
        elif _may_have_gpu():
            self._untried = ["opencl"] if self._gemm == "clblast" else list(filter(self._has, _drivers()))
        elif self.layers:
            why = (
                "LLAMACORE_GPU=0 hides every GPU"
                if os.environ.get("LLAMACORE_GPU") == "0"
                else "this machine has no GPU"
            )
            self._problems.append(f"gpu_layers={self.layers}, but {why}")
        self._open_next()

    def load(self, make: Callable[[], _core.Engine]) -> _core.Engine:
        """Call `make`, which uses `gpu`, until it has the best device that works."""
        while True:
            try:
                core = make()
            except DeviceError as error:
                if self.gpu is None:
                    raise
                self._failed(str(error), fatal=self._gemm == "clblast")
                self._open_next()
                continue
            for fault in core.faults:
                self._failed(fault)
            obstacles = [*(obstacle for _, obstacle in core.placement), *core.host_experts.values()]
            kinds = {obstacle.kind for obstacle in obstacles if obstacle}
            if _core.Obstacle.Kind.FAULTY_KERNEL not in kinds:
                return core
            # Some layer was left without a kernel, which the next driver may have.
            device, gpu = self._device, self.gpu
            self._open_next()
            if self.gpu is None:
                self._device, self.gpu = device, gpu
                return core
            del core

    def kernel_count(self) -> int:
        """How many kernels the device has ready."""
        return self.gpu.kernel_count if self.gpu else 0

    def settle(self, core: _core.Engine) -> Placement:
        """Where a loaded model runs. This gives the one warning, as from the caller of `Model`."""
        placement = Placement._of(self._device, core)
        if self.gpu and not (placement.gpu_layers or self._problems):
            self._failed(placement.on_cpu[core.placement[-1][0] - 1])
        if self._problems:
            more = f" (and {len(self._problems) - 1} more)" if len(self._problems) > 1 else ""
            outcome = (
                placement if placement.gpu_layers else "the CPU" + (self._remedy and f". {self._remedy}")
            )
            warnings.warn(f"{self._problems[0]}{more}: running on {outcome}", DeviceWarning, stacklevel=3)
        return placement

    def _has(self, driver: str) -> bool:
        """One that needs an optional package may well be missing, which alone is no cause to warn."""
        try:
            return not _core.drivers()[driver].libraries or bool(_devices_of(driver))
        except DeviceError as error:
            self._remedy = self._remedy or _remedy(driver, error)
            return False

    def _failed(self, problem: str, *, fatal: bool = False) -> None:
        """Note what went wrong, or raise if the device was asked for by name. A forced CLBlast is `fatal`."""
        if fatal or self._name != "auto":
            raise DeviceError(f"cannot use {self._device or self._name}: {problem}") from None
        self._problems.append(f"{self._device}: {problem}" if self._device else problem)

    def _open_next(self) -> None:
        self.gpu = None
        while self._untried and self.gpu is None:
            self._device = None
            try:
                self.gpu = self._open(self._untried.pop(0))
            except (DeviceError, OutOfMemoryError) as error:
                self._failed(str(error), fatal=self._gemm == "clblast" and self._device is not None)

    def _open(self, driver: str) -> _core.Gpu | None:
        from llamacore.cache_root import programs_folder

        found, index = _devices_of(driver), int(self._name.partition(":")[2] or 0)
        if index >= len(found):
            raise DeviceError(f"there is only {', '.join(map(str, found))}")
        if self._name == "auto" and not found[index].is_gpu:
            raise DeviceError("no OpenCL driver for this machine's GPU is installed")
        self._device = found[index]
        gpu = _core.Gpu(
            driver,
            index,
            cache_folder=os.fsencode(programs_folder()),
            isa=instruction_set(),
            threads=self._threads,
            tuned=self._tuned,
            library=None if self._gemm == "auto" else self._gemm == "clblast",
            host_spare=memory.HOST.free(),
            budget=self._budget,
        )
        if (
            self._name == "auto"
            and not self.layers
            and (speedup := gpu.speedup()) is not None
            and speedup < 1
        ):
            self._untried.clear()  # they lead to the same GPU
            self._failed(f"it has {speedup:.0%} of the CPU's speed")
            return None
        return gpu
