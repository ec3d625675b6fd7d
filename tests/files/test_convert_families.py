"""llama.cpp gets transformers' results from our files, which shows that they follow the common convention."""

import json
import re
import shutil
import struct
import subprocess
import tracemalloc

import numpy as np
import pytest
from families import (
    DECODERS,
    ENCODERS,
    RERANKERS,
    add_sentence_files,
    convert_family,
    make_config,
    run,
    save,
    weights_of,
)
from peer_output import llama_cpp_output
from reference import error
from safetensors.numpy import save_file
from tiny_checkpoint import converted, edit, edit_weights, read_formats, read_keys, read_tensors

from llamacore import Model, ModelFileError, Tokenizer, UnsupportedModelError, convert
from llamacore.quantizing.imatrix import write_importance

WITH_GELU = ("falcon", "gemma", "gpt2", "mpt", "bloom", "bert", "roberta", "xlm", "modern-bert")


def bound(name):
    """llama.cpp looks GELU up in a table of float16, whose two roundings exceed the gap between the tanh
    form and the exact one. Without GELU, only the order of float32 sums differs."""
    return 2**-10 if name.startswith(WITH_GELU) else 1e-5


@pytest.fixture
def copy_of(family, tmp_path):
    return lambda name: shutil.copytree(family(name).folder, tmp_path / "small")


def assert_same_tensors(path, expected_path):
    np.testing.assert_equal(read_tensors(path), read_tensors(expected_path))


def rename(folder, new_name):
    save_file({new_name(name): w for name, w in weights_of(folder).items()}, folder / "model.safetensors")


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize("name", [*DECODERS, "granite4", "granite4-moe", *ENCODERS, *RERANKERS])
def test_llama_cpp_gets_the_results_of_transformers(family, name):
    case = family(name)
    output = "pooled" if name in RERANKERS else "states" if name in ENCODERS else "logits"
    assert error(llama_cpp_output(case.path, case.tokens, output), case.expected) < bound(name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon-7b", {"multi_query": False, "tie_word_embeddings": False, "ffn_hidden_size": 96}),
        ("falcon-40b", {"num_ln_in_parallel_attn": 1}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}),
        ("gemma3", {"sliding_window_pattern": 2, "final_logit_softcapping": 4.0}),
        (
            "qwen35",
            {"layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"]},
        ),
        ("gemma2", {"num_hidden_layers": 46}),  # the depth at which engines take another scale
        ("muse-glimmer", {"num_hidden_layers": 3}),
        ("gpt-oss", {"tie_word_embeddings": True}),
        ("phi3-longrope", {"original_max_position_embeddings": 256}),  # which takes the short factors
    ],
)
def test_other_settings(tmp_path, name, changes):
    case = convert_family(name, tmp_path / "small", **changes)
    assert error(llama_cpp_output(case.path, case.tokens), case.expected) < bound(name)


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "qwen35moe", "gemma4-moe"])
def test_experts_may_be_stacked_or_apart(family, tmp_path, name):
    case = family(name)
    folder = save(case.model, tmp_path / "small", save_original_format=False)
    stacks = {key: w for key, w in weights_of(folder).items() if ".experts." in key}
    assert all(stack.ndim == 3 for stack in stacks.values())
    assert_same_tensors(converted(folder, quantize="F32"), case.path)
    if name == "mixtral":  # transformers saves it as it was published
        assert "model.layers.0.block_sparse_moe.experts.3.w2.weight" in weights_of(case.folder)
        return
    apart = dict.fromkeys(stacks)
    for key, stack in stacks.items():
        stem, _, part = key.rpartition(".")
        parts = ["down_proj"] if part == "down_proj" else ["gate_proj", "up_proj"]
        for expert, matrix in enumerate(stack):
            names = [f"{stem}.{expert}.{part}.weight" for part in parts]
            apart |= dict(zip(names, np.split(matrix, len(parts)), strict=True))
    edit_weights(folder, apart)
    assert_same_tensors(converted(folder, quantize="F32"), case.path)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("gemma3", "gemma3"), ("gemma4", "gemma4"), ("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe")],
)
def test_a_multimodal_checkpoint_gives_its_text_model(family, tmp_path, name, kind, original_format):
    transformers = pytest.importorskip("transformers")
    case = family(name)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "image_size": 28, "head_dim": 8}
    vision |= {"num_key_value_heads": 2, "position_embedding_size": 4}
    text = make_config(name)
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=text.tie_word_embeddings
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(case.model.model.state_dict())
    model.lm_head.load_state_dict(case.model.lm_head.state_dict())
    folder = save(model, tmp_path / "small", save_original_format=original_format)
    assert any("vis" in key for key in weights_of(folder))
    assert converted(folder, quantize="F32").read_bytes() == case.path.read_bytes()


@pytest.mark.parametrize(
    ("name", "removed", "changes"),
    [
        (
            "gemma3",
            ("rope_parameters", "layer_types", "tie_word_embeddings"),
            {
                "rope_theta": 2000,
                "rope_local_base_freq": 100,
                "rope_scaling": {"type": "linear", "factor": 4},
            },
        ),
        ("gemma4-moe", ("per_layer_config",), {"global_head_dim": 64, "num_global_key_value_heads": 1}),
        ("qwen3moe", ("num_local_experts", "rope_parameters"), {"num_experts": 6, "rope_theta": 500}),
        ("bloom", ("hidden_size", "n_head"), {"n_embed": 96, "num_attention_heads": 6}),
        (
            "gpt-oss",
            ("rope_parameters",),
            {
                "rope_theta": 500,
                "rope_scaling": {"rope_type": "yarn", "factor": 4}
                | {"original_max_position_embeddings": 128},
            },
        ),
    ],
)
def test_configs_as_they_were_published(family, copy_of, name, removed, changes):
    folder = copy_of(name)
    edit_config(folder, *removed, **changes)
    assert converted(folder, quantize="F32").read_bytes() == family(name).path.read_bytes()


@pytest.mark.parametrize(
    ("name", "new_name", "extra"),
    [
        ("gpt2", lambda key: key.removeprefix("transformer."), "h.0.attn.bias"),
        ("bloom", lambda key: key.removeprefix("transformer."), None),
        ("gemma3", lambda key: f"language_model.{key}", "vision_tower.weight"),
        ("gemma4", str, "model.layers.4.self_attn.k_proj.weight"),
        ("qwen35", str, "mtp.fc.weight"),
        ("bert", lambda key: "bert." + key.replace("Norm.weight", "Norm.gamma"), "cls.predictions.bias"),
    ],
)
def test_tensor_names_as_they_were_published(family, copy_of, name, new_name, extra):
    folder = copy_of(name)
    rename(folder, new_name)
    edit_weights(folder, {extra: np.ones(4, np.float32)} if extra else {})
    assert converted(folder, quantize="F32").read_bytes() == family(name).path.read_bytes()


@pytest.mark.parametrize("mix", ["F16", "Q4_0"])
def test_mxfp4_experts_stay_as_they_are(family, copy_of, mix):
    case, path = family("gpt-oss-mxfp4"), converted(copy_of("gpt-oss-mxfp4"), quantize=mix)
    packed = {name for name, format in read_formats(path).items() if format == "MXFP4"}
    assert packed == {f"blk.{i}.ffn_{role}_exps.weight" for i in (0, 1) for role in ("gate", "up", "down")}
    tensors, decoded = read_tensors(path), read_tensors(case.path)
    assert all(np.array_equal(tensors[name], decoded[name]) for name in packed)
    assert np.isfinite(llama_cpp_output(path, case.tokens)).all()


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "gemma4-moe", "gpt-oss", "gpt2", "bert-cross"])
def test_quantized_files_run_in_llama_cpp(family, copy_of, name):
    case, path = family(name), converted(copy_of(name), quantize="Q8_0")
    formats = read_formats(path)
    assert all(formats[key] == "Q8_0" for key in formats if key.endswith(("_exps.weight", "ffn_up.weight")))
    actual = llama_cpp_output(path, case.tokens, "logits" if name in DECODERS else "pooled")
    # Eight bits cost about 1% in each matrix. The median passes over tokens that go to another expert.
    assert np.median(np.abs(actual - case.expected)) < 0.05


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs on PATH")
def test_llama_cpp_reads_an_imatrix_of_experts(family, tmp_path):
    """Ours has the effect of a legacy file with the same means, and 1 for experts that nothing reached."""
    name, means = "blk.0.ffn_up_exps.weight", np.ones((4, 64), "<f4")
    means[[0, 2]] = np.random.default_rng(0).lognormal(0, 2, (2, 64))
    sums = {f"{name}#{expert}": (4 * means[expert], 4, np.zeros(64)) for expert in (0, 2)}
    write_importance(tmp_path / "ours", sums, "text", 1, 4, experts=4)
    entry = struct.pack(f"<ii{len(name)}sii", 1, len(name), name.encode(), 1, means.size)
    (tmp_path / "legacy").write_bytes(entry + means.tobytes())

    def quantized(*options):
        command = ["llama-quantize", *options, family("mixtral").path, "out.gguf", "Q4_0", "1"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return read_tensors(tmp_path / "out.gguf")[name].tobytes()

    assert quantized("--imatrix", "ours") == quantized("--imatrix", "legacy") != quantized()


def test_mpt_with_biases_and_learned_positions_is_gpt2(family, copy_of):
    """transformers' MPT has neither, though the publisher's has."""
    case, folder = family("gpt2"), copy_of("gpt2")
    names = {".h.": ".blocks.", "ln_": "norm_", "c_attn": "Wqkv", "attn.c_proj": "attn.out_proj"}
    names |= {"mlp.c_fc": "ffn.up_proj", "mlp.c_proj": "ffn.down_proj"}
    edit_weights(folder, {key: w.T.copy() for key, w in weights_of(folder).items() if ".h." in key})
    rename(folder, lambda key: re.sub("|".join(map(re.escape, names)), lambda old: names[old[0]], key))
    sizes = {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": 512}
    edit_config(folder, model_type="mpt", no_bias=False, attn_config={"alibi": False}, **sizes)
    assert error(llama_cpp_output(converted(folder, quantize="F32"), case.tokens), case.expected) < bound(
        "mpt"
    )


def test_a_stack_of_experts_is_converted_in_pieces(copy_of):
    folder, experts, inner = copy_of("gpt-oss"), 6, 2**13
    edit_config(folder, intermediate_size=inner)
    shapes = {"gate_up_proj": (64, 2 * inner), "gate_up_proj_bias": (2 * inner,), "down_proj": (inner, 64)}
    stacks = {
        f"model.layers.{layer}.mlp.experts.{name}": np.ones((experts, *shape), np.float16)
        for layer in (0, 1)
        for name, shape in shapes.items()
    }
    edit_weights(folder, stacks)
    tracemalloc.start()
    try:
        converted(folder)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < experts * inner * 64 * 4  # one of its three stacks in float32


def test_the_exact_gelu_is_marked(family):
    for name, exact in {"falcon-7b": True, "mpt": True, "bert": True, "gpt2": False, "gemma3": False}.items():
        keys = read_keys(family(name).path)
        assert keys.get(f"{keys['general.architecture']}.gelu_exact", False) == exact


def test_a_sliding_window_keeps_the_context_length(copy_of):
    folder = copy_of("qwen2")
    edit_config(folder, "layer_types", sliding_window=100, max_window_layers=1)
    assert "qwen2.attention.sliding_window" not in read_keys(converted(folder))
    edit_config(folder, use_sliding_window=True)
    keys = read_keys(converted(folder))
    assert (keys["qwen2.context_length"], keys["qwen2.attention.sliding_window"]) == (512, 100)
    assert keys["qwen2.attention.sliding_window_pattern"] == [False, True]


@pytest.mark.parametrize(
    ("mode", "pool"),
    [("mean_tokens", lambda x: x.mean(0)), ("cls_token", lambda x: x[0]), ("lasttoken", lambda x: x[-1])],
)
def test_sentence_transformers_pooling(family, copy_of, mode, pool):
    case, folder = family("bert"), copy_of("bert")
    add_sentence_files(folder, mode)
    path = converted(folder, quantize="F32")
    assert error(llama_cpp_output(path, case.tokens, "pooled"), pool(case.expected)) < bound("bert")
    keys = read_keys(path)
    assert keys["bert.context_length"] == 512


def test_a_folder_that_sentence_transformers_saves(copy_of, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    folder = copy_of("bert")
    add_sentence_files(folder)
    prompts = {"query": "ask: ", "document": ""}
    model = library.SentenceTransformer(
        str(folder), device="cpu", prompts=prompts, default_prompt_name="query", truncate_dim=8
    )
    model.max_seq_length = 100
    model.set_pooling_include_prompt(False)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    keys = read_keys(converted(tmp_path / "saved"))
    assert keys["bert.pooling_type"] == 1
    own = {
        key.removeprefix("llamacore.embedding."): keys[key] for key in keys if key.startswith("llamacore.")
    }
    assert dict(zip(own.pop("prompt_names"), own.pop("prompts"), strict=True)) == prompts
    assert own == {
        "max_length": 100,
        "default_prompt_name": "query",
        "include_prompt": False,
        "dimensions": 8,
    }
    texts = ["the weather", "the thin threads " * 60]
    ours = Model(tmp_path / "saved", quantize="F32").embed(texts, truncate=True)
    assert error(ours, model.encode(texts, normalize_embeddings=True)) < 2**-9


def test_a_decoder_for_embeddings_needs_no_output_matrix(family, copy_of):
    case, folder = family("qwen2"), copy_of("qwen2")
    edit_weights(folder, {"lm_head.weight": None})
    rename(folder, lambda key: key.removeprefix("model."))
    with pytest.raises(ModelFileError, match=r"lm_head\.weight .* is missing"):
        converted(folder)
    add_sentence_files(folder, "lasttoken")
    pooled = llama_cpp_output(converted(folder, quantize="F32"), case.tokens, "pooled")
    assert error(pooled, run(case.model.model, case.tokens)[-1]) < bound("qwen2")


def test_pooling_that_gguf_lacks_is_refused(copy_of):
    folder = copy_of("bert")
    add_sentence_files(folder, "max_tokens")
    with pytest.raises(UnsupportedModelError, match="max_tokens"):
        converted(folder)
    add_sentence_files(folder, modules=("Transformer", "Pooling", "Dense"))
    with pytest.raises(UnsupportedModelError, match="Dense"):
        converted(folder)
    add_sentence_files(folder)
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    with pytest.raises(UnsupportedModelError, match="do_lower_case"):
        converted(folder)
    (folder / "1_Pooling" / "config.json").unlink()
    with pytest.raises(ModelFileError, match="1_Pooling"):
        converted(folder)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("falcon-7b", {"alibi": True}, "alibi"),
        ("falcon-7b", {"parallel_attn": False}, "parallel_attn"),
        ("qwen2", {"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen35", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("qwen35", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"layer_types": None, "num_hidden_layers": 10**9}, "at most 512"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("mistral3", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        ("nomic-bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("modern-bert", {"rope_scaling": {"rope_type": "yarn"}}, "scales RoPE"),
        ("muse-glimmer", {"text_config": {"post_norm_eps": 1e-5}}, "post_norm_eps"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "sliding layers"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "relu"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert-cross", {"architectures": ["BertForTokenClassification"]}, "no place for: classifier"),
        ("mixtral", {"num_hidden_layers": 1}, r"no place for: model\.layers\.1\."),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(copy_of, name, changes, words):
    folder = copy_of(name)
    edit_config(folder, **changes)
    with pytest.raises(UnsupportedModelError, match=words):
        converted(folder)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 10**9}, r"gate\.weight .* has the shape"),
        ("qwen35", {"linear_num_value_heads": 2 * 10**9}, "in_proj_qkv.* has the shape"),
        ("qwen35", {"layer_types": ["full_attention"]}, "layer_types"),
        ("phi3-longrope", {"rope_parameters": {"type": "su", "long_factor": [1]}}, "long_factor"),
        ("gemma3", {"query_pre_attn_scalar": 0}, "config.json is damaged"),
        ("falcon-40b", {"num_kv_heads": 4}, "key heads"),
        ("roberta", {"pad_token_id": 600}, "pad_token_id"),
    ],
)
def test_a_config_that_contradicts_itself_is_named(copy_of, name, changes, words):
    folder = copy_of(name)
    edit_config(folder, **changes)
    with pytest.raises(ModelFileError, match=words):
        converted(folder)


@pytest.mark.parametrize(
    ("repo", "auto"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    ],
)
def test_published_encoders(tmp_path, repo, auto):
    transformers = pytest.importorskip("transformers")
    path = convert(repo, tmp_path / "model.gguf", quantize="F32")
    text = "Berlin has 3.5 million inhabitants, and unbelievably many cafés."
    tokens = Tokenizer.load(path).encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(repo)(text)["input_ids"]
    expected = run(getattr(transformers, auto).from_pretrained(repo), tokens)
    expected = expected.mean(0) if auto == "AutoModel" else expected
    assert error(llama_cpp_output(path, tokens, "pooled"), expected) < 2**-8  # six layers, sharper weights
