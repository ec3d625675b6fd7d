"""Gemma 2 and 3."""

import math

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.family import CONFIG_KEYS
from llamacore.conversion.families.rope import add_rope, base_of, kind_of
from llamacore.conversion.folder import Json, count, number
from llamacore.conversion.weights import Scope


class Gemma(Decoder):
    """What all generations share."""

    # The configs of multimodal checkpoints state only what differs from these.
    defaults = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    only = {"attention_bias": (False,), "use_bidirectional_attention": (False, "vision")}
    norms = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def describe(self) -> None:
        super().describe()
        self.gelu("hidden_activation")

    def sliding_rope(self, rope: Json) -> None:
        if kind_of(rope) != "default":
            raise self.unsupported(f"scales the sliding layers' RoPE by {kind_of(rope)!r}", "does not")
        self.require(rope, "partial_rotary_factor", 1)
        self.keys["rope.freq_base_swa"] = base_of(rope)


class _ScaledGemma(Gemma):
    """GGUF has no key for the scale of attention scores, so the queries make up for an unusual one."""

    norm_offset = 1
    layers_of_27b: int  # the size whose scale engines take from the width

    def describe(self) -> None:
        super().describe()
        assumed = self.width // self.heads if self.layers == self.layers_of_27b else self.head_size
        self.query_scale = math.sqrt(assumed / number(self.config, "query_pre_attn_scalar", 256))


class Gemma2(_ScaledGemma):
    arch = "gemma2"
    defaults = Gemma.defaults | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }
    layers_of_27b = 46

    def describe(self) -> None:
        super().describe()
        self.add_window(self.layers_of("sliding_attention", self.periodic(2)), self.periodic(2))
        for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
            if not self.config[cap]:
                raise self.unsupported(f"turns {cap} off", "always caps")
            self.keys[cap] = number(self.config, cap)
        if self.query_scale != 1:
            name = "query_pre_attn_scalar"
            self.header.add_float32(CONFIG_KEYS + name, number(self.config, name, 256))

    def queries(self, at: Scope) -> None:
        weight = at.take("self_attn.q_proj.weight", self.heads * self.head_size, self.width)
        at.put("attn_q.weight", weight.change(lambda rows: rows * self.query_scale))


class Gemma3(_ScaledGemma):
    arch = "gemma3"
    defaults = Gemma.defaults | {"vocab_size": 262208, "rope_theta": 1e6}
    only = Gemma.only | {"attn_logit_softcapping": (None,), "use_bidirectional_attention": (False, True)}
    head_norms = True
    layers_of_27b = 62

    def architecture(self) -> str:
        return "gemma-embedding" if self.config.get("use_bidirectional_attention") else self.arch

    def describe(self) -> None:
        if self.architecture() != self.arch:
            self.keys["attention.causal"] = False
            self.has_dense, self.layers_of_27b = True, 0
            self.config["final_logit_softcapping"] = None
        super().describe()
        period = count(self.config, "sliding_window_pattern", 6)
        self.add_window(self.layers_of("sliding_attention", self.periodic(period)), self.periodic(6))
        if self.config.get("final_logit_softcapping"):
            self.keys["final_logit_softcapping"] = number(self.config, "final_logit_softcapping")

    def positions(self) -> None:
        config = self.config
        by_kind = config.get("rope_parameters") or {}
        if stray := by_kind.keys() - {"full_attention", "sliding_attention"}:
            raise ValueError(f"rope_parameters has {min(stray)}, which is no layer type")
        full = {"rope_theta": config["rope_theta"]} | (by_kind.get("full_attention") or {})
        add_rope(self, full | (config.get("rope_scaling") or {}), self.head_size)
        sliding = by_kind.get("sliding_attention") or {}
        self.sliding_rope({"rope_theta": config.get("rope_local_base_freq")} | sliding)

    def ends(self, top: Scope, model: Scope) -> None:
        if self.has_dense:
            top.ignore(r"lm_head\.")
            model.copy("embed_tokens", "token_embd", self.vocab_size, self.width)
            self.norm(model, "norm", "output_norm", self.width)
        else:
            super().ends(top, model)
        for index, (module, shape) in enumerate(self.dense.items(), 2):
            top.copy(f"{module}/linear", f"dense_{index}", *shape)

    def queries(self, at: Scope) -> None:
        at.copy("self_attn.q_proj", "attn_q", self.heads * self.head_size, self.width)
        self.norm(at, "self_attn.q_norm", "attn_q_norm", self.head_size, self.query_scale)
