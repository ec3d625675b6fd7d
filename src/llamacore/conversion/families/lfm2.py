"""LFM2, in which most layers have a short convolution in place of attention."""

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.experts import Experts
from llamacore.conversion.folder import count, count_or_zero, number
from llamacore.conversion.weights import Scope


class Lfm2(Decoder):
    arch = "lfm2"
    defaults = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    aliases = {
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    }
    norms = {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}

    def describe(self) -> None:
        super().describe()
        config = self.config
        if config["block_auto_adjust_ff_dim"]:
            self.inner = 2 * self.inner // 3
            if config["block_ffn_dim_multiplier"] is not None:
                step = count(config, "block_multiple_of", 256)
                self.inner = -(-int(number(config, "block_ffn_dim_multiplier") * self.inner) // step) * step
        full = config.get("full_attn_idxs")
        self._convolves = self.layers_of(
            "conv", [full is not None and i not in full for i in self.layer_indices()]
        )
        self._taps = count(config, "conv_L_cache", 3)
        self.keys |= {
            "feed_forward_length": self.inner,
            "attention.head_count_kv": [0 if convolves else self.kv_heads for convolves in self._convolves],
            "shortconv.l_cache": self._taps,
        }

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "embed_tokens")
        model.copy("embedding_norm", "token_embd_norm", self.width)  # which comes last, despite its name

    def attention(self, at: Scope, index: int) -> None:
        if self._convolves[index]:
            self._convolution(at.within("conv.", "shortconv."))
            return
        at, size = at.within("self_attn."), self.head_size
        for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            at.copy(f"{name}_proj", f"attn_{name}", heads * size, self.width)
        for name in "qk":
            at.copy(f"{name}_layernorm", f"attn_{name}_norm", size)
        at.copy("out_proj", "attn_output", self.width, self.heads * size)

    def _convolution(self, at: Scope) -> None:
        width, bias = self.width, bool(self.config.get("conv_bias"))
        at.copy("in_proj", "in_proj", 3 * width, width, bias=bias)
        at.put("conv.weight", at.take("conv.weight", width, 1, self._taps, reshape=(width, self._taps)))
        if bias:
            at.put("conv.bias", at.take("conv.bias", width))
        at.copy("out_proj", "out_proj", width, width, bias=bias)

    def feed_forward(self, at: Scope, index: int) -> None:
        at = at.within("feed_forward.")
        at.copy("w1", "ffn_gate", self.inner, self.width)
        at.copy("w3", "ffn_up", self.inner, self.width)
        at.copy("w2", "ffn_down", self.width, self.inner)


class Lfm2Moe(Lfm2):
    arch = "lfm2moe"
    defaults = Lfm2.defaults | {
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": 2,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
    }

    def describe(self) -> None:
        super().describe()
        self._dense = count_or_zero(self.config, "num_dense_layers")
        self._experts = Experts(self, "moe_intermediate_size")
        self._experts.add_routing(self, sigmoid=True, normalized=True)
        self.keys["leading_dense_block_count"] = self._dense

    def feed_forward(self, at: Scope, index: int) -> None:
        if index < self._dense:
            super().feed_forward(at, index)
            return
        at = at.within("feed_forward.")
        self._experts.router(at, "gate")
        if self.config["use_expert_bias"]:
            at.put("exp_probs_b.bias", at.take("expert_bias", self._experts.count))
        self._experts.matrices(at, ("w1", "w3", "w2"))
