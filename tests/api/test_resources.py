import os
from pathlib import Path

import pytest

from llamacore import _core, system_info
from llamacore.hardware import resources

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 64 processors and 100 GiB free, and whichever other files are given."""
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def lay(files):
        for name, text in ({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {100 << 20} kB"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        info = system_info()
        return info["threads"], info["available_memory"] / GIB

    return lay


def test_no_limits(machine):
    unlimited = {"cpu.max": "max 100000", "memory.max": "max", "memory.current": 5}
    assert machine(
        {"proc/self/cgroup": "0::/"} | {f"sys/fs/cgroup/{k}": v for k, v in unlimited.items()}
    ) == (64, 100)


def test_cgroup_2_limits_of_an_ancestor(machine):
    pod = {
        "cpu.max": "150000 100000",
        "memory.max": 8 * GIB,
        "memory.current": 5 * GIB,
        "memory.stat": f"inactive_file {GIB}",
    }
    assert machine(
        {"proc/self/cgroup": "0::/pod/app"} | {f"sys/fs/cgroup/pod/{k}": v for k, v in pod.items()}
    ) == (2, 4)


def test_cgroup_1_limits(machine):
    files = {
        "proc/self/cgroup": "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 3 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
    }
    assert machine(files) == (2, 2)


def test_sibling_threads_and_efficiency_cores_do_not_count(machine):
    siblings = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i & ~1}-{i | 1}" for i in range(64)
    }
    assert machine(siblings)[0] == 32
    assert machine({"sys/devices/cpu_core/cpus": "0-11"})[0] == 6
    capacities = {
        f"sys/devices/system/cpu/cpu{i}/cpu_capacity": str([1024, 870, 380][min(i // 2, 2)])
        for i in range(64)
    }
    assert machine(capacities)[0] == 2


def test_the_instruction_set_cap(monkeypatch):
    monkeypatch.setattr(_core, "instruction_sets", lambda: ["scalar", "avx2"])
    for cap, chosen in [
        ("", "avx2"),
        ("scalar", "scalar"),
        ("AVX2", "avx2"),
        ("avx512bw", "avx2"),
        ("avx512", "avx2"),
        ("neon", "scalar"),
    ]:
        monkeypatch.setenv("LLAMACORE_ISA", cap)
        assert system_info()["isa"] == chosen
    monkeypatch.setenv("LLAMACORE_ISA", "mmx")
    with pytest.raises(ValueError, match="LLAMACORE_ISA must be one of"):
        system_info()


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads /proc")
def test_avx2_is_found_where_the_kernel_sees_it():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert ("avx2" in system_info()["instruction_sets"]) == ({"avx2", "fma", "f16c"} <= flags)
