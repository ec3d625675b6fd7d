"""MiniMax M2."""

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.experts import EXPERT_ALIASES, Experts
from llamacore.conversion.families.rope import add_rope, rope_of
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope


class MiniMaxM2(Decoder):
    arch = "minimax-m2"
    defaults = {
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    aliases = EXPERT_ALIASES

    def describe(self) -> None:
        super().describe()
        self._experts = Experts(self, "intermediate_size")
        self.keys["expert_gating_func"] = 2  # the sigmoid

    def positions(self) -> None:
        rope = rope_of(self.config)
        if rope["partial_rotary_factor"] is None:
            rope["partial_rotary_factor"] = count(self.config, "rotary_dim", self.head_size) / self.head_size
        add_rope(self, rope, self.head_size, partial=True)

    def attention(self, at: Scope, index: int) -> None:
        super().attention(at, index)
        self.norm(at, "self_attn.q_norm", "attn_q_norm", self.heads * self.head_size)
        self.norm(at, "self_attn.k_norm", "attn_k_norm", self.kv_heads * self.head_size)

    def feed_forward(self, at: Scope, index: int) -> None:
        at = at.within("mlp." if "mlp.gate.weight" in at else "block_sparse_moe.")
        self._experts.router(at, "gate")
        at.put("exp_probs_b.bias", at.take("e_score_correction_bias", self._experts.count))
        self._experts.matrices(at, ("w1", "w3", "w2"))
