"""Draft heads pass between llama.cpp's files and ours."""

import subprocess
import sys

import numpy as np
import pytest
from draft_heads import FAMILIES, add_head, head_logits, write_with_head
from peer_output import llama_cpp_output
from reference import error
from test_llama_cpp_converter import CONVERTER, TOKENS, with_known_tokenizer
from tiny_checkpoint import edit

from llamacore import Model
from llamacore.conversion.checkpoint import is_converted


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_our_file_with_a_head(family, tmp_path, name):
    case, path = family(name), write_with_head(name, tmp_path / "small")
    assert is_converted(tmp_path / "small", path)
    assert np.array_equal(llama_cpp_output(path, case.tokens), llama_cpp_output(case.path, case.tokens))


@pytest.mark.skipif(not CONVERTER, reason="needs LLAMA_CPP_CONVERTER")
@pytest.mark.parametrize(("name", "options"), [("qwen35", ["--mtp"]), ("nemotron_h_moe", [])])
def test_heads_from_llama_cpps_converter(tmp_path, name, options):
    """The converter remembers its options, so each file gets a process of its own."""
    folder, _ = with_known_tokenizer(name, tmp_path / "small")
    add_head(name, folder)
    edit(folder / "config.json", mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    out = tmp_path / "mtp-theirs.gguf"
    subprocess.run(
        [sys.executable, CONVERTER, folder, "--outfile", out, "--outtype", "f32", *options], check=True
    )
    ours, theirs = (
        head_logits(Model(folder, quantize="F32", draft_head=head), TOKENS)[1] for head in ("auto", out)
    )
    assert error(theirs, ours) < 2**-16
