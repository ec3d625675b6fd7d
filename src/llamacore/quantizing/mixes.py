"""Mixes: which format each tensor of a file gets. The names and the rules are llama.cpp's."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from llamacore.formats.writer import Tensor

FLOATS = ("F32", "F16", "BF16")
_CURVED = ("IQ4_NL", "IQ4_XS")
FORMATS = (*FLOATS, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", *_CURVED)
MIXES = (
    *(*FLOATS, "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *(*_CURVED, "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_SHORTER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
_VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")
# Small matrices that are sensitive, or that engines read as plain floats.
_LEFT_ALONE = re.compile(
    r"_norm\.|ffn_gate_inp\.|position_embd|token_types|ssm_conv1d|shortconv\.conv\.|per_layer_model_proj"
    r"|altup|laurel|attn_rel_b\.|time_mix_(first|[wavg][012]|decay_w[12]|lerp_fused)\."
)


def find_mix(name: str) -> str:
    """The full name of the mix `name`, which may be in either case."""
    if not isinstance(name, str):
        raise TypeError(f"A mix is given by its name, such as 'Q4_K_M', not as {name!r}")
    mix = _ALIASES.get(name.upper(), name.upper())
    if mix not in MIXES:
        raise ValueError(f"llamacore cannot write the mix {name!r}; choose one of {', '.join(MIXES)}")
    return mix


def file_type(mix: str) -> int:
    return int(LlamaFileType["ALL_F32" if mix == "F32" else f"MOSTLY_{mix}"])


def is_matrix(tensor: Tensor) -> bool:
    """Whether a mix decides the tensor's format. The others stay as they are."""
    integers = tensor.format in ("I8", "I16", "I32", "I64")
    weight = tensor.name.endswith(".weight") and not _LEFT_ALONE.search(tensor.name)
    return weight and not integers and math.prod(tensor.shape[:-1]) > 1


def fits(tensor: Tensor, format: str) -> bool:
    return tensor.shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[format]][0] == 0


def layer_of(name: str) -> int:
    """The layer that a tensor belongs to, or -1."""
    found = re.match(r"blk\.([0-9]{1,9})\.", name)
    return int(found[1]) if found else -1


def head_of(tensors: Sequence[Tensor]) -> str:
    """The name of the matrix that gives the logits."""
    return HEAD if any(tensor.name == HEAD for tensor in tensors) else EMBEDDINGS


def setting(keys: Mapping[str, Any], name: str, default: int) -> int:
    """One of the architecture's counts. Of a list by layer, the first."""
    value = keys.get(f"{keys.get('general.architecture')}.{name}")
    value = value[0] if isinstance(value, tuple) and value else value
    return value if isinstance(value, int) else default


def choose_formats(
    mix: str, keys: Mapping[str, Any], matrices: Sequence[Tensor], *, calibrated: bool
) -> dict[str, str]:
    """The format of each matrix, by name. `calibrated` says that there is an imatrix."""
    if mix in FLOATS:
        return {tensor.name: mix for tensor in matrices}
    heads = setting(keys, "attention.head_count", 1)
    kv_heads = setting(keys, "attention.head_count_kv", heads)  # 0 if the first layer is recurrent
    rules = _Rules(
        mix,
        architecture=str(keys.get("general.architecture")),
        layers=setting(keys, "block_count", 0),
        sharing=heads // kv_heads if kv_heads else 0,
        eight_experts=setting(keys, "expert_count", 0) == 8,
        calibrated=calibrated,
    )
    head = head_of(matrices)
    values = sorted((t.name for t in matrices if _role(t.name) in _VALUES), key=lambda n: (layer_of(n), n))
    formats = {}
    for tensor in matrices:
        name, role = tensor.name, _role(tensor.name)
        if name == head or (head == EMBEDDINGS and role == "per_layer_token_embd"):
            format = "Q8_0" if mix == "Q8_0" or rules.falcon else "Q6_K"
        elif rules.eight_experts and role in ("attn_k", *_VALUES):  # a tiny share of such a model
            format = "Q8_0"
        elif role in _VALUES:
            format = rules.value(values.index(name), len(values))
        elif role.startswith("ffn_down"):
            format = rules.down(layer_of(name))
        else:
            format = rules.attention_output() if role == "attn_output" else rules.base
        formats[name] = next(
            f for f in (format, _SHORTER_BLOCKS.get(format, "F16"), "F16") if fits(tensor, f)
        )
    return formats


def _role(name: str) -> str:
    return name.split(".")[-2]


def _favoured(index: int, count: int) -> bool:
    """The first and last eighths, and every third one between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


@dataclass(frozen=True)
class _Rules:
    """Where a mix spends more bits than its base format has."""

    mix: str
    architecture: str
    layers: int
    sharing: int  # query heads for each key head
    eight_experts: bool
    calibrated: bool

    @property
    def base(self) -> str:
        return self.mix if self.mix in _CURVED else self.mix[:4]

    @property
    def falcon(self) -> bool:
        return self.architecture == "falcon"

    def value(self, index: int, count: int) -> str:
        format = {
            "Q2_K": "Q4_K" if self.sharing >= 4 else "Q3_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if index < 4 else "Q4_K",
            "Q4_K_M": "Q6_K" if _favoured(index, count) else "Q4_K",
            "Q5_K_M": "Q6_K" if _favoured(index, count) else "Q5_K",
            **dict.fromkeys(_CURVED, "Q5_K" if self.sharing >= 4 else self.base),
        }.get(self.mix, self.base)
        # llama.cpp knows a 70B model by its depth. A llama that deep with no shared heads is the 65B.
        family = self.architecture in ("qwen2", "deci", "olmo") or (
            self.architecture == "llama" and self.sharing > 1
        )
        return "Q5_K" if family and self.layers == 80 and format in ("Q3_K", "Q4_K") else format

    def down(self, layer: int) -> str:
        earliest, early = layer < self.layers // 16, layer < self.layers // 8
        favoured = _favoured(layer, self.layers)
        formats = {
            "Q4_0": "Q4_1" if self.calibrated and early else "Q4_0",
            "Q5_0": "Q5_1" if self.calibrated and early else "Q5_0",
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if earliest else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if early else "Q4_K",
            "Q4_K_M": "Q6_K" if favoured else "Q4_K",
            "Q5_K_M": "Q6_K" if favoured else "Q5_K",
            **dict.fromkeys(_CURVED, "Q5_K" if early and not self.calibrated else self.base),
        }
        if self.falcon:
            formats |= {
                "Q3_K_M": "Q5_K" if earliest else "Q4_K" if favoured else "Q3_K",
                "Q3_K_L": "Q4_K",
                "Q4_K_S": "Q4_K",
                "Q4_K_M": "Q6_K" if earliest else "Q5_K" if favoured else "Q4_K",
            }
        return formats.get(self.mix, self.base)

    def attention_output(self) -> str:
        if self.falcon:
            return "Q4_K" if self.mix == "Q3_K_L" else self.base
        if self.eight_experts:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", *_CURVED)
            return "Q5_K" if self.mix in raised else self.base
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.mix, self.base)
