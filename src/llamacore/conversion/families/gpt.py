"""GPT-2 and its descendants with layer norms, fused attention matrices and no gate: MPT, BLOOM and Falcon."""

import numpy as np

from llamacore.conversion.families.family import Family
from llamacore.conversion.families.rope import add_rope, rope_of
from llamacore.conversion.folder import count, number
from llamacore.conversion.weights import Scope


class _Gpt(Family):
    roots = ("transformer.", "")
    layer_prefix = "h."
    defaults = {"max_position_embeddings": 2048, "tie_word_embeddings": True}
    aliases = {
        "n_embd": "hidden_size",
        "n_embed": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
    }

    def block(self, inner: int, kv_heads: int | None = None) -> None:
        self.kv_heads = kv_heads or self.heads
        if self.width % self.heads or self.heads % self.kv_heads:
            raise ValueError("the number of heads must divide the width, and be a multiple of the key heads")
        self.inner = inner
        self.keys |= {
            "feed_forward_length": self.inner,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_epsilon": number(self.config, "layer_norm_epsilon", 1e-5),
        }

    def grouped_layer(self, at: Scope, *, bias: bool) -> None:
        """BLOOM's and Falcon's matrices. Each key head's queries, key and value are stored together."""
        width, size, fused = self.width, self.width // self.heads, "self_attention.query_key_value"
        groups = at.rows(fused, width + 2 * self.kv_heads * size, width).reshape(self.kv_heads, -1, size)
        order = np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None)
        at.copy(fused, "attn_qkv", len(order), width, bias=bias, order=order)
        at.copy("self_attention.dense", "attn_output", width, width, bias=bias)
        at.copy("mlp.dense_h_to_4h", "ffn_up", self.inner, width, bias=bias)
        at.copy("mlp.dense_4h_to_h", "ffn_down", width, self.inner, bias=bias)


class Gpt2(_Gpt):
    arch = "gpt2"
    defaults = _Gpt.defaults | {"max_position_embeddings": 1024}
    aliases = _Gpt.aliases | {"n_positions": "max_position_embeddings"}
    only = {
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    unneeded = r".*\.attn\.(masked_)?bias$"  # the causal mask

    def describe(self) -> None:
        self.block(count(self.config, "n_inner", 4 * self.width))
        self.gelu("activation_function")

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "wte")
        model.copy("wpe", "position_embd", self.context, self.width)
        model.copy("ln_f", "output_norm", self.width, bias=True)

    def layer(self, at: Scope, index: int) -> None:
        width = self.width
        at.copy("ln_1", "attn_norm", width, bias=True)
        at.copy("ln_2", "ffn_norm", width, bias=True)
        for old, new, rows, columns in (
            ("attn.c_attn", "attn_qkv", 3 * width, width),
            ("attn.c_proj", "attn_output", width, width),
            ("mlp.c_fc", "ffn_up", self.inner, width),
            ("mlp.c_proj", "ffn_down", width, self.inner),
        ):
            at.put(f"{new}.weight", at.take(f"{old}.weight", columns, rows).transpose())
            at.put(f"{new}.bias", at.take(f"{old}.bias", rows))


class Mpt(_Gpt):
    arch = "mpt"
    layer_prefix = "blocks."
    defaults = _Gpt.defaults | {"no_bias": True, "learned_pos_emb": True, "activation": "gelu"}
    aliases = {
        "d_model": "hidden_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "max_seq_len": "max_position_embeddings",
    }
    only = {"logit_scale": (None,), "norm_type": ("low_precision_layernorm", "layernorm")}

    def describe(self) -> None:
        config, attention = self.config, self.config.get("attn_config") or {}
        self.block(int(number(config, "expansion_ratio", 4) * self.width))
        self.gelu("activation")
        self.require(attention, "attn_type", "multihead_attention")
        self.require(attention, "softmax_scale", None)
        self.require(attention, "sliding_window_size", -1)
        for feature in ("prefix_lm", "qk_ln", "qk_gn", "rope"):
            self.require(attention, feature, False)
        alibi = attention.get("alibi", True)
        self._learned = config["learned_pos_emb"] and not alibi
        self._bias = not config["no_bias"]
        self.keys["attention.max_alibi_bias"] = number(attention, "alibi_bias_max", 8) if alibi else 0.0
        if attention.get("clip_qkv"):
            self.keys["attention.clamp_kqv"] = number(attention, "clip_qkv")

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "wte")
        if self._learned:
            model.copy("wpe", "position_embd", self.context, self.width)
        model.copy("norm_f", "output_norm", self.width, bias=self._bias)

    def layer(self, at: Scope, index: int) -> None:
        width, bias = self.width, self._bias
        at.copy("norm_1", "attn_norm", width, bias=bias)
        at.copy("norm_2", "ffn_norm", width, bias=bias)
        at.copy("attn.Wqkv", "attn_qkv", 3 * width, width, bias=bias)
        at.copy("attn.out_proj", "attn_output", width, width, bias=bias)
        at.copy("ffn.up_proj", "ffn_up", self.inner, width, bias=bias)
        at.copy("ffn.down_proj", "ffn_down", width, self.inner, bias=bias)


class Bloom(_Gpt):
    arch = "bloom"
    aliases = _Gpt.aliases | {"seq_length": "max_position_embeddings"}
    only = {"apply_residual_connection_post_layernorm": (False,)}

    def describe(self) -> None:
        self.block(4 * self.width)

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "word_embeddings")
        model.copy("word_embeddings_layernorm", "token_embd_norm", self.width, bias=True)
        model.copy("ln_f", "output_norm", self.width, bias=True)

    def layer(self, at: Scope, index: int) -> None:
        at.copy("input_layernorm", "attn_norm", self.width, bias=True)
        at.copy("post_attention_layernorm", "ffn_norm", self.width, bias=True)
        self.grouped_layer(at, bias=True)


class Falcon(_Gpt):
    arch = "falcon"
    defaults = _Gpt.defaults | {"activation": "gelu", "multi_query": True}
    only = {"alibi": (False,), "parallel_attn": (True,), "bias": (False,)}

    def describe(self) -> None:
        config = self.config
        inner = count(config, "ffn_hidden_size", 4 * self.width)
        if config.get("new_decoder_architecture"):
            self.block(inner, count(config, "num_kv_heads", self.heads))
            self._two_norms = count(config, "num_ln_in_parallel_attn", 2) == 2
        else:
            self.block(inner, 1 if config["multi_query"] else self.heads)
            self._two_norms = False
        self.gelu("activation")
        add_rope(self, rope_of(config), self.width // self.heads)

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "word_embeddings")
        model.copy("ln_f", "output_norm", self.width, bias=True)

    def layer(self, at: Scope, index: int) -> None:
        at.copy("ln_mlp" if self._two_norms else "input_layernorm", "attn_norm", self.width, bias=True)
        if self._two_norms:
            at.copy("ln_attn", "attn_norm_2", self.width, bias=True)
        self.grouped_layer(at, bias=False)
