"""Granite: Llama with four constant scales, and with or without experts."""

from llamacore.conversion.families.experts import EXPERT_ALIASES, Experts
from llamacore.conversion.families.llama import Llama
from llamacore.conversion.folder import count, number
from llamacore.conversion.weights import Scope

_SCALES = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class Granite(Llama):
    arch = "granite"

    def describe(self) -> None:
        super().describe()
        for old, new in _SCALES.items():
            self.keys[new] = number(self.config, old, 1)
            if not self.keys[new]:  # which engines would take for no scale
                raise ValueError(f"{old} is 0")


class GraniteMoe(Granite):
    """Its layers have experts, a network that all tokens share, or both."""

    arch = "granitemoe"
    defaults = Granite.defaults | {"num_experts": 8, "num_experts_per_tok": 2}
    aliases = EXPERT_ALIASES

    def describe(self) -> None:
        super().describe()
        config = self.config
        self._experts = Experts(self, "intermediate_size") if config["num_experts"] else None
        has_shared = config.get("shared_intermediate_size") or not self._experts
        self._shared = count(config, "shared_intermediate_size") if has_shared else 0
        if self._shared:
            self.keys["expert_shared_feed_forward_length" if self._experts else "feed_forward_length"] = (
                self._shared
            )

    def feed_forward(self, at: Scope, index: int) -> None:
        moe = at.within("block_sparse_moe.")
        if self._experts and "router.layer.weight" in moe:  # as it is published
            self._experts.router(moe, "router.layer")
            self._experts.stacks(moe, "input_linear.weight", "output_linear.weight")
        elif self._experts:
            self._experts.router(moe, "router")
            self._experts.matrices(moe)
        if inner := self._shared:
            suffix = "_shexp" if self._experts else ""
            both = at.take("shared_mlp.input_linear.weight", 2 * inner, self.width)
            at.put(f"ffn_gate{suffix}.weight", both.select(slice(inner)))
            at.put(f"ffn_up{suffix}.weight", both.select(slice(inner, None)))
            at.copy("shared_mlp.output_linear", f"ffn_down{suffix}", self.width, inner)


class Granite4(GraniteMoe):
    """Granite 4, apart from its Mamba-2 layers."""

    defaults = GraniteMoe.defaults | {"shared_intermediate_size": 1024}

    def architecture(self) -> str:
        return "granitemoe" if self.config["num_experts"] else "granite"

    def describe(self) -> None:
        super().describe()
        self.keys["rope.scaling.finetuned"] = self.config.get("position_embedding_type") == "rope"
