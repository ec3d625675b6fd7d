"""Files from llama.cpp's converter, which makes the published ones, give transformers' results.

Set LLAMA_CPP_CONVERTER to the path of its convert_hf_to_gguf.py.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from draft_heads import add_head, head_logits
from families import DOCUMENTS, NOMIC_CONFIG, QUERY, add_dense_modules, make, run
from peft_adapters import peft_for
from reference import error
from rewriting import rewrite
from tiny_checkpoint import edit

from llamacore import Context, Lora, Model

CONVERTER = os.environ.get("LLAMA_CPP_CONVERTER")
pytestmark = pytest.mark.skipif(not CONVERTER, reason="needs LLAMA_CPP_CONVERTER")

BOUND = 2**-9
TOKENS = np.random.default_rng(0).integers(5, 256, 72).tolist()
# The converter reads these in place of what transformers saves.
_AS_PUBLISHED = {
    "granite4": {"layer_types": ["attention"] * 2},
    "granite4-moe": {"layer_types": ["attention"] * 2},
    "minimax-m2": {"rotary_dim": 16},
}
# One process converts all of them, since importing torch takes longer than a conversion. The converter
# keeps options such as --no-nextn in its classes, so its own modules are imported anew each time.
_SERVER = """
import json, os, runpy, sys, traceback
sys.path.insert(0, os.path.dirname(sys.argv[1]))
script = sys.argv[1]
for line in sys.stdin:
    for name in [name for name in sys.modules if name.partition(".")[0] == "conversion"]:
        del sys.modules[name]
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
    edit(folder / "config.json", **_AS_PUBLISHED.get(name, {}))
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
        ("mistral3", {}, []),
        ("qwen3next", {"num_experts_per_tok": 6}, ["--no-nextn"]),
        ("glm4moe", {}, []),
        ("minimax-m2", {"num_experts_per_tok": 6}, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_decoders(their_file, tmp_path, name, changes, options):
    folder, model = with_known_tokenizer(name, tmp_path / "small", **changes)
    theirs = Model(their_file(folder, *options))
    assert error(Context(theirs).eval(TOKENS, all_logits=True), run(model, TOKENS)) < BOUND
    if "--fuse-qkv" not in options:
        lora = Lora(peft_for(folder, tmp_path / "adapter")[0])
        states = [
            each.hidden_states(TOKENS[:8], lora=lora) for each in (theirs, Model(folder, quantize="F32"))
        ]
        assert error(*states) < BOUND


def test_qwen4exp(their_file, tmp_path):
    """The converter misses the sparse layers, which transformers has renamed, and gives them the ratio 0."""
    folder, model = with_known_tokenizer("qwen4exp", tmp_path / "small")
    keys = {"qwen4exp.attention.compress_ratios": [0, 0, 4]}
    path = rewrite(their_file(folder, "--no-nextn"), tmp_path / "mended.gguf", keys=keys)
    assert error(Context(Model(path)).eval(TOKENS, all_logits=True), run(model, TOKENS)) < BOUND


def test_the_draft_head_of_qwen4exp(their_file, tmp_path):
    folder, _ = with_known_tokenizer("qwen4exp", tmp_path / "small")
    add_head("qwen4exp", folder)
    edit(folder / "config.json", mtp_num_hidden_layers=1)
    keys = {"qwen4exp.attention.compress_ratios": [0, 0, 4, 4]}
    theirs = Model(rewrite(their_file(folder), tmp_path / "mended.gguf", keys=keys))
    assert (
        error(head_logits(theirs, TOKENS)[1], head_logits(Model(folder, quantize="F32"), TOKENS)[1]) < BOUND
    )


def check_embeddings(ours, model, matrix=None):
    expected = [run(model, ids).mean(0) for ids in ours.tokenizer.encode_documents(DOCUMENTS)]
    expected = expected if matrix is None else expected @ matrix.T
    assert error(ours.embed(DOCUMENTS, pooling="mean", normalize=False), expected) < BOUND


def test_nomic_bert(their_file, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder, model = make("nomic-bert", tmp_path / "small", vocab_size=30528)
    transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained(
        folder
    )
    edit(folder / "config.json", **NOMIC_CONFIG | {"vocab_size": 30528})
    check_embeddings(Model(their_file(folder)), model)


def test_modern_bert(their_file, tmp_path):
    folder, model = with_known_tokenizer("modern-bert", tmp_path / "small")
    check_embeddings(Model(their_file(folder)), model)


def test_gemma_embedding(their_file, tmp_path):
    folder, model = with_known_tokenizer(
        "gemma-embedding", tmp_path / "small", num_hidden_layers=6, layer_types=None
    )
    matrix = add_dense_modules(folder)
    with pytest.warns(UserWarning, match="lacks EmbeddingGemma's two dense layers"):
        check_embeddings(Model(their_file(folder)), model)
    check_embeddings(Model(their_file(folder, "--sentence-transformers-dense-modules")), model, matrix)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modern_bert_as_a_reranker(their_file, tmp_path, pooling):
    folder, model = with_known_tokenizer("modern-bert-cross", tmp_path / "small", classifier_pooling=pooling)
    ours = Model(their_file(folder))
    expected = [run(model, ours.tokenizer.encode_pair(QUERY, text)[0])[0] for text in DOCUMENTS]
    assert ours.rerank(QUERY, DOCUMENTS) == pytest.approx(expected, abs=BOUND)
