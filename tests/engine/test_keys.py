"""Files with the keys that other converters write: each gives transformers' results, or is refused."""

import math

import gguf
import numpy as np
import pytest
from families import make, run
from reference import error
from rewriting import tensors_of, write
from tiny_model import TinyModel

from llamacore import Context, Model, ModelFileError, UnsupportedModelError

BOUND = 2**-9  # keys and values are rounded to float16 in each layer
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
SLIDING, FULL = "sliding_attention", "full_attention"


def with_keys(source, out, keys, change=lambda tensors: None):
    """A copy of the file with these keys of its architecture. None removes a key."""
    fields, tensors = gguf.GGUFReader(source).fields, tensors_of(source)
    architecture = fields.pop("general.architecture").contents()
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    writer = gguf.GGUFWriter(out, architecture)
    for key, field in fields.items():
        if not key.startswith("GGUF.") and key not in keys:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    change(tensors)
    write(writer, tensors)
    return out


def logits_of(path, tokens):
    return Context(Model(path, context_size=512)).eval(tokens, all_logits=True)


def tiny_with(folder, keys):
    model = TinyModel()
    model.keys |= {f"llama.{key}": value for key, value in keys.items()}
    return model.write(folder / "changed.gguf")


def yarn(**settings):
    return {"rope_parameters": YARN | settings}


@pytest.mark.parametrize(
    ("name", "config", "keys"),
    [
        ("phi3", {"sliding_window": 15}, {"attention.sliding_window": 15}),
        ("phi3", {"sliding_window": 15}, {"attention.sliding_window": 15, "context_length": 15}),
        # With every expert in use, no rounding can change the choice.
        (
            "mixtral",
            {"sliding_window": 16, "num_experts_per_tok": 4},
            {"attention.sliding_window": 16, "expert_used_count": 4},
        ),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 16, "layer_types": [FULL, SLIDING]},
            {"attention.sliding_window": 16, "attention.sliding_window_pattern": [False, True]},
        ),
        ("mistral3", {}, {"rope.scaling.attn_factor": None, "rope.scaling.yarn_log_multiplier": 1.0}),
        ("smollm3", {}, {"attention.rope_pattern": None}),
        ("smollm3", {"no_rope_layer_interval": 2}, {"attention.rope_pattern": [True, False] * 2}),
        ("granite4", {"position_embedding_type": "nope"}, {"rope.scaling.finetuned": False}),
        ("qwen2", yarn(attention_factor=1.5), {"rope.scaling.yarn_attn_factor": 1.5}),
        ("qwen2", yarn(beta_fast=4.0), {"rope.scaling.yarn_beta_fast": 4.0}),
        ("qwen2", yarn(beta_slow=4.0), {"rope.scaling.yarn_beta_slow": 4.0}),
        ("qwen2", yarn(truncate=False), {"rope.scaling.yarn_truncate": False}),
        ("qwen2", {}, {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(4))}),
        (
            "gpt-oss",
            yarn(truncate=False) | {"num_experts_per_tok": 6},
            {"rope.scaling.yarn_truncate": None, "expert_used_count": 6},
        ),
        (
            "gemma3",
            {},
            {"rope.freq_base": None, "rope.freq_base_swa": None, "final_logit_softcapping": 30.0}
            | {"rope.global.freq_base": 2000.0, "rope.local.freq_base": 100.0},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value), ""),
)
def test_keys_give_the_logits_of_transformers(family, tmp_path, name, config, keys):
    case = family(name)
    expected = run(make(name, tmp_path / "checkpoint", **config)[1], case.tokens)
    path = with_keys(case.path, tmp_path / "m.gguf", keys)
    whole = logits_of(path, case.tokens)
    assert error(whole, expected) < BOUND
    context = Context(Model(path, context_size=512))
    assert np.array_equal([context.eval([token]) for token in case.tokens], whole)


@pytest.mark.parametrize("keys", [{}, {"rope.scaling.attn_factor": None}])
def test_both_sets_of_longrope_factors_have_the_magnitude_of_transformers(family, tmp_path, keys):
    case = family("phi3-longrope")
    model = Model(with_keys(case.path, tmp_path / "m.gguf", keys))
    for tokens in (case.tokens[:32], case.tokens):
        assert error(Context(model, size=len(tokens)).eval(tokens), run(case.model, tokens)[-1]) < BOUND


def test_a_window_that_no_text_fills_costs_no_reuse(tmp_path):
    model = Model(tiny_with(tmp_path, {"attention.sliding_window": 262144}))
    model.generate(list(range(250)), max_tokens=1)
    assert model.generate([*range(70), 7], max_tokens=1).usage.cached_tokens >= 64


@pytest.mark.parametrize("name", ["bert", "falcon-7b", "mpt"])
def test_llama_cpps_files_have_the_gelu_of_the_published_models(family, tmp_path, name):
    def results(path):
        model = Model(path)
        return model.embed(["a tale"], pooling="mean") if name == "bert" else logits_of(path, range(5, 50))

    path = family(name).path
    theirs = with_keys(path, tmp_path / "theirs.gguf", {"gelu_exact": None, "vocab_size": None})
    assert np.array_equal(results(theirs), results(path))
    # The first release wrote `vocab_size`, and meant the tanh form by leaving the key out.
    old = with_keys(path, tmp_path / "old.gguf", {"gelu_exact": None, "vocab_size": 320})
    tanh = with_keys(path, tmp_path / "tanh.gguf", {"gelu_exact": False})
    assert np.array_equal(results(old), results(tanh))
    assert not np.array_equal(results(old), results(path))


@pytest.mark.parametrize(
    "keys",
    [
        {"logit_scale": 8.0},
        {"attention.clamp_kqv": 8.0},
        {"attn_logit_softcapping": 50.0},
        {"expert_weights_norm": False},
        {"expert_gating_func": 2},
        {"rope.freq_base_swa": 100.0},
        {"rope.freq_base": (100.0, 200.0)},
        {"rope.scaling.yarn_log_multiplier": 0.1, "rope.scaling.type": "yarn"},
        {"a.key.of.next.year": "on"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_would_be_ignored_is_refused(tmp_path, keys):
    with pytest.raises(UnsupportedModelError, match=f"'llama.{next(iter(keys))}'"):
        Model(tiny_with(tmp_path, keys))


def test_the_harmless_keys_of_published_files_change_nothing(tiny_file, tmp_path):
    keys = {
        "vocab_size": 259,
        "tensor_data_layout": "Meta AI original pth",
        "use_parallel_residual": True,
        "expert_count": 0,
        "expert_used_count": 0,
        "expert_group_count": 0,
        "expert_group_used_count": 0,
        "attention.sliding_window": 0,
        "attention.clamp_kqv": 0.0,
        "attention.layer_norm_epsilon": 1e-5,
        "rope.scaling.type": "none",
        "rope.scaling.finetuned": True,
        "rope.scaling.original_context_length": 128,
        "rope.scaling.yarn_beta_fast": 32.0,
    }
    assert np.array_equal(logits_of(tiny_with(tmp_path, keys), [1, 2, 3]), logits_of(tiny_file, [1, 2, 3]))


def test_embedding_gemma_without_its_dense_layers_says_so(family, tmp_path):
    path = with_keys(family("gemma-embedding").path, tmp_path / "m.gguf", {"vocab_size": None})
    with pytest.warns(UserWarning, match="lacks EmbeddingGemma's two dense layers") as caught:
        Model(path).embed(["a tale"], pooling="mean")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("sign", ["v.patch_embedding.weight", "blk.0.ssm_dt", "epsilon", "gptoss"])
def test_ollamas_layouts_are_named(tmp_path, sign):
    model = TinyModel()
    if sign == "epsilon":
        del model.keys["llama.attention.layer_norm_rms_epsilon"]
    elif sign == "gptoss":
        model.architecture = sign
    else:
        model.tensors[sign] = (np.ones(4, np.float32), "F32")
    with pytest.raises(UnsupportedModelError, match=rf"Ollama's own layout.*{sign}.*Hugging Face Hub"):
        Model(model.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (["cls.weight", "cls.bias"], "without its pooler.*Open the model's checkpoint"),
        (["cls.output.weight", "cls.output.bias"], "without its pooler"),
        (["token_types.weight"], "DistilBERT"),
    ],
)
def test_a_reranker_whose_scores_would_be_wrong_is_refused(family, tmp_path, lost, words):
    path = with_keys(
        family("bert-cross").path, tmp_path / "m.gguf", {}, lambda tensors: [*map(tensors.pop, lost)]
    )
    with pytest.raises(UnsupportedModelError, match=words):
        Model(path)


def test_a_model_in_which_no_token_sees_another_is_refused(family, tmp_path):
    def keep_experts_only(tensors):
        layers = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
        start = next(name for name in tensors if "ffn_gate_inp" in name).partition("ffn")[0]
        experts = {name[len(start) :]: value for name, value in tensors.items() if name.startswith(start)}
        for name in [name for name in tensors if name.startswith("blk.")]:
            del tensors[name]
        tensors |= {f"blk.{layer}.{name}": value for layer in layers for name, value in experts.items()}

    with pytest.raises(ModelFileError, match="no attention or recurrent layer"):
        Model(with_keys(family("nemotron_h_moe").path, tmp_path / "m.gguf", {}, keep_experts_only))
