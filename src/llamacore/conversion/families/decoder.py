"""The block that most families vary: RMS norms, attention with RoPE and a gated feed-forward network."""

from typing import ClassVar

from llamacore.conversion.families.family import Family
from llamacore.conversion.families.rope import add_rope, rope_of
from llamacore.conversion.folder import count, number
from llamacore.conversion.weights import Scope

SILU: dict[str, tuple[object, ...]] = {"hidden_act": ("silu", "swish")}


class Decoder(Family):
    roots: ClassVar[tuple[str, ...]] = (
        "model.",
        "model.language_model.",
        "language_model.model.",
        "language_model.",
        "",
    )
    layer_prefix = "layers."
    # The vision and audio encoders, the multi-token prediction layers, and a constant in old checkpoints.
    unneeded = (
        r"(model\.)?(visual|vision_embedder|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio))\."
        r"|mtp\.|.*\.rotary_emb\.inv_freq$"
    )
    only = SILU | {"attention_bias": (False,)}
    norms: ClassVar[dict[str, str]] = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    head_norms = False  # whether each query and key head is normalised
    norm_offset: ClassVar[int] = 0  # what the checkpoint's norms add to their weights

    def describe(self) -> None:
        config = self.config
        self.require(config, "is_causal", True)
        self.kv_heads = count(config, "num_key_value_heads", self.heads)
        self.head_size = count(config, "head_dim", self.width // self.heads)
        if self.heads % self.kv_heads or self.head_size % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim be even")
        self.inner = count(config, "intermediate_size")
        self.qkv_bias = self.output_bias = bool(config.get("attention_bias"))
        self.keys |= {
            "feed_forward_length": self.inner,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": number(config, "rms_norm_eps", 1e-6),
        }
        self.positions()

    def positions(self) -> None:
        add_rope(self, rope_of(self.config), self.head_size)

    def add_window(self, slides: list[bool], assumed: list[bool] | None) -> None:
        """Give the layers that `slides` marks a sliding window. Engines assume `assumed`, unless told."""
        self.keys["attention.sliding_window"] = count(self.config, "sliding_window")
        if slides != assumed:
            self.keys["attention.sliding_window_pattern"] = slides

    def add_optional_window(self, slides: list[bool]) -> None:
        """The same, for an architecture whose layers have full attention unless the file says otherwise."""
        if any(slides) and count(self.config, "sliding_window", self.context) < self.context:
            self.add_window(slides, [True] * self.layers)

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "embed_tokens")
        self.norm(model, "norm", "output_norm", self.width)

    def layer(self, at: Scope, index: int) -> None:
        for old, new in self.norms.items():
            self.norm(at, old, new, self.width)
        self.attention(at, index)
        self.feed_forward(at, index)

    def attention(self, at: Scope, index: int) -> None:
        self.queries(at)
        for name in "kv":
            rows = self.kv_heads * self.head_size
            at.copy(f"self_attn.{name}_proj", f"attn_{name}", rows, self.width, bias=self.qkv_bias)
        if self.head_norms:
            self.norm(at, "self_attn.k_norm", "attn_k_norm", self.head_size)
        self.attention_output(at)

    def queries(self, at: Scope) -> None:
        at.copy("self_attn.q_proj", "attn_q", self.heads * self.head_size, self.width, bias=self.qkv_bias)
        if self.head_norms:
            self.norm(at, "self_attn.q_norm", "attn_q_norm", self.head_size)

    def attention_output(self, at: Scope) -> None:
        at.copy(
            "self_attn.o_proj", "attn_output", self.width, self.heads * self.head_size, bias=self.output_bias
        )

    def feed_forward(self, at: Scope, index: int) -> None:
        self.gated(at.within("mlp."), self.inner)

    def gated(self, at: Scope, inner: int, suffix: str = "", *, bias: bool = False) -> None:
        at.copy("gate_proj", f"ffn_gate{suffix}", inner, self.width, bias=bias)
        at.copy("up_proj", f"ffn_up{suffix}", inner, self.width, bias=bias)
        at.copy("down_proj", f"ffn_down{suffix}", self.width, inner, bias=bias)

    def norm(self, at: Scope, old: str, new: str, size: int, scale: float = 1) -> None:
        weight, offset = at.take(f"{old}.weight", size), self.norm_offset
        if offset or scale != 1:
            weight = weight.change(lambda values: (values + offset) * scale)
        at.put(f"{new}.weight", weight)
