"""The processors and memory that this process may really use, containers' limits included."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from llamacore import _core
from llamacore.arguments import integer

_ROOT = Path("/")
_MAX_THREADS = 1024
# Each family from plain to best. A cap may name a set that this build or this processor lacks.
_INSTRUCTION_SETS = (
    ("scalar", "avx2", "avxvnni", "avx512bw", "avx512", "amx"),
    ("scalar", "neon", "dotprod", "i8mm"),
)


def instruction_set() -> str:
    """The best one that the processor has, up to LLAMACORE_ISA."""
    usable = _core.instruction_sets()
    cap = os.environ.get("LLAMACORE_ISA", "").lower()
    if not cap:
        return usable[-1]
    for family in _INSTRUCTION_SETS:
        if cap in family:
            return [name for name in usable if name in family[: family.index(cap) + 1]][-1]
    names = sorted({name for family in _INSTRUCTION_SETS for name in family})
    raise ValueError(f"LLAMACORE_ISA must be one of {', '.join(names)}, not {cap!r}")


def default_threads() -> int:
    """The physical performance cores that affinity and the cgroup quota allow."""
    if known := _core.performance_cores():
        return known
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    allowed = (allowed & _cpu_list(_read("sys/devices/cpu_core/cpus"))) or allowed  # Intel's hybrid chips
    # ARM's may have three kinds of core, of which the little ones have under half of the best one's capacity.
    power = {cpu: int(_read(f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in allowed}
    allowed = {cpu for cpu in allowed if 2 * power[cpu] > max(power.values())}
    cores = {
        _read(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed
    }
    return max(1, min([len(cores), *_cpu_quotas()]))


def thread_count(threads: int | None) -> int:
    """The number for a `threads` argument."""
    return default_threads() if threads is None else integer("threads", threads, 1, _MAX_THREADS)


def available_memory() -> int:
    """The bytes that this process can take before the system or its cgroup runs out."""
    free = _fields("proc/meminfo").get("MemAvailable:")
    total = free * 1024 if free is not None else _core.free_memory() or sys.maxsize
    return max(0, min([total, *_memory_left_in_cgroups()]))


def _cpu_quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        words = _read(f"{group}/cpu.max").split() or [
            _read(f"{group}/cpu.cfs_{x}_us") for x in ("quota", "period")
        ]
        if all(word.isdigit() for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def _memory_left_in_cgroups() -> Iterator[int]:
    for group in _cgroups("memory"):
        limit = _read(f"{group}/memory.max") or _read(f"{group}/memory.limit_in_bytes")
        used = _read(f"{group}/memory.current") or _read(f"{group}/memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _fields(f"{group}/memory.stat")  # cached files count as used, but give way
            cached = sum(stat.get(f"total_{x}", stat.get(x, 0)) for x in ("active_file", "inactive_file"))
            yield int(limit) - int(used) + cached


def _cgroups(controller: str) -> Iterator[str]:
    """The folders of this process's groups and their ancestors, in versions 1 and 2 of cgroups."""
    for line in _read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for folder in (Path(path), *Path(path).parents):
                yield f"sys/fs/cgroup/{controller if controllers else ''}{folder}"


def _cpu_list(text: str) -> set[int]:
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _fields(path: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}


def _read(path: str) -> str:
    try:
        return os.fsdecode((_ROOT / path).read_bytes()).strip()
    except OSError:
        return ""
