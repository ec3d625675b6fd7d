"""A model's file changes under it, and the SIGBUS handler that this needs is a good guest."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from tiny_model import TinyModel

from llamacore import ModelFileError, _core

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to write to an open model")

# `survive` keeps the model in a forward pass nearly all the time, while another thread changes its file.
PRELUDE = """
import faulthandler, mmap, os, signal, sys, threading, time
import numpy as np
import llamacore

path, tokens = sys.argv[1], list(range(200))
model = llamacore.Model(path, weights="mapped", threads=3)

def logits(model):
    context = llamacore.Context(model)
    tokens.append(tokens.pop(0))  # no prefix is reused
    return context.eval(tokens)

def survive(change):
    other, results = llamacore.Model(path, weights="packed", threads=1), []
    threading.Timer(0.1, change).start()
    try:
        while True:
            results.append((logits(model), list(tokens)))
    except llamacore.ModelFileError as error:
        assert "changed while it was in use" in str(error)
    for result, given in results[-2:]:
        assert np.array_equal(result, llamacore.Context(other).eval(given))
    assert np.isfinite(logits(other)).all()
    print("survived", flush=True)

def shrink():
    os.truncate(path, 0)

def overwrite():
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path)))

def fault_elsewhere():
    with open(path + ".other", "w+b") as file:
        file.truncate(1 << 16)
        view = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
    view[0]
"""


@pytest.fixture
def run(heavy_file, tmp_path):
    def run(code):
        command = [sys.executable, "-c", PRELUDE + code, shutil.copy(heavy_file, tmp_path)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=tmp_path)
        return done.returncode, done.stdout.split(), done.stderr.count("Fatal Python error")

    return run


@pytest.mark.parametrize(
    "code",
    [
        "survive(shrink)",
        "survive(overwrite)",
        "faulthandler.enable(); survive(shrink)",
        "logits(model); faulthandler.enable(); survive(shrink)",
        "faulthandler.enable(); logits(model); faulthandler.disable(); survive(shrink)",
        "logits(model); os.fork() and sys.exit(os.wait()[1] != 0); survive(shrink)",
    ],
)
def test_a_change_in_the_middle_of_a_pass_is_an_error(run, code):
    assert run(code) == (0, ["survived"], 0)


def test_a_handler_that_arrives_in_the_same_pass_may_report_the_fault_but_the_process_goes_on(run):
    code = """
model = llamacore.Model(path, weights="mapped", threads=1)
survive(lambda: (faulthandler.enable(), shrink()))
"""
    assert run(code)[:2] == (0, ["survived"])


@pytest.mark.parametrize(
    ("code", "reports"),
    [
        ("logits(model)", 0),
        ("faulthandler.enable(); logits(model)", 1),
        ("logits(model); faulthandler.enable(); logits(model)", 1),
        ("for f in [faulthandler.enable, faulthandler.disable] * 9: f(); logits(model)", 0),
    ],
)
def test_a_fault_in_another_mapping_is_as_fatal_as_ever(run, code, reports):
    assert run(f"del tokens[2:]\n{code}\nfault_elsewhere()") == (-signal.SIGBUS, [], reports)


def test_the_hosts_own_handler_gets_its_signals_and_ours_stays(run):
    code = """
signal.signal(signal.SIGBUS, lambda *_: print("handled"))
logits(model)
signal.raise_signal(signal.SIGBUS)
survive(shrink)
"""
    assert run(code) == (0, ["handled", "survived"], 0)


def test_the_header_outlives_the_file_and_the_tensors_do_not(tmp_path):
    model = TinyModel()
    model.keys["notes"] = ["a" * 100_000, "b" * 300_000, "c"]  # across the chunks in which it is read
    path = model.write(tmp_path / "m.gguf")
    file = _core.Gguf(os.fsencode(path))
    os.truncate(path, 0)
    assert list(file.metadata["notes"]) == model.keys["notes"]
    with pytest.raises(ModelFileError, match="changed while it was in use"):
        file.tensors[0].read(0, 1)
