"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts after a few dense layers."""

import numpy as np

from llamacore.conversion.families.decoder import SILU, Decoder
from llamacore.conversion.families.experts import Experts
from llamacore.conversion.families.family import CONFIG_KEYS
from llamacore.conversion.families.rope import add_rope, kind_of, rope_of
from llamacore.conversion.folder import count, count_or_zero, number
from llamacore.conversion.weights import Scope
from llamacore.formats.writer import Rows


class DeepseekV3(Decoder):
    arch = "deepseek2"
    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }
    aliases = {"n_routed_experts": "num_experts", "qk_rope_head_dim": "head_dim"}
    only = SILU | {"moe_layer_freq": (1,), "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
    sigmoid = True  # and then the router has a bias

    def describe(self) -> None:
        config = self.config
        self._rotated, self._plain = count(config, "qk_rope_head_dim"), count(config, "qk_nope_head_dim")
        self._latent, self._value = count(config, "kv_lora_rank"), count(config, "v_head_dim")
        self._rank = count_or_zero(config, "q_lora_rank")
        super().describe()
        if not config.get("rope_interleave", True):
            self.header.add_bool(f"{CONFIG_KEYS}rope_interleave", False)
        self._dense = self.dense_layers()
        self._experts = Experts(self, "moe_intermediate_size")
        self._experts.add_routing(self, sigmoid=self.sigmoid, normalized=self.sigmoid)
        self._shared = count(config, "n_shared_experts")
        self.keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": self._latent + self._rotated,
            "attention.value_length": self._latent,
            "attention.key_length_mla": self._plain + self._rotated,
            "attention.value_length_mla": self._value,
            "attention.kv_lora_rank": self._latent,
            "attention.q_lora_rank": self._rank,
            "leading_dense_block_count": self._dense,
            "expert_shared_count": self._shared,
        }

    def dense_layers(self) -> int:
        return count_or_zero(self.config, "first_k_dense_replace")

    def positions(self) -> None:
        rope = rope_of(self.config)
        if kind_of(rope) != "default" and rope.get("mscale_all_dim"):
            # Then the whole score is scaled, and GGUF assumes that RoPE's own magnitude is 1.
            if kind_of(rope) != "yarn" or rope.get("mscale") != rope["mscale_all_dim"]:
                raise self.unsupported("has an mscale_all_dim", "has that only with YaRN and an equal mscale")
            self.require(rope, "attention_factor", 1)
            self.keys["rope.scaling.yarn_log_multiplier"] = 0.1 * number(rope, "mscale_all_dim")
            rope = rope | {"mscale": None, "attention_factor": None}
        add_rope(self, rope, self._rotated)

    def ends(self, top: Scope, model: Scope) -> None:
        super().ends(top, model)
        if f"layers.{self.layers}.eh_proj.weight" in model:  # a draft head
            model.ignore(rf"layers\.{self.layers}\.")

    def attention(self, at: Scope, index: int) -> None:
        at, heads, latent, bias = at.within("self_attn."), self.heads, self._latent, self.qkv_bias
        old, new, inputs = "q_proj", "attn_q", self.width
        if self._rank:
            at.copy("q_a_proj", "attn_q_a", self._rank, self.width, bias=bias)
            at.copy("q_a_layernorm", "attn_q_a_norm", self._rank)
            old, new, inputs = "q_b_proj", "attn_q_b", self._rank
        rows = at.rows(old, heads * (self._plain + self._rotated), inputs)
        at.copy(old, new, len(rows), inputs, order=self._paired(rows, heads))
        rows = at.rows("kv_a_proj_with_mqa", latent + self._rotated, self.width)
        order = self._paired(rows, 1)
        at.copy("kv_a_proj_with_mqa", "attn_kv_a_mqa", len(rows), self.width, bias=bias, order=order)
        at.copy("kv_a_layernorm", "attn_kv_a_norm", latent)
        size = self._plain + self._value
        both = at.take("kv_b_proj.weight", heads * size, latent, reshape=(heads, size, latent))
        at.put("attn_k_b.weight", both.select(slice(self._plain)).transpose())
        at.put("attn_v_b.weight", both.select(slice(self._plain, None)))
        at.copy("o_proj", "attn_output", self.width, heads * self._value, bias=bias)

    def _paired(self, rows: Rows, heads: int) -> Rows:
        """An order in which RoPE rotates neighbours. It acts on the end of each head."""
        if self.config.get("rope_interleave", True):
            return rows
        plain, halves = np.split(rows.reshape(heads, -1), [-self._rotated], axis=1)
        return np.hstack([plain, halves.reshape(heads, 2, -1).swapaxes(1, 2).reshape(heads, -1)]).ravel()

    def feed_forward(self, at: Scope, index: int) -> None:
        at = at.within("mlp.")
        if index < self._dense:
            self.gated(at, self.inner)
            return
        self._experts.router(at, "gate")
        if self.sigmoid:
            at.put("exp_probs_b.bias", at.take("gate.e_score_correction_bias", self._experts.count))
        self._experts.matrices(at)
        self.gated(at.within("shared_experts."), self._shared * self._experts.inner, "_shexp")


class DeepseekV2(DeepseekV3):
    defaults = DeepseekV3.defaults | {
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
    }
    only = DeepseekV3.only | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
        "rope_interleave": (True,),
        "mlp_bias": (False,),
    }
    sigmoid = False

    def describe(self) -> None:
        if self.config.get("topk_method") != "group_limited_greedy":
            self.config |= {"n_group": 1, "topk_group": 1}
        super().describe()


class Glm4MoeLite(DeepseekV3):
    defaults = DeepseekV3.defaults | {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def dense_layers(self) -> int:
        kinds = self.config.get("mlp_layer_types")
        if kinds is None:
            return super().dense_layers()
        dense = int(kinds.count("dense"))
        if kinds != ["dense" if index < dense else "sparse" for index in self.layer_indices()]:
            raise self.unsupported(f"has the mlp_layer_types {kinds}", "has dense layers, then sparse ones")
        return dense
