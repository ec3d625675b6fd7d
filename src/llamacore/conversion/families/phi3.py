"""Phi-3 and Phi-4, whose checkpoints already fuse their matrices as GGUF does."""

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.rope import add_rope, kind_of, rope_of
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope


class Phi3(Decoder):
    arch = "phi3"
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def describe(self) -> None:
        self.require(self.config, "head_dim", self.width // self.heads)
        super().describe()
        if self.config.get("sliding_window"):
            self.keys["attention.sliding_window"] = count(self.config, "sliding_window")

    def positions(self) -> None:
        rope = rope_of(self.config)
        if kind_of(rope) in ("su", "yarn"):  # early checkpoints' names for it
            rope["rope_type"] = "longrope"
        add_rope(self, rope, self.head_size, ("longrope",), partial=True)

    def attention(self, at: Scope, index: int) -> None:
        rows = (self.heads + 2 * self.kv_heads) * self.head_size
        at.copy("self_attn.qkv_proj", "attn_qkv", rows, self.width)
        self.attention_output(at)

    def feed_forward(self, at: Scope, index: int) -> None:
        at.copy("mlp.gate_up_proj", "ffn_up", 2 * self.inner, self.width)
        at.copy("mlp.down_proj", "ffn_down", self.width, self.inner)
