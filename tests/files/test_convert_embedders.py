"""Embedding models and rerankers that have more than their transformer, beside sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from families import DOCUMENTS, NOMIC_CONFIG, QUERY, add_dense_modules, add_sentence_files, run
from peer_output import llama_cpp_output
from reference import error
from tiny_checkpoint import added_token, byte_level_tokenizer, converted, edit, read_keys

from llamacore import Model, ModelFileError, UnsupportedModelError

BOUND = 2**-9  # keys and values are rounded to float16
TEMPLATE = (
    "<bos>{% for message in messages %}{{ message.role }}: {{ message.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}Relevant?{% endif %}"
)


@pytest.fixture
def copy_of(family, tmp_path):
    return lambda name, folder="small": shutil.copytree(family(name).folder, tmp_path / folder)


def test_the_dense_layers_of_embedding_gemma(family, copy_of):
    case, folder = family("gemma-embedding"), copy_of("gemma-embedding")
    matrix = add_dense_modules(folder)
    path = converted(folder, quantize="F32")
    assert error(Model(path).embed(DOCUMENTS, normalize=False), case.stored @ matrix.T) < BOUND
    library = pytest.importorskip("sentence_transformers")
    edit(folder / "tokenizer_config.json", pad_token="<eos>", tokenizer_class="PreTrainedTokenizerFast")
    expected = library.SentenceTransformer(str(folder), device="cpu").encode(DOCUMENTS)
    assert error(Model(path).embed(DOCUMENTS), expected) < BOUND
    assert error(llama_cpp_output(path, case.tokens, "pooled"), matrix @ case.expected.mean(0)) < 2**-10


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bias": True}, "more than a plain matrix"),
        ({"activation_function": "torch.nn.modules.activation.Tanh"}, "more than a plain matrix"),
        ({"out_features": 32}, "shapes"),
    ],
)
def test_other_dense_layers_are_refused(copy_of, changes, words):
    folder = copy_of("gemma-embedding")
    add_dense_modules(folder)
    edit(folder / "3_Dense" / "config.json", **changes)
    with pytest.raises(UnsupportedModelError, match=words):
        converted(folder)


def test_a_dense_layer_without_its_weights_is_named(copy_of):
    folder = copy_of("gemma-embedding")
    add_dense_modules(folder)
    (folder / "2_Dense" / "model.safetensors").unlink()
    with pytest.raises(ModelFileError, match="2_Dense"):
        converted(folder)


def test_nomic_bert_as_it_was_published(family, copy_of):
    folder = copy_of("nomic-bert")
    (folder / "config.json").write_text(json.dumps(NOMIC_CONFIG))
    assert converted(folder, quantize="F32").read_bytes() == family("nomic-bert").path.read_bytes()


def test_a_reranker_that_sentence_transformers_saves(copy_of, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    folder = copy_of("qwen3")
    edit(folder / "tokenizer_config.json", pad_token="<eos>", tokenizer_class="PreTrainedTokenizerFast")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    options = {"chat_template": {"add_generation_prompt": True}}
    modules = [
        Transformer(str(folder), transformer_task="text-generation", processing_kwargs=options),
        LogitScore(20, 21),
    ]
    model = library.CrossEncoder(
        modules=modules, device="cpu", prompts={"query": "Find drinks."}, default_prompt_name="query"
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.predict([(QUERY, text) for text in DOCUMENTS])
    assert Model(tmp_path / "saved", quantize="F32").rerank(QUERY, DOCUMENTS) == pytest.approx(
        expected, abs=BOUND
    )


@pytest.mark.parametrize("name", ["Qwen3-Reranker-0.6B", "models--Qwen--Qwen3-Reranker-4B/snapshots/f16fc5d"])
def test_a_qwen_reranker_is_known_by_its_name(family, copy_of, name):
    case, folder, tokenizer = family("qwen3"), copy_of("qwen3", name), byte_level_tokenizer()
    tokenizer["model"]["vocab"] |= {"yes": 300, "no": 301}
    tokenizer["added_tokens"] += [added_token(264, "<|im_start|>"), added_token(265, "<|im_end|>")]
    edit(folder / "tokenizer.json", **tokenizer)
    path = converted(folder, quantize="F32")
    model, prompt = Model(path), read_keys(path)["tokenizer.chat_template.rerank"]
    tokens = model.tokenizer.encode(prompt.format(query=QUERY, document="tea"), parse_special=True)
    yes, no = run(case.model, tokens)[-1, [300, 301]]
    expected = 1 / (1 + np.exp(no - yes))
    assert model.rerank(QUERY, ["tea"]) == pytest.approx([expected], abs=BOUND)
    assert llama_cpp_output(path, tokens, "pooled", context=512)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("template", "answer", "fault", "words"),
    [("Hello", 20, UnsupportedModelError, "shows no query"), (TEMPLATE, 320, ModelFileError, "vocabulary")],
    ids=["template", "answer"],
)
def test_a_reranker_that_cannot_work_is_refused(copy_of, template, answer, fault, words):
    folder = copy_of("qwen3")
    add_sentence_files(folder, modules=("Transformer", "LogitScore"))
    (folder / "1_LogitScore").mkdir()
    edit(folder / "1_LogitScore" / "config.json", true_token_id=answer)
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(fault, match=words):
        converted(folder)
