"""Drivers that are missing, wrong or short of memory, each in a process of its own. They need Linux, and
PoCL as the only device.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from faults import reporter
from scripts import script
from tiny_model import TinyModel

import llamacore
from llamacore import Model
from llamacore.cli import main

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
REJECTED = {"FIND": "{", "REPLACE": "{ nonsense;"}


@pytest.fixture
def report(driver, tiny_file, tmp_path):
    return reporter(driver, tiny_file, tmp_path, LLAMACORE_KERNELS="portable")


@pytest.mark.parametrize(
    ("environment", "words", "layers"),
    [
        ({"LLAMACORE_OPENCL_LIBRARY": "libmissing.so"}, "OpenCL is not installed", 0),
        ({"KERNEL": "KERNEL matmul", **REJECTED}, "F32 matmuls (tiles) failed: the compiler rejected it", 2),
        ({"KERNEL": "KERNEL norm", **REJECTED}, "nonsense", 0),
        (
            {
                "KERNEL": "KERNEL matvec|TOKENS 1\n",
                "FIND": "MAD(own[0], scale",
                "REPLACE": "MAD(own[0], -scale",
            },
            "differ from",
            2,
        ),
        ({"KERNEL": "KERNEL store", "FIND": "values[i]", "REPLACE": "-values[i]"}, "attention", 0),
    ],
    ids=["no driver", "one kernel rejected", "all need it", "one kernel wrong", "no attention"],
)
def test_auto_answers_with_one_warning_and_a_named_device_raises(report, environment, words, layers):
    result = report({"gpu_layers": 2}, **environment)
    (warning,) = result["warnings"]
    assert (words in warning, result["layers"]) == (True, layers), warning
    assert warning.endswith(f"running on {result['device'] if layers else 'the CPU'}")
    assert words in report({"device": "opencl"}, **environment)["raised"]


@pytest.mark.parametrize(("kernel", "layers"), [("|WHOLE_HEAD 1", 4), ("", 1)])
def test_a_wrong_delta_rule_gives_way_to_a_slower_one_or_to_the_cpu(report, family, kernel, layers):
    fault = {"KERNEL": f"KERNEL delta_rule{kernel}", "FIND": "= -decay *", "REPLACE": "= decay *"}
    result = report({"gpu_layers": 4}, family("qwen35").path, **fault)
    (warning,) = result["warnings"]
    assert ("delta nets" in warning, result["layers"]) == (True, layers), warning


def test_refused_memory(report, heavy_file):
    result = report({"gpu_layers": 4}, heavy_file, BUDGET=str(8 << 20))
    (warning,) = result["warnings"]
    assert ("the device refused" in warning, result["device"]) == (True, "cpu")
    assert "refused" in report({"device": "opencl"}, heavy_file, BUDGET=str(8 << 20))["raised"]


def test_a_driver_that_fails_while_the_weights_load(report, heavy_file):
    (warning,) = report({"gpu_layers": 4}, heavy_file, LOST=str(1 << 20))["warnings"]
    assert warning.endswith("OpenCL error -5 in clEnqueueWriteBuffer: running on the CPU")


def test_as_many_layers_as_fit(report, heavy_file):
    small = str(12 << 20)  # of which a quarter is kept free
    result = report({"device": "opencl"}, heavy_file, POSE=small)
    assert result["warnings"] == []
    assert result["device"].endswith(
        "2 of 4 layers; the embedding and layers 0-1 on the CPU: no room on the device"
    )
    assert (
        "gpu_layers=3 needs more"
        in report({"device": "opencl", "gpu_layers": 3}, heavy_file, POSE=small)["raised"]
    )
    assert "largest buffer" in report({"device": "opencl"}, heavy_file, LARGEST=str(1 << 19))["raised"]


def test_auto_passes_over_a_processor_and_a_slow_gpu(report):
    result = report({}, POSE="0")
    assert result["warnings"] == ["no OpenCL driver for this machine's GPU is installed: running on the CPU"]
    assert report({}, LLAMACORE_GPU="0")["warnings"] == []
    (warning,) = report({})["warnings"]
    assert warning.endswith("of the CPU's speed: running on the CPU")


@pytest.mark.parametrize(("size", "kind"), [(64, "q8_0"), (256, "q4_0")])
def test_kernels_that_are_compiled_for_one_head_size(report, tmp_path, size, kind):
    path = TinyModel(head_size=size).write(tmp_path / "m.gguf")
    # A few codes round the other way.
    assert report({"device": "opencl", "cache_type": kind}, path, 2**-6)["layers"] == 2


def test_programs_are_kept_on_disk_and_a_damaged_one_is_compiled_again(report, tmp_path):
    def compiled():
        # The norm is tested first. Rejecting the next kernel, in every run, spares compiling all the others.
        settings = {"MAKER": "Unknown", "LLAMACORE_CACHE": str(tmp_path), "KERNEL": "KERNEL elementwise"}
        result = report({"gpu_layers": 2}, **settings | REJECTED)
        assert "nonsense" in result["warnings"][0]
        return result["compiled"] - 1

    assert (compiled(), compiled()) == (1, 0)
    (victim,) = tmp_path.glob("v*/programs/*")
    victim.write_bytes(victim.read_bytes()[:-9])
    assert (compiled(), compiled()) == (1, 0)


@pytest.mark.parametrize("gemm", ["clblast", "own"])
def test_each_gemm_runs_a_whole_model_and_single_products(report, driver, gemm):
    settings = {"LLAMACORE_GEMM": gemm, "LLAMACORE_CLBLAST_LIBRARY": driver, "POSE": "0"}
    assert report({"device": "opencl"}, **settings)["sgemms"] == (10 if gemm == "clblast" else 0)
    tests = Path(__file__).parents[1] / "engine" / "test_formats.py"
    command = [sys.executable, "-m", "pytest", "-q", tests, "-k", "opencl and (largest or quantizing_error)"]
    if gemm == "clblast":  # every other run of them has our own
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_a_forced_clblast_that_cannot_load_is_an_error(report):
    settings = {"LLAMACORE_CLBLAST_LIBRARY": "libmissing.so", "POSE": "0"}
    assert (
        "CLBlast cannot be loaded"
        in report({"device": "opencl"}, LLAMACORE_GEMM="clblast", **settings)["raised"]
    )
    assert report({"device": "opencl"}, LLAMACORE_GEMM="auto", **settings)["layers"] == 2


def test_oclgrind_finds_no_race_and_no_stray_access(report, family, tmp_path):
    def findings(path, **environment):
        (tmp_path / "oclgrind.icd").write_text(str(OCLGRIND))
        settings = {"OCL_ICD_VENDORS": str(tmp_path), "OCLGRIND_DATA_RACES": "1", "POSE": "0"}
        options = {"device": "opencl", "cache_type": ["q8_0", "q4_0"]}
        result = report(options, path, 2**-4, OCLGRIND_LOG=str(tmp_path / "log"), **settings | environment)
        return result, (tmp_path / "log").read_text()

    result, log = findings(family("qwen3moe").path)
    assert ("Oclgrind" in result["device"], log) == (True, "")
    racing = {"KERNEL": "KERNEL norm", "FIND": "BARRIER;\n  if (id < 8)", "REPLACE": "if (id < 8)"}
    assert "data race" in findings(family("qwen3moe").path, **racing)[1]


def test_a_forked_child_cannot_use_the_device_and_both_exit_cleanly(tiny_file):
    code = """
        model = llamacore.Model(path, device="opencl")
        stream = model.stream("abc", max_tokens=10**6, ignore_eos=True)
        next(stream)
        if os.fork() == 0:
            for use in (lambda: model.generate("abc"), lambda: llamacore.Model(path, device="opencl")):
                try:
                    use()
                except llamacore.DeviceError as error:
                    print("forked" in str(error))
            model = llamacore.Model(path, device="cpu")
            print(len(model.generate("a", max_tokens=2, ignore_eos=True).tokens))
            sys.exit()
        print(os.wait()[1], len(model.generate("abc", max_tokens=3, ignore_eos=True).tokens))
        """
    assert script(code, tiny_file, LLAMACORE_GEMM="own").split() == ["True", "True", "2", "0", "3"]


def test_devices_and_wrong_choices(tiny_file, monkeypatch, capsys):
    monkeypatch.setenv("LLAMACORE_GEMM", "own")
    assert [device.id for device in llamacore.devices()][:2] == ["cpu", "opencl:0"]
    assert Model(tiny_file, device="opencl", gpu_layers=0).device == "cpu"
    with pytest.raises(llamacore.DeviceError, match="opencl:99: there is only opencl:0"):
        Model(tiny_file, device="opencl:99")
    flags = ["-dev", "opencl", "-ngl", "1", "-p", "0", "-n", "2", "-np", "3", "-r", "1", "-o", "json"]
    assert main(["bench", "-m", str(tiny_file), *flags]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["backends"], row["n_gpu_layers"], row["test"]) == ("opencl", 1, "tg2 x3")
    monkeypatch.setenv("LLAMACORE_GEMM", "cublas")
    with pytest.raises(ValueError, match="LLAMACORE_GEMM"):
        Model(tiny_file, device="opencl")
