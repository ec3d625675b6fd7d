"""GGUF files with the shapes of published models and random weights, written at disk speed."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from llamacore import kernels
from llamacore.conversion.families import FAMILIES
from llamacore.conversion.weights import Weight
from llamacore.formats.writer import Tensor, write_gguf
from llamacore.quantizing.mixes import (
    EMBEDDINGS,
    FORMATS,
    MIXES,
    choose_formats,
    file_type,
    head_of,
    is_matrix,
)

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from blocks import block_values, kind, random_blocks
from vocabularies import bpe

GGMLQuantizationType._member_map_.setdefault("Q2_0", kind("Q2_0"))  # gguf lacks it, and the writer asks there


def _config(kind: str, vocab: int, layers: int, width: int, inner: int, heads: int, **more: object) -> dict:
    sizes = {"vocab_size": vocab, "num_hidden_layers": layers, "hidden_size": width}
    return {"model_type": kind, **sizes, "intermediate_size": inner, "num_attention_heads": heads, **more}


_QWEN = {"head_dim": 128, "rope_theta": 1e6}
_EXPERTS = {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_TIED = {"tie_word_embeddings": True}
_GRANITE = {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "num_key_value_heads": 4}
_GRANITE |= {"mamba_n_heads": 48, "mamba_d_state": 128, "shared_intermediate_size": 4096, "num_experts": 0}
SHAPES = {
    "7B": _config("llama", 32000, 32, 4096, 11008, 32, max_position_embeddings=4096, rms_norm_eps=1e-5),
    "smol-135M": _config(
        "llama",
        49152,
        30,
        576,
        1536,
        9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        **_TIED,
    ),
    "smol-1.7B": _config(
        "llama", 49152, 24, 2048, 8192, 32, max_position_embeddings=8192, rms_norm_eps=1e-5, **_TIED
    ),
    "qwen3-1.7B": _config("qwen3", 151936, 28, 2048, 6144, 16, num_key_value_heads=8, **_QWEN, **_TIED),
    "qwen3-8B": _config("qwen3", 151936, 36, 4096, 12288, 32, num_key_value_heads=8, **_QWEN),
    "qwen3moe-30B": _config("qwen3_moe", 151936, 48, 2048, 6144, 32, **_QWEN, **_EXPERTS),
    # Qwen3-30B-A3B with 7 of its 48 layers
    "qwen3moe-5B": _config("qwen3_moe", 151936, 7, 2048, 6144, 32, **_QWEN, **_EXPERTS),
    "qwen35-2B": _config(
        "qwen3_5", 248320, 24, 2048, 6144, 8, num_key_value_heads=2, linear_num_value_heads=16, **_TIED
    ),
    "qwen35-9B": _config(
        "qwen3_5", 248320, 32, 4096, 12288, 16, num_key_value_heads=4, linear_num_value_heads=32
    ),
    "gemma3-1B": _config("gemma3", 262144, 26, 1152, 6912, 4, num_key_value_heads=1, sliding_window=512),
    "gemma3-4B": _config("gemma3", 262208, 34, 2560, 10240, 8, sliding_window=1024),
    # GLM-4.7-Flash with 6 of its 47 layers
    "glm-flash-4B": _config(
        "glm4_moe_lite", 154880, 6, 2048, 10240, 20, n_routed_experts=64, moe_intermediate_size=1536
    ),
    "granite-h-1B": _config("granitemoehybrid", 100352, 40, 1536, 4096, 12, **_GRANITE, **_TIED),
    "lfm2-1.2B": _config("lfm2", 65536, 16, 2048, 12288, 32, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
}

_POOL_BLOCKS = 16411  # of 256 weights; a prime, so that the rows of a matrix differ


class _AnyWeights:
    """Stands in for a checkpoint, so that the converter lists a family's tensors."""

    def __init__(self) -> None:
        self.unused: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name.endswith("experts.gate_up_proj")

    def take(self, name: str, shape: tuple[int, ...], dtypes: object, reshape: tuple[int, ...]) -> Weight:
        return Weight(
            name, reshape or shape, lambda _, rows: np.zeros((len(rows), *shape[-2:][1:]), np.float32)
        )


def write_random(
    path: Path, shape: str, mix: str = "Q4_K_M", *, pure: bool = False, vocabulary: bool = False
) -> None:
    """One of `SHAPES`, with each matrix in the format that `mix` gives it.

    With `pure`, or if it is no mix that llamacore writes, `mix` is the format of every matrix but the head.
    With `vocabulary`, the tokens have made-up texts, so that the model can generate.
    """
    family = FAMILIES[SHAPES[shape]["model_type"]](SHAPES[shape])
    family.header.add_name(shape)
    family.header.add_tokenizer_model("none")
    keys, tensors = family.header.kv_data[0], family.tensors(_AnyWeights())
    matrices = list(filter(is_matrix, tensors))
    if pure or mix not in MIXES:
        formats = {t.name: "IQ4_NL" if t.shape[-1] % block_values(mix) else mix for t in matrices}
        formats[head_of(matrices)] = "Q8_0" if SHAPES[shape]["hidden_size"] % 256 else "Q6_K"
    else:
        family.header.add_file_type(file_type(mix))
        plain = {key: value.value for key, value in keys.items()}
        formats = choose_formats(mix, plain, matrices, calibrated=False)
    rng, filled = np.random.default_rng(0), []
    for tensor in tensors:
        tensor = replace(tensor, format=formats.get(tensor.name, "F32"))
        # Large embeddings keep the tokens apart through the layers, so that they go to different experts.
        spread = 1.0 if tensor.name == EMBEDDINGS != head_of(tensors) else 0.02
        filled.append(replace(tensor, chunks=partial(_chunks, tensor, spread, rng.integers(_POOL_BLOCKS))))
    if vocabulary:
        for key, value in bpe(
            ["a b"], normal=[f"t{i}" for i in range(257, SHAPES[shape]["vocab_size"])]
        ).items():
            keys[key] = GGUFValue(
                value, GGUFValueType.get_type(list(value) if isinstance(value, tuple) else value)
            )
    write_gguf(path, keys, filled)


def _chunks(tensor: Tensor, spread: float, first_block: int) -> Iterator[np.ndarray]:
    if len(tensor.shape) == 1 or tensor.name.endswith(("ssm_a", "ssm_d", "norm.weight")):
        yield np.full(tensor.shape, -0.05 if tensor.name.endswith("ssm_a") else 1, np.float32)
        return
    pool = _pool(tensor.format, 0.5 if tensor.name.endswith(("conv1d.weight", "conv.weight")) else spread)
    run, left = pool[first_block:].ravel(), tensor.nbytes
    while left > 0:
        yield run[:left]
        run, left = pool.ravel(), left - len(run)


@cache
def _pool(format: str, spread: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    if format not in FORMATS:  # which llamacore cannot quantize to
        return random_blocks(rng, format, _POOL_BLOCKS, 256, spread)
    weights = rng.standard_normal((_POOL_BLOCKS, 256), np.float32) * spread
    return kernels.quantize(weights, format).view(np.uint8)
