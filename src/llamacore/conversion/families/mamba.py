"""The families in which most layers have Mamba-2 in place of attention: Granite 4 and Nemotron-H."""

import math
from dataclasses import dataclass

import numpy as np

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.experts import Experts
from llamacore.conversion.families.family import Family
from llamacore.conversion.families.granite import Granite4
from llamacore.conversion.folder import Json, count
from llamacore.conversion.weights import Scope

_MAMBA, _ATTENTION = "linear_attention", "full_attention"
# The older names of the kinds of layer, and the letters of Nemotron's hybrid_override_pattern.
_KINDS = {"mamba": _MAMBA, "attention": _ATTENTION, "M": _MAMBA, "*": _ATTENTION, "-": "mlp", "E": "moe"}


@dataclass(frozen=True)
class _Mamba:
    heads: int
    head_size: int
    groups: int
    state: int
    taps: int
    convolution_bias: bool
    projection_bias: bool

    def describe(self, family: Family) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} Mamba heads do not form {self.groups} groups")
        # JSON has no infinity, so transformers writes an object for it.
        unlimited = [[0, top] for top in (math.inf, {"__float__": "Infinity"})]
        family.require(family.config, "time_step_limit", *unlimited)
        family.keys |= {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state,
            "ssm.group_count": self.groups,
            "ssm.inner_size": self.heads * self.head_size,
            "ssm.time_step_rank": self.heads,
        }

    def tensors(self, at: Scope, width: int) -> None:
        heads, inner = self.heads, self.heads * self.head_size
        channels = inner + 2 * self.groups * self.state
        at.copy("in_proj", "ssm_in", inner + channels + heads, width, bias=self.projection_bias)
        taps = at.take("conv1d.weight", channels, 1, self.taps, reshape=(channels, self.taps))
        at.put("ssm_conv1d.weight", taps)
        if self.convolution_bias:
            at.put("ssm_conv1d.bias", at.take("conv1d.bias", channels))
        at.put("ssm_dt.bias", at.take("dt_bias", heads))
        at.put("ssm_a", at.take("A_log", heads, reshape=(heads, 1)).change(lambda log: -np.exp(log)))
        at.put("ssm_d", at.take("D", heads, reshape=(heads, 1)))
        at.put("ssm_norm.weight", at.take("norm.weight", inner, reshape=(self.groups, inner // self.groups)))
        at.copy("out_proj", "ssm_out", width, inner, bias=self.projection_bias)


def _layer_kinds(config: Json) -> list[str]:
    """Empty if the config names none."""
    named = map(config.get, ("layers_block_type", "layer_types", "hybrid_override_pattern"))
    return [_KINDS.get(kind, kind) for kind in next(filter(None, named), [])]


def _check_kinds(family: Family, kinds: list[str], *allowed: str) -> None:
    if len(kinds) != len(family.layer_indices()):
        raise ValueError(f"layer_types has {len(kinds)} entries for {family.layers} layers")
    if others := set(kinds) - set(allowed):
        raise family.unsupported(f"has {min(others)!r} in layer_types", f"has {', '.join(allowed)}")


class GraniteHybrid(Granite4):
    def architecture(self) -> str:
        return super().architecture() if set(_layer_kinds(self.config)) == {_ATTENTION} else "granitehybrid"

    def describe(self) -> None:
        super().describe()
        config = self.config
        self._kinds = _layer_kinds(config) or [_MAMBA for _ in self.layer_indices()]
        _check_kinds(self, self._kinds, _MAMBA, _ATTENTION)
        if _MAMBA not in self._kinds:
            return
        heads = count(config, "mamba_n_heads", 128)
        self._mamba = _Mamba(
            heads,
            head_size=count(config, "mamba_expand", 2) * self.width // heads,
            groups=count(config, "mamba_n_groups", 1),
            state=count(config, "mamba_d_state", 256),
            taps=count(config, "mamba_d_conv", 4),
            convolution_bias=bool(config.get("mamba_conv_bias", True)),
            projection_bias=bool(config.get("mamba_proj_bias")),
        )
        self._mamba.describe(self)
        self.keys["attention.head_count_kv"] = [self.kv_heads * (kind == _ATTENTION) for kind in self._kinds]

    def attention(self, at: Scope, index: int) -> None:
        if self._kinds[index] == _MAMBA:
            self._mamba.tensors(at.within("mamba."), self.width)
        else:
            super().attention(at, index)


class NemotronH(Decoder):
    """Each layer is a single block: Mamba-2, attention without RoPE, a dense network or experts."""

    arch = "nemotron_h"
    roots = ("backbone.", "model.")
    defaults = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21504,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 2,
    }
    aliases = {
        "layer_norm_epsilon": "rms_norm_eps",
        "n_routed_experts": "num_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    only = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
    }

    def __init__(self, config: Json) -> None:
        self._kinds = _layer_kinds(config)
        if not self._kinds:
            raise KeyError("layers_block_type")
        super().__init__(config | {"num_hidden_layers": len(self._kinds)})

    def architecture(self) -> str:
        return "nemotron_h_moe" if "moe" in self._kinds else self.arch

    def describe(self) -> None:
        super().describe()
        config = self.config
        _check_kinds(self, self._kinds, _MAMBA, _ATTENTION, "mlp", "moe")
        self._mamba = _Mamba(
            heads=count(config, "mamba_num_heads", 128),
            head_size=count(config, "mamba_head_dim", 64),
            groups=count(config, "n_groups", 8),
            state=count(config, "ssm_state_size", 128),
            taps=count(config, "conv_kernel", 4),
            convolution_bias=bool(config.get("use_conv_bias", True)),
            projection_bias=bool(config.get("use_bias")),
        )
        self._mamba.describe(self)
        widths = {"mlp": self.inner}
        if "moe" in self._kinds:
            self._experts = Experts(self, "moe_intermediate_size")
            self._experts.add_routing(self, sigmoid=True, normalized=True)
            self._shared = count(config, "moe_shared_expert_intermediate_size")
            self.keys |= {"expert_shared_count": 1, "expert_shared_feed_forward_length": self._shared}
            if config.get("moe_latent_size") is not None:
                self.keys["moe_latent_size"] = count(config, "moe_latent_size")
            widths["moe"] = self._experts.inner
        self.keys |= {
            "attention.layer_norm_epsilon": self.keys["attention.layer_norm_rms_epsilon"],  # for llama.cpp
            "feed_forward_length": [widths.get(kind, 0) for kind in self._kinds],
            "attention.head_count_kv": [self.kv_heads * (kind == _ATTENTION) for kind in self._kinds],
        }

    def positions(self) -> None:
        self.keys["rope.scaling.finetuned"] = False

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "embeddings")
        model.copy("norm_f", "output_norm", self.width)

    def layer(self, at: Scope, index: int) -> None:
        at.copy("norm", "attn_norm", self.width)
        at, kind = at.within("mixer."), self._kinds[index]
        if kind == _MAMBA:
            self._mamba.tensors(at, self.width)
        elif kind == _ATTENTION:
            for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
                at.copy(f"{name}_proj", f"attn_{name}", heads * self.head_size, self.width)
            at.copy("o_proj", "attn_output", self.width, self.heads * self.head_size)
        elif kind == "mlp":
            self._network(at, self.inner)
        else:
            self._routed(at)
            self._network(at.within("shared_experts."), self._shared, "_shexp")

    def _network(self, at: Scope, inner: int, suffix: str = "") -> None:
        at.copy("up_proj", f"ffn_up{suffix}", inner, self.width)
        at.copy("down_proj", f"ffn_down{suffix}", self.width, inner)

    def _routed(self, at: Scope) -> None:
        experts, width = self._experts, self.keys.get("moe_latent_size", self.width)
        experts.router(at, "gate")
        at.put("exp_probs_b.bias", at.take("gate.e_score_correction_bias", experts.count))
        experts.stack(at, "up_proj", "up", experts.inner, width)
        experts.stack(at, "down_proj", "down", width, experts.inner)
        if "moe_latent_size" in self.keys:
            at.copy("fc1_latent_proj", "ffn_latent_down", width, self.width)
            at.copy("fc2_latent_proj", "ffn_latent_up", self.width, width)
