"""A checkpoint's rotary embedding settings, as GGUF keys and tensors."""

import math

import gguf
import numpy as np

from llamacore.errors import UnsupportedModelError
from llamacore.files.container import Tensor
from llamacore.files.folder import CONFIG, Json, count, number


def add_rope(header: gguf.GGUFWriter, config: Json, head_size: int, context: int) -> list[Tensor]:
    """Add the keys, and return the tensors that the scaling needs."""
    # Before version 5, transformers kept the scaling in rope_scaling and the base beside it.
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedModelError(f"{CONFIG} has rope_parameters by layer type, which are not supported")
    _require(rope, partial_rotary_factor=1)
    base = number(rope, "rope_theta", 10000)
    if base <= 1:
        raise ValueError(f"rope_theta is {base}, not above 1")
    header.add_rope_freq_base(base)
    header.add_rope_dimension_count(head_size)

    original = "original_max_position_embeddings"
    trained = count(config, original, count(rope, original, context))
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "linear":
            header.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            header.add_rope_scaling_factor(number(rope, "factor"))
        case "yarn":
            _add_yarn(header, rope, trained, context)
        case "llama3":
            return [_llama3_divisors(rope, base, head_size, trained)]
        case kind:
            raise UnsupportedModelError(
                f"{CONFIG} asks for {kind!r} RoPE scaling; llamacore converts linear, yarn and llama3"
            )
    return []


def _add_yarn(header: gguf.GGUFWriter, rope: Json, trained: int, context: int) -> None:
    _require(rope, beta_fast=32, beta_slow=1, truncate=True)
    factor = number(rope, "factor", context / trained)
    header.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    header.add_rope_scaling_factor(factor)
    header.add_rope_scaling_orig_ctx_len(trained)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    wanted = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = magnitude(number(rope, "mscale")) / magnitude(number(rope, "mscale_all_dim"))
    # Engines apply magnitude(1) themselves, so the key holds only what goes beyond it.
    extra = number(rope, "attention_factor", wanted) / magnitude(1)
    if extra != 1:
        header.add_rope_scaling_attn_factors(extra)


def _llama3_divisors(rope: Json, base: float, head_size: int, trained: int) -> Tensor:
    """Pairs that turn often in the trained length keep their speed; slow ones are divided by the factor."""
    turns = trained * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    bounds = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    divisors = (1 / np.interp(turns, bounds, (1 / number(rope, "factor"), 1))).astype(np.float32)
    return Tensor("rope_freqs.weight", divisors.shape, lambda: [divisors], f"The RoPE scaling in {CONFIG}")


def _require(rope: Json, **only: object) -> None:
    for key, value in only.items():
        if rope.get(key) not in (None, value):
            raise UnsupportedModelError(
                f"{CONFIG} sets the RoPE parameter {key} to {rope[key]!r}; GGUF engines use only {value!r}"
            )
