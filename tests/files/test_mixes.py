"""Each tensor gets the format that llama.cpp gives it, and llama.cpp runs the result."""

import ctypes

import gguf
import numpy as np
import pytest
from reference import mean_kl
from tiny_checkpoint import converted, make_checkpoint, read_formats

import llamacore
from llamacore import Context, Model
from llamacore.quantizing.imatrix import write_importance
from llamacore.quantizing.mixes import MIXES, file_type

llama_cpp = pytest.importorskip("llama_cpp")

DENSE = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
EXPERTS = ("attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_down_exps", "ffn_down_shexp")
FUSED_EXPERTS = ("attn_qkv", "ffn_gate_inp_shexp", "ffn_gate_up_exps", "ffn_down_exps", "ffn_down")
RECURRENT = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_beta_alpha", "ssm_out", "attn_v")
PER_LAYER = ("per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm")


def skeleton(
    path, layers, *, kv_heads=8, cols=256, tied=False, roles=DENSE, others=(), experts=0, architecture="llama"
):
    """Quantizing looks only at keys, names and the length of rows, so two rows make a matrix."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(64)
    writer.add_vocab_size(2)
    writer.add_block_count(layers)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(8)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(min(experts, 2))
    names = ["token_embd", *([] if tied else ["output"]), "output_norm", "position_embd", *others]
    names += [f"blk.{layer}.{role}" for layer in reversed(range(layers)) for role in roles]
    for name in names:
        writer.add_tensor(
            f"{name}.weight", np.zeros((experts, 2, cols) if "exps" in name else (2, cols), "f4")
        )
    writer.add_tensor("rope_freqs.weight", np.ones((1, cols), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def peer_formats(source, mix, imatrix=None):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = file_type(mix), 1
    if imatrix:
        params.imatrix = imatrix
    out = source.with_name("theirs.gguf")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), params) == 0
    return read_formats(out)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (1, {}),
        (7, {"kv_heads": 4, "tied": True}),
        (24, {"kv_heads": 2}),
        (30, {"kv_heads": 1, "cols": 96, "tied": True}),
        (2, {"kv_heads": [0, 4], "roles": ("attn_v",)}),
        (9, {"cols": 96}),
        (3, {"cols": 40}),
        (80, {"kv_heads": 1, "roles": ("attn_v",)}),
        (80, {"roles": ("attn_v",)}),
        (80, {"roles": ("attn_v",), "architecture": "qwen2"}),
        (16, {"roles": EXPERTS, "experts": 8}),
        (16, {"roles": EXPERTS, "experts": 4}),
        (8, {"roles": ("attn_qkv", "attn_qkv_gate", "attn_kv_b", "ssm_conv1d")}),
        (9, {"roles": FUSED_EXPERTS, "experts": 16, "kv_heads": 2}),
        (8, {"roles": RECURRENT}),
        (2, {"roles": ("inp_gate", "proj"), "others": PER_LAYER, "tied": True}),
        (2, {"others": (*PER_LAYER, "token_types", "token_embd_norm", "cls", "cls.output")}),
        (3, {"roles": ("attn_qkv", "ssm_ba", "ssm_in"), "others": ("dense_2", "dense_3", "cls.norm")}),
        (32, {"roles": ("attn_qkv", "attn_output", "ffn_down"), "architecture": "falcon"}),
    ],
    ids=str,
)
def test_formats_are_llama_cpps(tmp_path, layers, shape):
    source = skeleton(tmp_path / "source.gguf", layers, **shape)
    for mix in MIXES:
        ours = llamacore.quantize(source, tmp_path / "ours.gguf", mix, threads=1)
        assert read_formats(ours) == peer_formats(source, mix), mix


def test_formats_with_an_imatrix_are_llama_cpps(tmp_path):
    source = skeleton(tmp_path / "source.gguf", 16, roles=("attn_v", "ffn_down"))
    names = [name for name in read_formats(source) if name.startswith("blk.")]
    write_importance(tmp_path / "imatrix", dict.fromkeys(names, (np.ones(256), 1)), "text", 1, 8)
    ones, entry = (ctypes.c_float * 256)(*[1] * 256), llama_cpp.llama_model_imatrix_data
    entries = (entry * (len(names) + 1))(*(entry(name.encode(), ones, 256) for name in names))
    for mix in MIXES[3:]:
        ours = llamacore.quantize(
            source, tmp_path / "ours.gguf", mix, imatrix=tmp_path / "imatrix", threads=1
        )
        assert read_formats(ours) == peer_formats(source, mix, entries), mix


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mixes") / "tiny", hidden_size=256, num_hidden_layers=1)


@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_runs_every_mix(folder, mix):
    path, tokens = converted(folder, quantize=mix), list(range(40))
    peer = llama_cpp.Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(tokens)
    assert peer.metadata["general.file_type"] == str(file_type(mix))
    # The engines differ only in how they round activations. Misread weights give a divergence above 1.
    assert mean_kl(peer.scores[:40], Context(Model(path, threads=1)).eval(tokens, all_logits=True)) < 0.05
