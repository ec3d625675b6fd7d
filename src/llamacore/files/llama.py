"""The Llama family (Llama, Mistral, SmolLM): its keys, tensor names and row order."""

from collections.abc import Iterator
from dataclasses import replace

import gguf
import numpy as np

from llamacore.errors import UnsupportedModelError
from llamacore.files.container import Rows, Tensor
from llamacore.files.folder import CONFIG, Json, count, number
from llamacore.files.rope import add_rope
from llamacore.files.weights import Weights

# What transformers assumes for the keys that a config leaves out.
_DEFAULTS: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
}


class Llama:
    def __init__(self, config: Json) -> None:
        config = _DEFAULTS[config["model_type"]] | config
        for key, allowed in (("hidden_act", ("silu", "swish")), ("rope_interleaved", (False,))):
            if config.get(key) not in (None, *allowed):
                raise UnsupportedModelError(
                    f"{CONFIG} sets {key} to {config[key]!r}; the llama architecture has only {allowed[0]!r}"
                )
        self._config = config
        self.vocab_size = count(config, "vocab_size")
        self._layers = count(config, "num_hidden_layers")
        self._width = count(config, "hidden_size")
        self._inner = count(config, "intermediate_size")
        self._heads = count(config, "num_attention_heads")
        self._kv_heads = count(config, "num_key_value_heads", self._heads)
        self._head_size = count(config, "head_dim", self._width // self._heads)
        if self._heads % self._kv_heads or self._head_size % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim be even")

        self.header = header = gguf.GGUFWriter(None, "llama")
        context = count(config, "max_position_embeddings")
        # The architecture has no sliding window, and needs none while the text fits in the window.
        window = count(config, "sliding_window", context) if config["model_type"] == "mistral" else context
        header.add_context_length(min(context, window))
        header.add_vocab_size(self.vocab_size)
        header.add_block_count(self._layers)
        header.add_embedding_length(self._width)
        header.add_feed_forward_length(self._inner)
        header.add_head_count(self._heads)
        header.add_head_count_kv(self._kv_heads)
        header.add_key_length(self._head_size)
        header.add_value_length(self._head_size)
        header.add_layer_norm_rms_eps(number(config, "rms_norm_eps", 1e-6))
        self._rope_tensors = add_rope(header, config, self._head_size, context)

    def tensors(self, weights: Weights) -> Iterator[Tensor]:
        yield from self._rope_tensors
        yield from self._tables(weights)
        yield weights.take("model.norm.weight", "output_norm.weight", (self._width,))
        for layer in range(self._layers):
            yield from self._layer(weights, f"model.layers.{layer}.", f"blk.{layer}.")

    def _tables(self, weights: Weights) -> Iterator[Tensor]:
        """The embeddings, and the output matrix unless it is the same."""
        shape = (self.vocab_size, self._width)
        tied = self._config.get("tie_word_embeddings")
        first, last = "model.embed_tokens.weight", "lm_head.weight"
        # A tied pair may be saved under either name, or under both.
        only_last = tied and first not in weights and last in weights
        embeddings = weights.take(last if only_last else first, "token_embd.weight", shape)
        yield embeddings
        if not tied or last in weights.unused:
            output = weights.take(last, "output.weight", shape)
            if not (tied and all(map(np.array_equal, embeddings.chunks(), output.chunks()))):
                yield output

    def _layer(self, weights: Weights, old: str, new: str) -> Iterator[Tensor]:
        width, inner, head = self._width, self._inner, self._head_size
        weights.unused.discard(f"{old}self_attn.rotary_emb.inv_freq")  # old checkpoints store this constant
        yield weights.take(f"{old}input_layernorm.weight", f"{new}attn_norm.weight", (width,))
        yield weights.take(f"{old}post_attention_layernorm.weight", f"{new}ffn_norm.weight", (width,))
        for source, target, shape in (
            ("self_attn.q_proj", "attn_q", (self._heads * head, width)),
            ("self_attn.k_proj", "attn_k", (self._kv_heads * head, width)),
            ("self_attn.v_proj", "attn_v", (self._kv_heads * head, width)),
            ("self_attn.o_proj", "attn_output", (width, self._heads * head)),
            ("mlp.gate_proj", "ffn_gate", (inner, width)),
            ("mlp.up_proj", "ffn_up", (inner, width)),
            ("mlp.down_proj", "ffn_down", (width, inner)),
        ):
            biased = self._config.get("mlp_bias" if source.startswith("mlp") else "attention_bias")
            for part, dims in [("weight", shape), ("bias", shape[:1])] if biased else [("weight", shape)]:
                tensor = weights.take(f"{old}{source}.{part}", f"{new}{target}.{part}", dims, group=head)
                yield _interleave_halves(tensor, head) if target in ("attn_q", "attn_k") else tensor


def _interleave_halves(tensor: Tensor, head_size: int) -> Tensor:
    """Within a head, transformers rotates row j with j + head_size / 2, and GGUF row 2j with 2j + 1."""

    def reorder(rows: Rows) -> Rows:
        heads = rows.reshape(len(rows) // head_size, 2, head_size // 2, -1)
        return heads.swapaxes(1, 2).reshape(rows.shape)

    return replace(tensor, chunks=lambda: map(reorder, tensor.chunks()))
