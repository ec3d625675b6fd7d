"""A checkpoint's RoPE settings, as GGUF keys and tensors."""

import math
from collections.abc import Collection

import numpy as np

from llamacore.conversion.families.family import Family
from llamacore.conversion.folder import CONFIG, Json, count, number
from llamacore.errors import UnsupportedModelError
from llamacore.formats.writer import Rows, Tensor

_ORIGINAL = "original_max_position_embeddings"
_UNROTATED = 1e30  # a divisor that takes a frequency to zero


def rope_of(config: Json) -> Json:
    """The RoPE parameters of a model whose layers all have the same."""
    # Before version 5, transformers kept the scaling in rope_scaling and the base beside it.
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedModelError(f"{CONFIG} has rope_parameters by layer type, which are not supported")
    return rope


def kind_of(rope: Json) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def base_of(rope: Json) -> float:
    base = number(rope, "rope_theta", 10000)
    if base <= 1:
        raise ValueError(f"rope_theta is {base}, not above 1")
    return base


def rotated_size(rope: Json, head_size: int) -> int:
    """How many dimensions of a head RoPE rotates."""
    size = int(head_size * number(rope, "partial_rotary_factor", 1))
    if not 0 < size <= head_size or size % 2:
        raise ValueError(f"partial_rotary_factor rotates {size} of the {head_size} values of a head")
    return size


def add_rope(
    family: Family,
    rope: Json,
    head_size: int,
    scalings: Collection[str] = ("linear", "yarn"),
    *,
    partial: bool = False,
) -> None:
    """Give the family its keys, and the tensors that the scaling needs."""
    kind, base = kind_of(rope), base_of(rope)
    if kind not in ("default", *scalings):
        raise family.unsupported(f"asks for {kind!r} RoPE scaling", f"has only {', '.join(scalings)}")
    if not partial and kind != "proportional":
        family.require(rope, "partial_rotary_factor", 1)
    size = rotated_size(rope, head_size) if partial else head_size
    family.keys |= {"rope.freq_base": base, "rope.dimension_count": size}

    trained = count(family.config, _ORIGINAL, count(rope, _ORIGINAL, family.context))
    match kind:
        case "linear":
            family.keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": number(rope, "factor")}
        case "yarn":
            _add_yarn(family, rope, trained)
        case "longrope":
            _add_longrope(family, rope, size, trained)
        case "llama3":
            _add_divisors(family, "rope_freqs", _llama3_divisors(rope, base, size, trained))
        case "proportional":  # the pairs of the lowest frequencies are not rotated
            rotated = np.arange(size // 2) < number(rope, "partial_rotary_factor", 1) * size // 2
            _add_divisors(family, "rope_freqs", np.where(rotated, number(rope, "factor", 1), _UNROTATED))


def add_mrope(family: Family, head_size: int, sections: list[int], *, partial: bool = False) -> None:
    """M-RoPE divides the pairs among an image's time, rows and columns. In text the three are alike."""
    rope = rope_of(family.config)
    if kind_of(rope) == "mrope":  # the first checkpoints' name for no scaling
        rope |= {"rope_type": "default"}
    add_rope(family, rope, head_size, partial=partial)
    stated = rope.get("mrope_section") or sections
    if len(stated) != 3 or not all(type(each) is int and 0 <= each <= 1024 for each in stated):
        raise ValueError(f"mrope_section is {stated!r}, not three numbers of pairs")
    family.keys["rope.dimension_sections"] = [*stated, 0]


def _add_yarn(family: Family, rope: Json, trained: int) -> None:
    factor = number(rope, "factor", family.context / trained)
    family.keys |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": trained,
    }
    for key, usual in (("beta_fast", 32), ("beta_slow", 1)):
        if rope.get(key) and rope[key] != usual:
            family.keys[f"rope.scaling.yarn_{key}"] = number(rope, key)
    if (truncates := bool(rope.get("truncate", True))) != family.yarn_truncates:
        family.keys["rope.scaling.yarn_truncate"] = truncates

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    wanted = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = magnitude(number(rope, "mscale")) / magnitude(number(rope, "mscale_all_dim"))
    # Engines apply magnitude(1) themselves, so the key holds only what goes beyond it.
    extra = number(rope, "attention_factor", wanted) / magnitude(1)
    if extra != 1:
        family.keys["rope.scaling.attn_factor"] = extra


def _add_longrope(family: Family, rope: Json, size: int, trained: int) -> None:
    factor = max(1, number(rope, "factor", family.context / trained))
    usual = math.sqrt(1 + math.log(factor) / math.log(trained))
    family.keys |= {
        "rope.scaling.original_context_length": trained,
        "rope.scaling.attn_factor": number(rope, "attention_factor", usual),
    }
    for length in ("long", "short"):
        divisors = np.array(rope[f"{length}_factor"], np.float64)
        if divisors.shape != (size // 2,):
            raise ValueError(f"{length}_factor is not a list of {size // 2} numbers")
        _add_divisors(family, f"rope_factors_{length}", divisors)


def _llama3_divisors(rope: Json, base: float, head_size: int, trained: int) -> Rows:
    """High frequencies are kept, low ones are divided by the factor, and those between are blended."""
    periods = trained * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    bounds = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    return np.asarray(1 / np.interp(periods, bounds, (1 / number(rope, "factor"), 1)))


def _add_divisors(family: Family, name: str, divisors: Rows) -> None:
    if not ((divisors > 0) & (divisors < 3e38)).all():
        raise ValueError("the factors of the RoPE scaling are not all positive and finite")
    values = divisors.astype(np.float32)
    origin = f"The RoPE scaling in {CONFIG}"
    family.constants.append(Tensor(f"{name}.weight", values.shape, lambda: [values], origin))
