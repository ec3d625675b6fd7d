"""Whole models on emulated ARM64 processors. The property tests reach them through `units`."""

import subprocess

import numpy as np
import pytest
from blocks import FORMATS
from emulated import PROCESSORS, command
from reference import error
from tiny_model import WIDE, TinyModel
from units import open_unit

TOKENS = np.random.default_rng(0).integers(0, 256, 23).tolist()


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_processor_finds_its_best_instruction_set(name):
    assert subprocess.check_output(command(name), text=True).split()[-1] == PROCESSORS[name][1]


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("formats", [FORMATS, FORMATS[::-1]], ids=["mixed", "others mixed"])
def test_a_model_matches_numpy_and_no_cut_changes_a_bit(tmp_path, name, formats):
    model = TinyModel(formats, **WIDE)
    path = model.write(tmp_path / "m.gguf")
    logits = open_unit(name).logits(path, TOKENS, 1, 23)
    assert error(logits, model.logits(TOKENS)) < 0.009 * 9**0.5 * 2  # as in test_forward.py
    for threads, batch_size in [(3, 1), (2, 7)]:
        assert np.array_equal(open_unit(name).logits(path, TOKENS, threads, batch_size), logits)
    if name == "neon-max":
        assert np.array_equal(open_unit("neon-n1").logits(path, TOKENS, 1, 23), logits)


@pytest.mark.parametrize("name", ["gemma3", "qwen35moe", "gpt2", "deepseek2", "nemotron_h_moe"])
def test_other_families_give_the_logits_of_transformers(family, name):
    case = family(name)
    assert case.error(open_unit("neon-n1").logits(case.path, case.tokens, 2, 50)) < 2**-9
