"""GLM-4.5 to 4.7."""

from llamacore.conversion.families.decoder import SILU, Decoder
from llamacore.conversion.families.experts import Experts
from llamacore.conversion.families.rope import add_rope, rope_of
from llamacore.conversion.folder import count, count_or_zero
from llamacore.conversion.weights import Scope


class Glm4Moe(Decoder):
    arch = "glm4moe"
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 1,
    }
    aliases = {"n_routed_experts": "num_experts"}
    only = SILU
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}

    def describe(self) -> None:
        super().describe()
        config = self.config
        self.output_bias = False
        self.head_norms = bool(config.get("use_qk_norm"))
        self._dense = min(count_or_zero(config, "first_k_dense_replace"), self.layers)
        self._shared = count(config, "n_shared_experts", 1)
        self._experts = Experts(self, "moe_intermediate_size")
        self._experts.add_routing(self, sigmoid=True, normalized=True)
        self.keys |= {"leading_dense_block_count": self._dense, "expert_shared_count": self._shared}

    def positions(self) -> None:
        add_rope(self, rope_of(self.config), self.head_size, partial=True)

    def ends(self, top: Scope, model: Scope) -> None:
        super().ends(top, model)
        if f"layers.{self.layers}.eh_proj.weight" in model:  # a draft head
            model.ignore(rf"layers\.{self.layers}\.")

    def feed_forward(self, at: Scope, index: int) -> None:
        if index < self._dense:
            super().feed_forward(at, index)
            return
        at = at.within("mlp.")
        self._experts.router(at, "gate")
        at.put("exp_probs_b.bias", at.take("gate.e_score_correction_bias", self._experts.count))
        self._experts.matrices(at)
        self.gated(at.within("shared_experts."), self._shared * self._experts.inner, "_shexp")
