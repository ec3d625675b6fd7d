"""The engine as MinGW builds it, under Wine. `.ci/wine` builds it and runs these."""

import re
import subprocess

import numpy as np
import pytest
from blocks import FORMATS
from emulated import ROOT, Emulated
from reference import error
from tiny_model import WIDE, TinyModel

DRIVER = ROOT / "build" / "wine" / "driver.exe"
TOKENS = np.random.default_rng(0).integers(0, 256, 23).tolist()


@pytest.fixture(scope="module", params=["scalar", "avx2"])
def engine(request):
    engine = Emulated(["wine", DRIVER], request.param)
    yield engine
    assert engine.close() == 0


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def test_it_needs_none_of_the_compilers_libraries():
    headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", DRIVER], text=True)
    libraries = re.findall(r"DLL Name: (\S+)", headers)
    assert "KERNEL32.dll" in libraries
    assert [name for name in libraries if name.startswith("lib")] == []


def test_every_format_from_a_unicode_path_packed_or_mapped_on_any_threads(engine, tmp_path):
    model, folder = TinyModel(FORMATS, **WIDE), tmp_path / "modèles 模型 🦙"
    folder.mkdir()
    path = on_windows(model.write(folder / "модель.gguf"))
    logits = engine.logits(path, TOKENS, 1, 23)
    assert error(logits, model.logits(TOKENS)) < 0.009 * 9**0.5 * 2  # as in test_forward.py
    for threads, batch_size, weights in [(3, 1, "packed"), (1, 23, "mapped"), (4, 7, "mapped")]:
        assert np.array_equal(engine.logits(path, TOKENS, threads, batch_size, weights), logits)


@pytest.mark.parametrize("name", ["gemma4", "qwen35moe", "gpt2"])
def test_other_families_give_the_logits_of_transformers(engine, family, name):
    case = family(name)
    assert case.error(engine.logits(on_windows(case.path), case.tokens, 2, 50, "mapped")) < 2**-9
