import codecs
import os
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from families import run
from reference import error
from safetensors.numpy import load_file
from tiny_checkpoint import CONFIG, converted, edit, edit_weights, make_checkpoint, read_keys, read_tensors

from llamacore import Context, Model, kernels
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.prepare import convert

UP = "model.layers.1.mlp.up_proj.weight"
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "tiny")


def expected_tensors(folder, head):
    """The checkpoint under the gguf package's names, with the halves of Q and K heads interleaved."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG["num_hidden_layers"])
    expected = {}
    for shard in folder.glob("*.safetensors"):
        for name, weight in load_file(shard).items():
            order = np.arange(len(weight))
            if "q_proj" in name or "k_proj" in name:
                order = order // head * head + order % head // 2 + order % 2 * (head // 2)
            expected[names.get_name(name, (".weight", ".bias"))] = weight.astype(np.float32)[order]
    return expected


def test_the_default_mix_is_f16(folder):
    plain = convert(folder, folder.with_name("plain.gguf"))
    assert plain.read_bytes() == convert(folder, folder.with_name("f16.gguf"), quantize="F16").read_bytes()


@pytest.mark.parametrize("mix", ["F32", "F16", "BF16", "Q8_0"])
@pytest.mark.parametrize(("dtype", "shards"), [(np.float32, 1), (np.float16, 3), (ml_dtypes.bfloat16, 2)])
def test_every_tensor_arrives_in_the_type_of_the_mix(tmp_path, dtype, shards, mix):
    changes = {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "intermediate_size": 50}
    folder = make_checkpoint(tmp_path / "tiny", dtype=dtype, shards=shards, **changes)
    reader = gguf.GGUFReader(converted(folder, quantize=mix.lower()))
    expected = expected_tensors(folder, 24)
    assert {tensor.name for tensor in reader.tensors} == set(expected)
    assert gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name.endswith(f"_{mix}")
    for tensor in reader.tensors:
        weight = expected[tensor.name]
        kind = "F32" if weight.ndim == 1 else "F16" if mix == "Q8_0" and weight.shape[1] % 32 else mix
        assert tensor.tensor_type.name == kind
        stored = (
            kernels.quantize(weight, kind) if kind == "Q8_0" else gguf.quantize(weight, tensor.tensor_type)
        )
        np.testing.assert_array_equal(tensor.data, stored)


def test_large_tensors_are_converted_in_pieces(tmp_path):
    shape = {"hidden_size": 2400, "head_dim": 600, "num_attention_heads": 8, "num_hidden_layers": 1}
    folder = make_checkpoint(tmp_path / "wide", num_key_value_heads=1, **shape)
    converted(make_checkpoint(tmp_path / "imports"))
    tracemalloc.start()
    try:
        out = converted(folder, quantize="F32")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    expected = expected_tensors(folder, 600)["blk.0.attn_q.weight"]
    assert peak < expected.nbytes
    np.testing.assert_array_equal(read_tensors(out)["blk.0.attn_q.weight"], expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
        {"model_type": "mistral", "sliding_window": 128, "rope_theta": 500.0},
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 1000.0},
        {"rope_scaling": YARN},
        {"rope_parameters": YARN | {"attention_factor": 1.5, "rope_theta": 300.0}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "rope_theta": 300.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    ],
    ids=["tied", "biases", "mistral", "linear", "yarn", "yarn-factor", "yarn-mscale", "llama3"],
)
def test_llama_cpp_gets_the_logits_of_transformers(tmp_path, changes):
    llama_cpp = pytest.importorskip("llama_cpp")
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    folder = make_checkpoint(tmp_path / "tiny", dtype=np.float32, **changes)
    ids = np.random.default_rng(0).integers(256, size=100).tolist()
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    path = str(converted(folder, quantize="F32"))
    peer = llama_cpp.Llama(path, n_ctx=128, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    peer.eval(ids)
    # llama.cpp's cache is F16. A wrong row order or rotation moves these logits by more than 1.
    np.testing.assert_allclose(peer.scores[: len(ids)], reference.numpy(), atol=0.05)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "sliding_window": 16},
        {
            "model_type": "mistral",
            "sliding_window": 16,
            "head_dim": 16,
            "layer_types": ["full_attention", "sliding_attention"],
        },
        {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False, "attention_factor": 1.5}},
    ],
    ids=["window", "window-in-one-layer", "yarn"],
)
def test_what_llama_cpp_ignores_gives_the_logits_of_transformers(tmp_path, changes):
    transformers = pytest.importorskip("transformers")
    folder = make_checkpoint(tmp_path / "tiny", dtype=np.float32, **changes)
    ids = np.random.default_rng(0).integers(256, size=100).tolist()
    expected = run(transformers.AutoModelForCausalLM.from_pretrained(folder), ids)
    assert error(Context(Model(folder, quantize="F32")).eval(ids, all_logits=True), expected) < 2**-9


def test_llama3_divisors_match_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = make_checkpoint(tmp_path / "tiny", rope_scaling=LLAMA3, rope_theta=500.0, head_dim=64)
    config = transformers.AutoConfig.from_pretrained(folder)
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors = read_tensors(converted(folder))["rope_freqs.weight"]
    np.testing.assert_allclose(500.0 ** (-np.arange(32) / 32) / divisors, scaled.numpy(), rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"context_length": 256, "attention.key_length": 16, "rope.freq_base": 10000}),
        ({"head_dim": 32}, {"attention.value_length": 32, "rope.dimension_count": 32}),
        (
            {"model_type": "mistral", "sliding_window": 100},
            {"context_length": 256, "attention.sliding_window": 100},
        ),
        ({"model_type": "mistral", "sliding_window": None}, {"context_length": 256}),
        (
            {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 500},
            {"rope.scaling.type": "linear", "rope.scaling.factor": 2, "rope.freq_base": 500},
        ),
        (
            {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
            {
                "rope.scaling.yarn_beta_fast": 16,
                "rope.scaling.yarn_beta_slow": 2,
                "rope.scaling.yarn_truncate": False,
            },
        ),
        (
            {"rope_parameters": YARN | {"rope_theta": 500}},
            {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 64, "rope.freq_base": 500},
        ),
    ],
)
def test_architecture_keys(tmp_path, changes, expected):
    keys = read_keys(converted(make_checkpoint(tmp_path / "tiny", **changes)))
    assert {key: keys[f"llama.{key}"] for key in expected} == expected


def test_tied_embeddings_are_stored_once_however_they_were_saved(tmp_path):
    folder = make_checkpoint(tmp_path / "tiny", tie_word_embeddings=True)
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    plain = converted(folder).read_bytes()
    edit_weights(folder, {"lm_head.weight": -table})
    assert "output.weight" in read_tensors(converted(folder))
    edit_weights(folder, {"lm_head.weight": table})
    assert converted(folder).read_bytes() == plain
    edit_weights(folder, {"model.embed_tokens.weight": None})
    assert converted(folder).read_bytes() == plain


def test_byte_order_marks_and_stored_frequencies_change_nothing(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    plain = converted(folder).read_bytes()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    edit_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})
    assert converted(folder).read_bytes() == plain


def test_sampling_recommendations(folder):
    def sampling():
        keys = read_keys(converted(folder))
        return {key.rpartition(".")[2]: keys[key] for key in keys if key.startswith("general.sampling.")}

    assert sampling() == {}
    edit(folder / "generation_config.json", temperature=1, top_k=20, top_p=0.75, repetition_penalty=1.25)
    assert sampling() == {"temp": 1, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    edit(folder / "generation_config.json", do_sample=False)
    assert sampling() == {"penalty_repeat": 1.25}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model_type": "mamba"}, UnsupportedModelError, "mamba"),
        ({"hidden_act": "gelu"}, UnsupportedModelError, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedModelError, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, UnsupportedModelError, "dynamic"),
        ({"is_causal": False}, UnsupportedModelError, "is_causal"),
        ({"rope_parameters": {"full_attention": YARN}}, UnsupportedModelError, "by layer type"),
        ({"partial_rotary_factor": 0.5}, UnsupportedModelError, "partial_rotary_factor"),
        ({"num_hidden_layers": 1}, UnsupportedModelError, r"no place for: model\.layers\.1\."),
        ({"num_hidden_layers": 10**9}, ModelFileError, r"model\.layers\.2\..* is missing"),
        ({"vocab_size": 2 * 10**9}, ModelFileError, r"embed_tokens.* \(320, 64\)"),
        ({"intermediate_size": 128}, ModelFileError, r"gate_proj.* \(96, 64\).* \(128, 64\)"),
        ({"num_attention_heads": 0}, ModelFileError, "num_attention_heads"),
        ({"num_key_value_heads": 3}, ModelFileError, "num_key_value_heads"),
        ({"hidden_size": "64"}, ModelFileError, "hidden_size"),
        ({"rms_norm_eps": float("nan")}, ModelFileError, "rms_norm_eps"),
        ({"rope_scaling": {"type": "linear"}}, ModelFileError, "'factor' is missing"),
        ({"rope_scaling": LLAMA3 | {"factor": 0}}, ModelFileError, "config.json is damaged"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, error, words):
    edit(folder / "config.json", **changes)
    with pytest.raises(error, match=words):
        converted(folder)


@pytest.mark.parametrize(
    ("value", "dtype", "error", "words"),
    [
        (np.nan, np.float32, ModelFileError, "NaN or infinite"),
        (-np.inf, ml_dtypes.bfloat16, ModelFileError, "NaN or infinite"),
        (1e5, np.float32, UnsupportedModelError, "too large for F16; convert to BF16"),
        (1, np.int8, UnsupportedModelError, "is I8"),
    ],
)
def test_a_bad_weight_is_named_and_leaves_no_file(folder, value, dtype, error, words):
    weight = np.zeros((96, 64), dtype)
    weight[50, 7] = value
    edit_weights(folder, {UP: weight})
    with pytest.raises(error, match=f"{UP} .*{words}"):
        converted(folder)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "mix", "expected"), [(2.0**20, "BF16", 2.0**20), (1e-42, "Q8_0", 0)])
def test_extreme_weights_that_fit_convert_quietly(folder, value, mix, expected):
    edit_weights(folder, {UP: np.full((96, 64), value, np.float32)})
    assert np.all(read_tensors(converted(folder, quantize=mix))["blk.1.ffn_up.weight"] == expected)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_file_cut_short_is_named(folder, name, share):
    os.truncate(folder / name, int((folder / name).stat().st_size * share))
    with pytest.raises(ModelFileError, match=name):
        converted(folder)


def test_a_missing_shard_is_named(tmp_path):
    folder = make_checkpoint(tmp_path / "tiny", shards=3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ModelFileError, match="model-00002-of-00003"):
        converted(folder)


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("pytorch_model.bin", UnsupportedModelError, "pickle.*save_pretrained"),
        ("adapter_config.json", UnsupportedModelError, "LoRA"),
        ("tiny.gguf", ModelFileError, "open one: tiny.gguf"),
        ("notes.txt", ModelFileError, "not a checkpoint"),
    ],
)
def test_another_kind_of_folder_is_explained(folder, name, error, words):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(error, match=words):
        converted(folder)


def test_wrong_arguments(folder, tmp_path):
    with pytest.raises(ValueError, match=r"Q9.*Q8_0"):
        converted(folder, quantize="Q9")
    with pytest.raises(ValueError, match="revision"):
        converted(folder, revision="main")
    with pytest.raises(ValueError, match="names a file"):
        convert(converted(folder), tmp_path / "again.gguf")
    with pytest.raises(ValueError, match="is a folder"):
        convert(folder, tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        convert(folder, tmp_path / "absent" / "tiny.gguf")
