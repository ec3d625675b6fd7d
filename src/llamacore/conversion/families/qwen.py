"""Qwen 2, 2.5 and 3, and the text models of their VL editions."""

from llamacore.conversion.families.decoder import SILU, Decoder
from llamacore.conversion.families.experts import EXPERT_ALIASES, EXPERTS_EVERYWHERE, Experts
from llamacore.conversion.families.rope import add_mrope
from llamacore.conversion.weights import Scope


class _Qwen(Decoder):
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

    def describe(self) -> None:
        super().describe()
        if self.config.get("use_sliding_window"):
            self.add_optional_window(self.sliding_layers())

    def sliding_layers(self) -> list[bool]:
        first = self.config.get("max_window_layers", 28)
        return self.layers_of("sliding_attention", [index >= first for index in self.layer_indices()])


class Qwen2(_Qwen):
    arch = "qwen2"
    only = SILU

    def describe(self) -> None:
        self.require(self.config, "head_dim", self.width // self.heads)
        super().describe()
        self.qkv_bias, self.output_bias = True, False  # whatever the config says


class Qwen3(_Qwen):
    arch = "qwen3"
    defaults = _Qwen.defaults | {"head_dim": 128}
    head_norms = True


class Qwen3Moe(Qwen3):
    arch = "qwen3moe"
    defaults = _Qwen.defaults | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False}
    aliases = EXPERT_ALIASES
    only = Qwen3.only | EXPERTS_EVERYWHERE

    def describe(self) -> None:
        super().describe()
        self.experts = Experts(self, "moe_intermediate_size")

    def sliding_layers(self) -> list[bool]:
        return [True for _ in self.layer_indices()]

    def feed_forward(self, at: Scope, index: int) -> None:
        self.experts.router(at, "mlp.gate")
        self.experts.matrices(at.within("mlp."))


class Qwen2Vl(Qwen2):
    arch = "qwen2vl"
    defaults = Qwen2.defaults | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    def positions(self) -> None:
        add_mrope(self, self.head_size, [16, 24, 24])


class Qwen3Vl(Qwen3):
    arch = "qwen3vl"
    defaults = Qwen3.defaults | {"rope_theta": 5e5}

    def positions(self) -> None:
        add_mrope(self, self.head_size, [24, 20, 20])
        vision = self.config.get("vision_config") or {}
        self.keys["n_deepstack_layers"] = len(vision.get("deepstack_visual_indexes") or [])


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    arch = "qwen3vlmoe"
    defaults = Qwen3Moe.defaults | {"rope_theta": 5e5, "norm_topk_prob": True}

    def feed_forward(self, at: Scope, index: int) -> None:
        """The published stacks are `[expert, in, out]`."""
        at, experts = at.within("mlp."), self.experts
        experts.router(at, "gate")
        shapes = {
            "experts.gate_up_proj": (experts.count, self.width, 2 * experts.inner),
            "experts.down_proj": (experts.count, experts.inner, self.width),
        }
        if any(at.weights.shape(at.old + name) != shape for name, shape in shapes.items()):
            experts.matrices(at)
            return
        both, down = (at.take(name, *shape).transpose() for name, shape in shapes.items())
        at.put("ffn_gate_exps.weight", both.select(slice(experts.inner)))
        at.put("ffn_up_exps.weight", both.select(slice(experts.inner, None)))
        at.put("ffn_down_exps.weight", down)
