"""Files from llama.cpp's converter, which makes the published ones, give transformers' results.

Set LLAMA_CPP_CONVERTER to the path of its convert_hf_to_gguf.py.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from families import make, run
from reference import error
from tiny_checkpoint import edit

from llamacore import Context, Model

CONVERTER = os.environ.get("LLAMA_CPP_CONVERTER")
pytestmark = pytest.mark.skipif(not CONVERTER, reason="needs LLAMA_CPP_CONVERTER")

BOUND = 2**-9
TOKENS = np.random.default_rng(0).integers(5, 256, 72).tolist()
# One process converts all of them, since importing torch takes longer than a conversion.
_SERVER = """
import json, os, runpy, sys, traceback
sys.path.insert(0, os.path.dirname(sys.argv[1]))
script = sys.argv[1]
for line in sys.stdin:
    sys.argv = [script, *json.loads(line)]
    try:
        runpy.run_path(script, run_name="__main__")
        print("done", flush=True)
    except BaseException:
        traceback.print_exc()
        print("failed", flush=True)
"""


@pytest.fixture(scope="module")
def their_file():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _SERVER, CONVERTER], **pipes) as process:

        def convert(folder, *options):
            out = folder.with_suffix(".gguf")
            arguments = [str(folder), "--outfile", str(out), "--outtype", "f32", *options]
            print(json.dumps(arguments), file=process.stdin, flush=True)
            assert next(line for line in process.stdout if line in ("done\n", "failed\n")) == "done\n"
            return out

        yield convert


def with_known_tokenizer(name, folder, **changes):
    """The converter takes only the byte-level tokenizers of published models."""
    transformers = pytest.importorskip("transformers")
    folder, model = make(name, folder, vocab_size=50304, **changes)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(["<|user|>", "<|observation|>", "<|eot|>", "[gMASK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    if name.startswith("granite4"):
        edit(folder / "config.json", layer_types=["attention"] * 2)  # as published
    return folder, model


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("smollm3", {}, []),
        ("granite", {}, []),
        ("granite", {}, ["--fuse-qkv"]),
        ("granitemoe", {"num_experts_per_tok": 4}, []),
        ("granite4", {"shared_intermediate_size": 96, "num_experts_per_tok": 0}, []),
        ("granite4-moe", {}, []),
        ("muse-glimmer", {}, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_decoders(their_file, tmp_path, name, changes, options):
    folder, model = with_known_tokenizer(name, tmp_path / "small", **changes)
    logits = Context(Model(their_file(folder, *options))).eval(TOKENS, all_logits=True)
    assert error(logits, run(model, TOKENS)) < BOUND
