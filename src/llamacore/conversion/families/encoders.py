"""The encoders with RoPE: nomic-embed-text and ModernBERT."""

from gguf import PoolingType

from llamacore.conversion.families.family import Family
from llamacore.conversion.families.rope import add_rope, base_of, kind_of, rope_of
from llamacore.conversion.folder import count, number
from llamacore.conversion.weights import Scope

_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "silu", "swish")


class _Encoder(Family):
    def sizes(self, epsilon: float) -> None:
        if self.width % (2 * self.heads):
            raise ValueError("num_attention_heads must divide hidden_size into heads of an even size")
        self.head_size = self.width // self.heads
        self.require(self.config, "head_dim", self.head_size)
        self.inner = count(self.config, "intermediate_size")
        self.keys |= {
            "feed_forward_length": self.inner,
            "attention.layer_norm_epsilon": epsilon,
            "attention.causal": False,
        }


class NomicBert(_Encoder):
    arch = "nomic-bert"
    roots = ("nomic_bert.", "bert.", "")
    layer_prefix = "encoder.layers."
    defaults = {"max_position_embeddings": 2048, "rope_theta": 1000}
    # The publisher's own code has GPT-2's names.
    aliases = {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_inner": "intermediate_size",
        "max_trained_positions": "max_position_embeddings",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
    }
    only = {
        "hidden_act": ("silu", "swish"),
        "activation_function": ("swiglu",),
        "moe_every_n_layers": (0,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_scale_base": (None,),
    } | dict.fromkeys(
        ("rotary_emb_interleaved", "prenorm", "parallel_block", "use_rms_norm", "causal"), (False,)
    )
    unneeded = r"cls\.predictions\.|(\w+\.)?pooler\.|.*\.rotary_emb\.inv_freq$"

    def describe(self) -> None:
        self.sizes(number(self.config, "layer_norm_eps", 1e-12))
        self._segments = count(self.config, "type_vocab_size", 2)
        self.header.add_token_type_count(self._segments)
        rope = rope_of(self.config)
        if kind_of(rope) == "dynamic":  # which changes nothing within the context length
            rope["rope_type"] = "default"
        add_rope(self, rope, self.head_size)

    def ends(self, top: Scope, model: Scope) -> None:
        model.copy("embeddings.word_embeddings", "token_embd", self.vocab_size, self.width)
        model.copy("embeddings.token_type_embeddings", "token_types", self._segments, self.width)
        model.copy("emb_ln", "token_embd_norm", self.width, bias=True)

    def layer(self, at: Scope, index: int) -> None:
        width = self.width
        at.copy("attn.Wqkv", "attn_qkv", 3 * width, width)
        at.copy("attn.out_proj", "attn_output", width, width)
        at.copy("norm1", "attn_output_norm", width, bias=True)
        at.copy("mlp.fc11", "ffn_up", self.inner, width)
        at.copy("mlp.fc12", "ffn_gate", self.inner, width)
        at.copy("mlp.fc2", "ffn_down", width, self.inner)
        at.copy("norm2", "layer_output_norm", width, bias=True)


class ModernBert(_Encoder):
    arch = "modern-bert"
    roots = ("model.", "")
    layer_prefix = "layers."
    defaults = {
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "classifier_pooling": "cls",
        "global_rope_theta": 160000,
    }
    only = {
        "hidden_activation": _ACTIVATIONS,
        "classifier_activation": _ACTIVATIONS,
        "classifier_pooling": ("cls", "mean"),
    } | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), (False,))
    unneeded = r"head\.|decoder\."  # the head that predicts masked tokens

    def describe(self) -> None:
        config = self.config
        self.sizes(number(config, "norm_eps", 1e-5))
        self._windows()
        by_kind = config.get("rope_parameters") or {}
        for kind, base, key in (("full", "global", ""), ("sliding", "local", "_swa")):
            rope = {"rope_theta": config.get(f"{base}_rope_theta")} | (by_kind.get(f"{kind}_attention") or {})
            if kind_of(rope | (config.get("rope_scaling") or {})) != "default":
                raise self.unsupported("scales RoPE", "does not")
            self.keys[f"rope.freq_base{key}"] = base_of(rope)
        self.keys["hidden_activation"] = config["hidden_activation"]
        self._labels = self.labels()
        if self._labels:
            self.keys["classifier.activation"] = config["classifier_activation"]
            self.keys["classifier.pooling_type"] = int(PoolingType[config["classifier_pooling"].upper()])

    def _windows(self) -> None:
        def periodic(period: int) -> list[bool]:
            return [index % period != 0 for index in self.layer_indices()]

        slides = self.layers_of(
            "sliding_attention", periodic(count(self.config, "global_attn_every_n_layers", 3))
        )
        period = [*slides, False].index(False, 1)
        self.keys |= {
            "attention.sliding_window": count(self.config, "local_attention", 128),
            "attention.sliding_window_pattern": period if slides == periodic(period) else slides,
        }

    def ends(self, top: Scope, model: Scope) -> None:
        width = self.width
        model.copy("embeddings.tok_embeddings", "token_embd", self.vocab_size, width)
        model.copy("embeddings.norm", "token_embd_norm", width)
        model.copy("final_norm", "output_norm", width)
        if self._labels:
            top.copy("head.dense", "cls", width, width, bias=bool(self.config.get("classifier_bias")))
            top.copy("head.norm", "cls.norm", width)
            top.copy("classifier", "cls.output", len(self._labels), width, bias=True)

    def layer(self, at: Scope, index: int) -> None:
        width = self.width
        if index > 0:
            at.copy("attn_norm", "attn_norm", width)
        at.copy("attn.Wqkv", "attn_qkv", 3 * width, width)
        at.copy("attn.Wo", "attn_output", width, width)
        at.copy("mlp_norm", "ffn_norm", width)
        at.copy("mlp.Wi", "ffn_up", 2 * self.inner, width)
        at.copy("mlp.Wo", "ffn_down", width, self.inner)
