import os
import random
import signal
from functools import cache
from types import SimpleNamespace

import pytest
from families import convert_family
from faults import build_opencl_driver, write_heavy_model
from hypothesis import HealthCheck, settings
from tiny_model import TinyModel
from units import UNITS, has_tuned_kernels, open_unit

import llamacore
from llamacore import _core, sampler

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the programs that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["LLAMACORE_GPU"] = "0"  # most tests hold the CPU to its exact bits


def pytest_collection_modifyitems(config, items):
    """A back end that needs a driver or an emulator is tested when `-k` names it, and then never skips.

    The same goes for the tests that are marked `clients`, with `-m`.
    """
    unnamed = [
        name for name in ("cuda", "metal", "opencl", "wine", "neon") if name not in config.option.keyword
    ]
    if "neon" in unnamed:  # an ARM machine's own instruction set has that name too
        unnamed += [unnamed.pop() + "-", "test_neon"]
    if "opencl" not in unnamed and not has_tuned_kernels():
        unnamed.append("opencl-tuned")
    for item in items:
        if "smol_id" in item.fixturenames:
            item.add_marker("real_model")
    no_clients = "clients" not in config.option.markexpr
    others = [
        item
        for item in items
        if any(name in item.nodeid for name in unnamed) or (no_clients and item.get_closest_marker("clients"))
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session", params=_core.instruction_sets())
def cpu(request):
    """The back end on each instruction set that this processor has."""
    return _core.Cpu(request.param, 3)


@pytest.fixture(scope="session", params=UNITS)
def unit(request):
    """The same, emulated ARM64, and each GPU back end."""
    return open_unit(request.param)


@pytest.fixture(params=_core.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("LLAMACORE_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    return TinyModel().write(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny(tiny_file):
    return llamacore.Model(tiny_file)


@pytest.fixture(scope="session")
def heavy_file(tmp_path_factory):
    return write_heavy_model(tmp_path_factory.mktemp("heavy"))


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return build_opencl_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(name)` is one of `families.FAMILIES`, converted once."""
    # The folder names the model, and engines expect Phi-3's vocabulary in a model that is named after it.
    return cache(lambda name: convert_family(name, tmp_path_factory.mktemp(name) / "small"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LLAMACORE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """A request without a seed still gets a new one, but the same in every run of its test."""
    monkeypatch.setattr(sampler, "os", SimpleNamespace(urandom=random.Random(0).randbytes))


@pytest.fixture(scope="session")
def smol_id():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smol(smol_id, private_cache):
    return llamacore.Model(smol_id)
