"""Llama, and the models that share its architecture: SmolLM, Mistral and Mixtral, and their successors."""

from llamacore.conversion.families.decoder import SILU, Decoder
from llamacore.conversion.families.experts import EXPERT_ALIASES, Experts
from llamacore.conversion.families.rope import add_rope, rope_of
from llamacore.conversion.folder import Json, count, number
from llamacore.conversion.weights import Scope


class Llama(Decoder):
    arch = "llama"
    defaults = {"max_position_embeddings": 2048}
    only = SILU | {"rope_interleaved": (False,)}

    def positions(self) -> None:
        add_rope(self, rope_of(self.config), self.head_size, ("linear", "yarn", "llama3"))

    def attention(self, at: Scope, index: int) -> None:
        bias, size = self.qkv_bias, self.head_size
        for name, heads in (("q", self.heads), ("k", self.kv_heads)):
            # Within a head, transformers rotates row j with j + size / 2, and GGUF row 2j with 2j + 1.
            halves = at.rows(f"self_attn.{name}_proj", heads * size, self.width).reshape(heads, 2, -1)
            order = halves.swapaxes(1, 2).ravel()
            at.copy(f"self_attn.{name}_proj", f"attn_{name}", len(order), self.width, bias=bias, order=order)
        at.copy("self_attn.v_proj", "attn_v", self.kv_heads * size, self.width, bias=bias)
        self.attention_output(at)

    def feed_forward(self, at: Scope, index: int) -> None:
        self.gated(at.within("mlp."), self.inner, bias=bool(self.config.get("mlp_bias")))


class Idefics3(Llama):
    """The text model of SmolVLM and Idefics3."""

    only = Llama.only | {"model_type": ("llama",)}
    roots = ("model.text_model.",)
    unneeded = Llama.unneeded + r"|model\.(vision_model|connector)\."


class SmolLm3(Llama):
    arch = "smollm3"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    only = SILU | {"use_sliding_window": (False,)}

    def describe(self) -> None:
        super().describe()
        config = self.config
        rotates = config.get("no_rope_layers") or self.periodic(count(config, "no_rope_layer_interval", 4))
        if len(rotates) < self.layers:
            raise ValueError(f"no_rope_layers has {len(rotates)} entries for {self.layers} layers")
        self.keys["attention.rope_pattern"] = [bool(each) for each in rotates[: self.layers]]


class Mistral(Llama):
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    def describe(self) -> None:
        super().describe()
        self.add_optional_window(self.layers_of("sliding_attention", [True for _ in self.layer_indices()]))


class Mistral3(Mistral):
    """Ministral 3, and the text model of Mistral Small 3."""

    arch = "mistral3"
    defaults = Mistral.defaults | {"head_dim": 128, "tie_word_embeddings": True}
    only = Mistral.only | {"model_type": ("ministral3", "mistral")}

    def __init__(self, config: Json) -> None:
        own = {"max_position_embeddings": 262144, "sliding_window": None, "rms_norm_eps": 1e-5}
        super().__init__(own | config if config.get("model_type") == "ministral3" else config)

    def positions(self) -> None:
        rope = rope_of(self.config)
        add_rope(self, rope, self.head_size)
        if self.config.get("model_type") == "ministral3":
            self.keys |= {
                "attention.temperature_scale": number(rope, "llama_4_scaling_beta"),
                "rope.scaling.original_context_length": count(rope, "original_max_position_embeddings"),
            }


class Mixtral(Mistral):
    defaults = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases = EXPERT_ALIASES

    def describe(self) -> None:
        super().describe()
        self.experts = Experts(self, "intermediate_size")

    def feed_forward(self, at: Scope, index: int) -> None:
        at = at.within("mlp." if "mlp.gate.weight" in at else "block_sparse_moe.")
        self.experts.router(at, "gate")
        self.experts.matrices(at, ("w1", "w3", "w2"))
