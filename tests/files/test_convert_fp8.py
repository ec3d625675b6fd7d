"""Checkpoints in FP8, as those of Ministral 3, MiniMax M2 and DeepSeek V3 are published."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from families import weights_of
from safetensors.numpy import save_file
from tiny_checkpoint import converted, edit, read_tensors

from llamacore import ModelFileError, UnsupportedModelError

FP8 = ml_dtypes.float8_e4m3fn


def write_pair(source, folder, block):
    """A checkpoint whose layers are in FP8, and one in F32 with the values that those stand for."""
    rng, coded, plain = np.random.default_rng(0), weights_of(source), weights_of(source)
    for name, weight in weights_of(source).items():
        if weight.ndim != 2 or "layers." not in name or name.endswith("gate.weight"):
            continue
        tall, wide = block or weight.shape
        scales = np.float32(rng.uniform(0.001, 0.01, (-(-len(weight) // tall), -(-weight.shape[1] // wide))))
        each = np.kron(scales, np.ones((tall, wide), np.float32))[: len(weight), : weight.shape[1]]
        coded[name] = (weight / each).clip(-448, 448).astype(FP8)
        plain[name] = np.float32(coded[name]) * each
        coded[f"{name}_scale_inv"] = scales if block else scales.reshape(())
        if not block:
            coded[name.replace(".weight", ".activation_scale")] = np.ones((), np.float32)
    for name, weights in (("fp8", coded), ("plain", plain)):
        save_file(
            weights, shutil.copytree(source, folder / name) / "model.safetensors", metadata={"format": "pt"}
        )
    scheme = {"weight_block_size": block, "activation_scheme": "dynamic" if block else "static"}
    edit(folder / "fp8" / "config.json", quantization_config={"quant_method": "fp8"} | scheme)
    return folder / "fp8", folder / "plain"


@pytest.mark.parametrize(
    ("name", "block"), [("mistral3", None), ("minimax-m2", [16, 32]), ("qwen3next", [24, 48])]
)
def test_the_weights_are_the_codes_times_their_scales(family, tmp_path, name, block):
    fp8, plain = (
        read_tensors(converted(each, quantize="F32"))
        for each in write_pair(family(name).folder, tmp_path, block)
    )
    np.testing.assert_equal(fp8, plain)


@pytest.mark.parametrize("block", [None, [16, 32]], ids=str)
def test_transformers_reads_the_same_weights(family, tmp_path, block):
    pytest.importorskip("torch")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    from safetensors.torch import load_file

    coded, plain = write_pair(family("mistral3").folder, tmp_path, block)
    name, tensors = "model.layers.0.mlp.up_proj.weight", load_file(coded / "model.safetensors")
    scales = tensors[f"{name}_scale_inv"]
    theirs = fp8._dequantize_fp8_weight(tensors[name], scales, block, scales.dtype)
    assert np.array_equal(theirs.numpy(), weights_of(plain)[name])


@pytest.mark.parametrize(
    ("block", "words"),
    [([32, 32], "_scale_inv .* has the shape"), (None, "has the shape"), ([0, 1], "block_size")],
    ids=str,
)
def test_scales_that_do_not_fit_the_config_are_named(family, tmp_path, block, words):
    folder, _ = write_pair(family("mistral3").folder, tmp_path, [16, 32])
    edit(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    with pytest.raises(ModelFileError, match=words):
        converted(folder)


def test_codes_without_scales_are_refused(family, tmp_path):
    folder = shutil.copytree(family("mistral3").folder, tmp_path / "small")
    weights, name = weights_of(folder), "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].astype(FP8)}, folder / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match="F8_E4M3"):
        converted(folder)
