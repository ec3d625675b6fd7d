"""The CUDA driver's host side, on a stand-in for libcuda that has memory but runs no kernel."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from scripts import script

from llamacore import Model
from llamacore.hardware import devices

ROOT = Path(__file__).parents[2]
# Any function that is not written out here succeeds and does nothing.
WORKING = {
    "DriverGetVersion": "(int* v) { *v = 13000;",
    "DeviceGetCount": "(int* n) { *n = 1;",
    "DeviceGetName": '(char* name) { strcpy(name, "Stand-in");',
    "DeviceGetAttribute": "(int* v, int key) { *v = key == 75 ? 9 : key == 16 ? 4 : 0;",
    "DeviceTotalMem_v2": "(size_t* n) { *n = 1 << 30;",
    "MemGetInfo_v2": "(size_t* n) { *n = 1 << 30;",
    "MemAlloc_v2": "(void** at, size_t n) { *at = calloc(n, 1);",
    "MemFree_v2": "(void* at) { free(at);",
    "MemcpyHtoDAsync_v2": "(void* to, void* from, size_t n) { memcpy(to, from, n);",
    "MemcpyDtoHAsync_v2": "(void* to, void* from, size_t n) { memcpy(to, from, n);",
}
OPEN = """
    import json, warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = llamacore.Model(path, device=sys.argv[2], gpu_layers=2)
            print(json.dumps([model.device, model.generate("a", max_tokens=3, seed=1).tokens]))
        except llamacore.DeviceError as error:
            print(json.dumps([str(error)]))
    print(json.dumps([str(each.message) for each in caught if each.category is llamacore.DeviceWarning]))
    """


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """The environment in which the stand-in is the only driver."""
    folder = tmp_path_factory.mktemp("libcuda")
    names = re.findall(r"^  F\((\w+),", (ROOT / "cuda/api.h").read_text(), re.M)
    functions = (
        f'int cu{name}{WORKING.get(name, "() {")} return strcmp(getenv("FAILS"), "{name}") ? 0 : 999; }}'
        for name in names
    )
    (folder / "double.c").write_text("#include <stdlib.h>\n#include <string.h>\n" + "\n".join(functions))
    subprocess.run(["cc", "-shared", "-fPIC", "double.c", "-o", "libcuda.so"], cwd=folder, check=True)
    return {"LLAMACORE_CUDA_LIBRARY": str(folder / "libcuda.so"), "LLAMACORE_OPENCL_LIBRARY": "none"}


@pytest.fixture(scope="module")
def open_on(libraries, tiny_file):
    """`open_on(device, fails)` loads a model while the function named `fails` returns an error."""

    def run(device, fails):
        lines = script(OPEN, tiny_file, device, FAILS=fails, LLAMACORE_GPU="1", **libraries).splitlines()
        return map(json.loads, lines)

    return run


@pytest.mark.parametrize(
    ("fails", "words"),
    [
        ("", "results differ from the CPU's"),
        ("DevicePrimaryCtxRetain", "in opening the device"),
        ("ModuleLoadData", "in loading a kernel"),
        ("GraphInstantiateWithFlags", "in instantiating a graph"),
        ("GraphLaunch", "in launching kernels"),
        ("StreamSynchronize", "in a kernel"),
    ],
)
def test_a_fault_is_an_error_by_name_and_one_warning_under_auto(open_on, tiny, fails, words):
    [error], _ = open_on("cuda", fails)
    assert re.match(f"cannot use cuda:0 .Stand-in.*{words}", error)
    (device, tokens), [warning] = open_on("auto", fails)
    assert (device, tokens) == ("cpu", tiny.generate("a", max_tokens=3, seed=1).tokens)
    assert words in warning


def test_a_driver_that_does_not_start_is_passed_over(open_on):
    assert "driver did not start (CUDA error 999" in next(open_on("cuda", "Init"))[0]
    _, [warning] = open_on("auto", "Init")
    assert warning.startswith("OpenCL is not installed")


def test_no_kernel_is_queued_behind_a_lost_one_whose_results_it_would_follow(libraries, tmp_path):
    source, program = Path(__file__).with_name("lost_launches.cpp"), tmp_path / "program"
    subprocess.run(["c++", "-std=c++20", "-I.", "-Icsrc", source, "-o", program], cwd=ROOT, check=True)
    lines = subprocess.check_output(program, env=os.environ | libraries | {"FAILS": ""}, text=True)
    assert lines.splitlines() == [
        "queued",
        "CUDA error 999, which is unknown, in launching kernels",
        "queued",
    ]


@pytest.fixture
def probed(monkeypatch):
    """The drivers that were asked for their devices, on a machine with NVIDIA's GPU where none works."""
    asked = []

    def missing(driver):
        asked.append(driver)
        raise devices.DeviceError(f"install something for {driver}")

    monkeypatch.setattr(devices, "_devices_of", missing)
    monkeypatch.setattr(devices, "_has_node", lambda patterns: "nvidiactl" in patterns)
    return asked


def test_a_gpu_that_no_driver_reaches_gets_its_remedy(probed, tiny_file, monkeypatch):
    with pytest.warns(devices.DeviceWarning, match="install something for cuda"):
        assert [device.id for device in devices.devices()] == ["cpu"]
    monkeypatch.delenv("LLAMACORE_GPU")
    with pytest.warns(devices.DeviceWarning, match="opencl: running on the CPU. install something for cuda"):
        Model(tiny_file)


def test_no_driver_is_started_for_a_hidden_gpu(probed, tiny_file):
    with pytest.warns(devices.DeviceWarning, match="LLAMACORE_GPU=0 hides every GPU: running on the CPU$"):
        Model(tiny_file, gpu_layers=2)
    assert probed == []
