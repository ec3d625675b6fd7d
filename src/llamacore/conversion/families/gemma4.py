"""Gemma 4: heads that differ by layer, a shared KV cache, per-layer embeddings, and experts."""

from llamacore.conversion.families.experts import Experts
from llamacore.conversion.families.gemma import Gemma
from llamacore.conversion.families.rope import add_rope, kind_of
from llamacore.conversion.folder import Json, count, count_or_zero, number
from llamacore.conversion.weights import Scope

_ROPE: Json = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Gemma):
    arch = "gemma4"
    defaults = Gemma.defaults | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }

    def describe(self) -> None:
        config = self.config
        self._slides = [*self.layers_of("sliding_attention", self.periodic(6))[:-1], False]
        super().describe()
        self.add_window(self._slides, None)
        self._owners = self.layers - count_or_zero(config, "num_kv_shared_layers")
        if self._owners < 2 or (
            self._owners < self.layers and self._slides[self._owners - 2 : self._owners] != [True, False]
        ):
            raise self.unsupported(
                f"has {self._owners} layers before the num_kv_shared_layers",
                "needs two or more, and shares from a sliding layer and the full one after it",
            )
        wide = 2 if config.get("use_double_wide_mlp") else 1
        self._inners = [self.inner * (1 if i < self._owners else wide) for i in range(self.layers)]
        self._extra = count_or_zero(config, "hidden_size_per_layer_input")
        if self._extra:
            self.require(config, "vocab_size_per_layer_input", self.vocab_size)
        moe = config.get("enable_moe_block")
        self._experts = Experts(self, "moe_intermediate_size", "top_k_experts") if moe else None
        self.keys |= {
            "feed_forward_length": _by_layer(self._inners),
            "attention.head_count_kv": _by_layer([self._heads_of(i)[0] for i in range(self.layers)]),
            "attention.key_length": self._full_size,
            "attention.value_length": self._full_size,
            "attention.key_length_swa": self.head_size,
            "attention.value_length_swa": self.head_size,
            "attention.shared_kv_layers": self.layers - self._owners,
            "embedding_length_per_layer_input": self._extra,
            "final_logit_softcapping": number(config, "final_logit_softcapping", 0),
        }

    def positions(self) -> None:
        full = self._full_layers()
        self._full_kv_heads = count(full, "num_key_value_heads", self.kv_heads)
        self._full_size = count(full, "head_dim", self.head_size)
        if self.heads % self._full_kv_heads or self._full_size % 2:
            raise ValueError(
                "the full layers' key heads must divide num_attention_heads, and be even in size"
            )
        by_kind = self.config.get("rope_parameters") or _ROPE
        rope = by_kind["full_attention"]
        if kind_of(rope) == "default":  # engines need the tensor of divisors in any case
            rope = {"rope_type": "proportional", "rope_theta": rope.get("rope_theta")}
        add_rope(self, rope, self._full_size, ("proportional",))
        self.sliding_rope(by_kind["sliding_attention"])
        self.keys["rope.dimension_count_swa"] = self.head_size

    def _full_layers(self) -> Json:
        """How the layers of full attention differ from the sliding ones."""
        config = self.config
        if "per_layer_config" not in config:
            heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
            return {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": heads}
        stated = {int(index): changes for index, changes in (config["per_layer_config"] or {}).items()}
        full: Json = stated.get(self.layers - 1, {})
        if full.keys() - {"head_dim", "num_key_value_heads"} or any(
            stated.get(index, {}) != ({} if slides else full) for index, slides in enumerate(self._slides)
        ):
            raise self.unsupported(
                f"has the per_layer_config {stated}", "varies only the heads, and alike in all full layers"
            )
        return full

    def _heads_of(self, index: int) -> tuple[int, int]:
        """The number of a layer's key heads, and their size."""
        if self._slides[index]:
            return self.kv_heads, self.head_size
        return self._full_kv_heads, self._full_size

    def ends(self, top: Scope, model: Scope) -> None:
        super().ends(top, model)
        if self._extra:
            total = self.layers * self._extra
            model.copy("embed_tokens_per_layer", "per_layer_token_embd", self.vocab_size, total)
            model.copy("per_layer_model_projection", "per_layer_model_proj", total, self.width)
            model.copy("per_layer_projection_norm", "per_layer_proj_norm", self._extra)

    def layer(self, at: Scope, index: int) -> None:
        super().layer(at, index)
        if self._extra:
            at.copy("per_layer_input_gate", "inp_gate", self._extra, self.width)
            at.copy("per_layer_projection", "proj", self.width, self._extra)
            at.copy("post_per_layer_input_norm", "post_norm", self.width)
        at.put("layer_output_scale.weight", at.take("layer_scalar", 1))

    def attention(self, at: Scope, index: int) -> None:
        at = at.within("self_attn.")
        kv_heads, size = self._heads_of(index)
        at.copy("q_proj", "attn_q", self.heads * size, self.width)
        at.copy("q_norm", "attn_q_norm", size)
        at.copy("o_proj", "attn_output", self.width, self.heads * size)
        if index >= self._owners:
            at.ignore(r"[kv]_(proj|norm)\.")  # published checkpoints have them, though nothing reads them
            return
        at.copy("k_proj", "attn_k", kv_heads * size, self.width)
        at.copy("k_norm", "attn_k_norm", size)
        if self._slides[index] or not self.config.get("attention_k_eq_v"):
            at.copy("v_proj", "attn_v", kv_heads * size, self.width)

    def feed_forward(self, at: Scope, index: int) -> None:
        self.gated(at.within("mlp."), self._inners[index])
        if self._experts:
            self._experts.router(at, "router.proj")
            self._experts.matrices(at)
            at.put("ffn_gate_inp.scale", at.take("router.scale", self.width))
            at.put("ffn_down_exps.scale", at.take("router.per_expert_scale", self._experts.count))
            at.copy("pre_feedforward_layernorm_2", "pre_ffw_norm_2", self.width)
            at.copy("post_feedforward_layernorm_1", "post_ffw_norm_1", self.width)
            at.copy("post_feedforward_layernorm_2", "post_ffw_norm_2", self.width)


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def _by_layer(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]
