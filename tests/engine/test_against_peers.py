"""Our logits beside those of transformers in float32, and of llama.cpp on the same files."""

import os

import gguf
import pytest
from families import FAMILIES, VARIANTS, run
from reference import error, mean_kl
from store_families import results_of
from vocabularies import outside

import llamacore
from llamacore import Context, Model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def transformers_logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("name", FAMILIES + VARIANTS)
def test_the_stored_results_are_those_of_transformers(family, name):
    case = family(name)
    assert error(case.stored, results_of(case)) < 2**-14  # processors differ in the order of float32 sums


@pytest.fixture(scope="module")
def wikitext(smol_id, tmp_path_factory):
    """The F16 file, 600 tokens, and transformers' logits for them."""
    text = outside("wiki.test.raw").read_text(encoding="utf-8")[:5000]
    path = llamacore.convert(smol_id, tmp_path_factory.mktemp("smol") / "f16.gguf")
    tokens = llamacore.Tokenizer.load(path).encode(text)[:600]
    assert len(tokens) == 600
    return path, tokens, transformers_logits(smol_id, tokens)


def test_f16_is_as_good_as_float32(wikitext, record_property):
    path, tokens, expected = wikitext
    ours = mean_kl(expected, Context(Model(path)).eval(tokens, all_logits=True))
    record_property("kl", float(ours))
    assert ours <= 1e-4


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M", "Q4_0"])
def test_quantized_files_lose_no_more_than_in_llama_cpp(wikitext, tmp_path, mix, record_property):
    llama_cpp = pytest.importorskip("llama_cpp")
    source, tokens, expected = wikitext
    path = tmp_path / "quantized.gguf"
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{mix}"]
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), params) == 0
    peer = llama_cpp.Llama(str(path), n_ctx=640, logits_all=True, n_threads_batch=2, verbose=False)
    peer.eval(tokens)
    ours = mean_kl(expected, Context(Model(path)).eval(tokens, all_logits=True))
    theirs = mean_kl(expected, peer.scores[:600])
    record_property("kl", (float(ours), float(theirs)))
    assert ours <= 1.15 * theirs


def test_gpt2_with_its_real_weights(tmp_path):
    name, text = "openai-community/gpt2", "The lighthouse was built in 1871, after two ships were lost. " * 8
    model = Model(llamacore.convert(name, tmp_path / "gpt2.gguf"))
    tokens = model.tokenizer.encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name)(torch.tensor([tokens])).logits[0]
    assert mean_kl(expected.numpy(), Context(model).eval(tokens, all_logits=True)) < 1e-5


def test_modern_bert_with_its_real_weights(tmp_path):
    """The text is longer than the window of its sliding layers."""
    name, text = "answerdotai/ModernBERT-base", "The cafe\u0301 by the lighthouse   was built in 1871. " * 8
    model = Model(llamacore.convert(name, tmp_path / "m.gguf", quantize="F32"))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    [tokens] = model.tokenizer.encode_documents([text])
    assert tokens == theirs(text)["input_ids"]
    assert model.tokenizer.encode_pair("Where?", text)[0] == theirs("Where?", text)["input_ids"]
    expected = run(transformers.AutoModel.from_pretrained(name), tokens)
    assert error(model.embed([text], pooling="mean", normalize=False)[0], expected.mean(0)) < 2**-9


@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-4.0-350m", *os.environ.get("LLAMACORE_TEST_MODELS", "").split()]
)
def test_decoders_with_their_real_weights(tmp_path, name, record_property):
    text = "The lighthouse was built in 1871, after two ships were lost.\n\ndef naïve(x):  return x[0] # 東京"
    model = Model(llamacore.convert(name, tmp_path / "m.gguf", quantize="BF16"), weights="mapped")
    tokens = model.tokenizer.encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    ours = mean_kl(transformers_logits(name, tokens), Context(model).eval(tokens, all_logits=True))
    record_property("kl", float(ours))
    assert ours < 1e-5
