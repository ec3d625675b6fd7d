"""What is special to the files and checkpoints with latent attention, short convolutions or Mamba-2."""

import json
import shutil

import numpy as np
import pytest
from cache import used_bytes
from families import run, sample, save
from peer_output import llama_cpp_output
from reference import error
from rewriting import adapter_for, rewrite
from test_llama_cpp_converter import CONVERTER, TOKENS, their_file, with_known_tokenizer  # noqa: F401
from tiny_checkpoint import converted, edit, edit_weights, read_formats, read_tensors

from llamacore import Context, Model, ModelFileError, UnsupportedModelError, imatrix, quantize

BOUND = 2**-9
TEXT = bytes(np.random.default_rng(0).integers(32, 127, 200, np.uint8)).decode()
OLD_LAYERS = {"layer_types": ["mamba", "attention", "mamba"]}


def logits_of(path, tokens, **options):
    return Context(Model(path, **options)).eval(tokens, all_logits=True)


def republished(case, folder, removed, changes):
    shutil.copytree(case.folder, folder)
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


def test_the_cache_holds_only_the_latent_and_the_rotated_key(family):
    model = Model(family("deepseek2").path)
    context = Context(model)
    context.eval(TOKENS[:64])
    assert used_bytes(model) == 64 * 2 * (64 + 32) * 2  # positions, layers, padded numbers and their bytes


@pytest.fixture
def old_deepseek(family, tmp_path):
    """As llama.cpp's converter wrote it before it split `attn_kv_b`."""

    def join(tensors):
        for layer in (0, 1):
            keys, values = (tensors.pop(f"blk.{layer}.attn_{role}_b.weight") for role in "kv")
            tensors[f"blk.{layer}.attn_kv_b.weight"] = np.hstack([keys.swapaxes(1, 2), values]).reshape(
                -1, 64
            )

    sizes = {
        "key_length": 48,
        "value_length": 48,
        "head_count_kv": 4,
        "key_length_mla": 0,
        "value_length_mla": 0,
    }
    keys = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    return rewrite(family("deepseek2").path, tmp_path / "old.gguf", join, keys)


@pytest.mark.parametrize("weights", ["packed", "mapped"])
def test_a_file_with_one_matrix_for_keys_and_values(family, old_deepseek, weights):
    case = family("deepseek2")
    assert np.array_equal(
        logits_of(old_deepseek, case.tokens, weights=weights), logits_of(case.path, case.tokens)
    )


def test_an_adapter_of_that_matrix_is_refused(old_deepseek, tmp_path):
    with pytest.raises(UnsupportedModelError, match="attn_kv_b"):
        Model(old_deepseek).generate(TOKENS, max_tokens=1, lora=adapter_for(old_deepseek, tmp_path)[0])


@pytest.mark.parametrize("name", ["deepseek2", "lfm2", "nemotron_h_moe"])
def test_an_adapter_gives_the_results_of_the_merged_weights(family, tmp_path, name):
    path = family(name).path
    lora, merged = adapter_for(path, tmp_path, scale=0.7)
    expected = Model(merged).score(TOKENS[:8], [[7, 8]])
    assert Model(path).score(TOKENS[:8], [[7, 8]], lora=lora) == pytest.approx(expected, abs=2**-7)
    assert Model(path).score(TOKENS[:8], [[7, 8]]) != pytest.approx(expected, abs=2**-4)


@pytest.mark.parametrize("name", ["deepseek2", "old", "lfm2moe", "granitehybrid", "nemotron_h_moe"])
def test_importance_and_quantizing(family, request, tmp_path, name):
    case = family("deepseek2" if name == "old" else name)
    source = request.getfixturevalue("old_deepseek") if name == "old" else case.path
    importance = imatrix(Model(source), TEXT, tmp_path / "imatrix.gguf", context=64)
    if name == "deepseek2":
        assert read_tensors(importance)["blk.1.attn_k_b.weight.in_sum2"].shape == (4, 32)
    path = quantize(source, tmp_path / "q.gguf", "Q8_0", imatrix=importance)
    formats = read_formats(path)
    assert {formats[key] for key in formats if key.endswith(("_b.weight", "_in.weight", "proj.weight"))} == {
        "Q8_0"
    }
    whole = logits_of(path, case.tokens)
    # Weights are off by 2^-8 of their block's largest, which sends a few tokens to other experts.
    assert np.median([error(*rows) for rows in zip(sample(whole), case.stored, strict=True)]) < 2**-4
    assert np.array_equal(logits_of(path, case.tokens, batch_size=5, threads=3), whole)


@pytest.mark.parametrize("name", ["glm4-moe-lite", "granitehybrid-moe", "nemotron_h_moe-wide"])
def test_llama_cpp_gets_the_results_of_transformers(family, name):
    case = family(name)
    assert case.error(llama_cpp_output(case.path, case.tokens)) < 2**-14


@pytest.mark.parametrize(
    ("name", "removed", "changes"),
    [
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "M*M-", "num_hidden_layers": 4}),
        ("granitehybrid", [], OLD_LAYERS | {"time_step_limit": [0.0, float("inf")]}),
        ("lfm2", ["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 130}),
        ("glm4-moe-lite", ["mlp_layer_types"], {"topk_method": "noaux_tc"}),
        (
            "deepseek2",
            ["rope_parameters", "head_dim"],
            {"rope_theta": 500, "scoring_func": "sigmoid", "moe_layer_freq": 1}
            | {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1.0, "mscale_all_dim": 1.0}}
            | {"original_max_position_embeddings": 128},
        ),
    ],
)
def test_configs_as_they_were_published(family, tmp_path, name, removed, changes):
    folder = republished(family(name), tmp_path / "small", removed, changes)
    if "kv_lora_rank" in (folder / "config.json").read_text():  # these come with a draft head
        edit_weights(folder, {"model.layers.2.eh_proj.weight": np.ones(4, np.float32)})
    assert converted(folder, quantize="F32").read_bytes() == family(name).path.read_bytes()


@pytest.mark.parametrize("name", ["deepseek2", "lfm2moe", "nemotron_h_moe"])
def test_tensors_as_transformers_holds_them(family, tmp_path, name):
    case = family(name)
    folder = save(case.model, tmp_path / "small", save_original_format=False)
    np.testing.assert_equal(read_tensors(converted(folder, quantize="F32")), read_tensors(case.path))


@pytest.mark.parametrize(
    ("name", "changes", "fault", "words"),
    [
        ("deepseek2", {"moe_layer_freq": 2}, UnsupportedModelError, "moe_layer_freq"),
        (
            "deepseek2",
            {"rope_scaling": {"type": "yarn", "mscale_all_dim": 1}},
            UnsupportedModelError,
            "mscale",
        ),
        ("deepseek2", {"kv_lora_rank": 2 * 10**9}, ModelFileError, "kv_a_proj_with_mqa.* has the shape"),
        ("deepseek-v2", {"norm_topk_prob": True}, UnsupportedModelError, "norm_topk_prob"),
        ("glm4-moe-lite", {"mlp_layer_types": ["sparse", "dense"]}, UnsupportedModelError, "mlp_layer_types"),
        ("granitehybrid", {"time_step_limit": [0, 1]}, UnsupportedModelError, "time_step_limit"),
        ("granitehybrid", {"mamba_n_groups": 3}, ModelFileError, "groups"),
        ("nemotron_h", {"layers_block_type": ["mamba", "conv"]}, UnsupportedModelError, "conv"),
        ("nemotron_h", {"layers_block_type": None}, ModelFileError, "layers_block_type"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, UnsupportedModelError, "mlp_hidden_act"),
    ],
)
def test_a_config_that_cannot_be_converted_is_named(family, tmp_path, name, changes, fault, words):
    with pytest.raises(fault, match=words):
        converted(republished(family(name), tmp_path / "small", [], changes))


@pytest.mark.parametrize(
    ("name", "key", "value", "words"),
    [
        ("deepseek2", "rope.dimension_count", 48, "dimension_count"),
        ("deepseek2", "attention.kv_lora_rank", 32, "shape"),
        ("lfm2", "shortconv.l_cache", 1, "one tap"),
        ("lfm2", "shortconv.l_cache", 17, "l_cache"),
        ("nemotron_h", "ssm.group_count", 3, "recurrent layers"),
        ("nemotron_h", "ssm.inner_size", 3, "recurrent layers"),
        ("nemotron_h_moe", "moe_latent_size", 64, "shape"),
    ],
)
def test_keys_that_cannot_be_right(family, tmp_path, name, key, value, words):
    with pytest.raises(ModelFileError, match=words):
        Model(rewrite(family(name).path, tmp_path / "m.gguf", keys={f"{name}.{key}": value}))


@pytest.mark.skipif(not CONVERTER, reason="needs LLAMA_CPP_CONVERTER")
@pytest.mark.parametrize(
    ("name", "published"),
    [
        *((name, {}) for name in ["deepseek2", "deepseek-v2", "glm4-moe-lite", "lfm2", "lfm2moe"]),
        *((name, {}) for name in ["nemotron_h", "nemotron_h_moe", "nemotron_h_moe-wide"]),
        ("granitehybrid", OLD_LAYERS),
        ("granitehybrid-moe", OLD_LAYERS),
    ],
)
def test_files_from_llama_cpp(their_file, tmp_path, name, published):  # noqa: F811
    # That converter leaves RoPE out of every Granite with Mamba-2, as the published ones do.
    changes = {"position_embedding_type": "nope"} if name.startswith("granite") else {}
    folder, model = with_known_tokenizer(name, tmp_path / "small", **changes)
    edit(folder / "config.json", **published)
    rows = zip(logits_of(their_file(folder), TOKENS), run(model, TOKENS), strict=True)
    # A router that is close to a tie may send a token to another expert.
    assert np.quantile([error(*pair) for pair in rows], 0.9) < BOUND
