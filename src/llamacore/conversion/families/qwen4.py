"""Qwen3.8-Flash-Next: Qwen 3.5 with several residual streams, sparse attention and n-gram embeddings."""

from itertools import chain

import numpy as np
from gguf import GGUFValueType

from llamacore.conversion.families.qwen35 import Qwen35Moe
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope, Weight
from llamacore.formats.writer import Tensor

# Keys that come from tensors, which a checkpoint's small files therefore do not show.
HASH_KEYS = {
    "qwen4exp.ple.layer_multipliers": "layer_multipliers",
    "qwen4exp.ple.head_offsets": "ngram_heads_offsets",
    "qwen4exp.ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}


class Qwen4Exp(Qwen35Moe):
    arch = "qwen4exp"
    defaults = Qwen35Moe.defaults | {"num_experts_per_tok": 10, "output_gate_type": "silu"}
    only = Qwen35Moe.only | {"norm_topk_prob": (True,), "indexer_kv_heads": (1,)}
    norms = {}

    def describe(self) -> None:
        config = self.config
        if config["output_gate_type"] != "sigmoid":
            raise self.unsupported(
                f"sets output_gate_type to {config['output_gate_type']!r}", "has only 'sigmoid'"
            )
        if kinds := config.get("layer_types"):
            config["layer_types"] = [kind.replace("indexed_", "full_") for kind in kinds]
        super().describe()
        self._streams, self._rank = count(config, "hc_count", 4), count(config, "hc_lowrank", 320)
        self._index_heads, self._index_size = (
            count(config, "indexer_n_heads"),
            count(config, "indexer_head_dim"),
        )
        block = count(config, "indexer_compress_ratio")
        self.keys |= {
            "hyper_connection.count": self._streams,
            "hyper_connection.low_rank": self._rank,
            "attention.indexer.head_count": self._index_heads,
            "attention.indexer.key_length": self._index_size,
            "attention.indexer.top_k": count(config, "indexer_budget"),
            "attention.compress_ratios": [0 if linear else block for linear in self._linear],
        }
        self._ngram_layers = sorted({index - 1 for index in config.get("ple_layer_ids") or []})
        if self._ngram_layers:
            self._describe_ngrams()

    def _describe_ngrams(self) -> None:
        config = self.config
        if len(self._ngram_layers) > 1:
            raise self.unsupported(f"has the ple_layer_ids {config['ple_layer_ids']}", "has one such layer")
        if self._ngram_layers[0] not in range(self.layers):
            raise ValueError("ple_layer_ids names no layer")
        self._longest, each = count(config, "ngram_size", 3), count(config, "heads_per_ngram", 8)
        self._ngram_heads, self._ngram_width = (
            (self._longest - 1) * each,
            count(config, "ple_embed_dim", self.width),
        )
        self._ngram_taps, self._shards = (
            count(config, "ple_conv_kernel_size", 4),
            count(config, "split_ngram_parts", 512),
        )
        ends = config["eos_token_id"]
        boundary = ends[0] if isinstance(ends, list) else ends
        if boundary not in range(self.vocab_size):
            raise ValueError(f"eos_token_id is {ends!r}, which is no token")
        self.keys |= {
            "ple.layers": self._ngram_layers,
            "ple.ngram_size": self._longest,
            "ple.heads_per_ngram": each,
            "ple.conv_kernel": self._ngram_taps,
            "ple.eos_token_id": int(boundary),
            "embedding_length_per_layer_input": self._ngram_width // self._ngram_heads,
        }

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "embed_tokens")
        self._mixer(model.within("hyper_connection_mixer.", "output_hc_"))

    def layer(self, at: Scope, index: int) -> None:
        super().layer(at, index)
        for old, new in (("attn", "attn"), ("mlp", "ffn")):
            connection = at.within(f"{old}_hyper_connection.", f"hc_{new}_")
            self._mixer(connection)
            connection.copy("block_inject_weight", "inject", self._streams, self._streams * self.width)
        if index == self.layers or not self._linear[index]:
            self._indexer(at.within("self_attn.indexer.", "indexer."))
        if index in self._ngram_layers:
            self._ngrams(at.within("ple.", "ple_"))
            self._table(at.within("ple.ple_embedding."))

    def draft_head_ends(self, at: Scope) -> None:
        """What a draft head has around its layer. GGUF joins the two projections of its input."""
        width = self.width
        left, right = (at.take(f"fc_{half}.weight", width, width) for half in ("embedding", "hidden"))
        both = Weight(
            left.origin,
            (width, 2 * width),
            lambda _, rows: np.hstack([left.read(0, rows), right.read(0, rows)]),
        )
        at.put("eh_proj.weight", both)
        self.norm(at, "pre_fc_norm_embedding", "enorm", width)
        self.norm(at, "pre_fc_norm_hidden", "hnorm", self._streams * width)
        self._mixer(at.within("hyper_connection_mixer.", "hc_head_"))

    def _mixer(self, at: Scope) -> None:
        width = self._streams * self.width
        self.norm(at, "hc_norm", "norm", width)
        at.copy("input_mix_weight_down", "down", self._rank, width)
        at.copy("input_mix_weight_up", "up", width, self._rank)

    def _indexer(self, at: Scope) -> None:
        size = self._index_size
        both = at.take("index_qk_proj.weight", (self._index_heads + 1) * size, self.width)
        for name, rows in (("q", slice(-size)), ("k", slice(-size, None))):
            at.put(f"{name}_proj.weight", both.select(rows))
            self.norm(at, f"{name}_layernorm", f"{name}_norm", size)

    def _ngrams(self, at: Scope) -> None:
        width, taps = self._streams * self.width, self._ngram_taps
        at.copy("key_proj", "key", width, self._ngram_width)
        at.copy("value_proj", "value", self.width, self._ngram_width)
        for name in ("norm_key", "norm_query", "norm_conv"):
            self.norm(at, name, name, width)
        at.put("conv1d.weight", at.take("conv1d.weight", width, 1, taps, reshape=(width, taps)))

    def _table(self, at: Scope) -> None:
        for key, old in HASH_KEYS.items():
            values = at.integers(old, self._longest if old == "layer_multipliers" else self._ngram_heads)
            self.header.add_key_value(key, values, GGUFValueType.ARRAY, GGUFValueType.UINT64)
        whole, width = "ngram_embedding.weight", self._ngram_width // self._ngram_heads
        names = [whole] if whole in at else (f"ngram_embedding.shard_{i}.weight" for i in range(self._shards))
        shards = [at.take(name, at.height(name), width) for name in names]
        at.tensors.append(
            Tensor(
                "per_layer_token_embd.weight",
                (sum(shard.shape[0] for shard in shards), width),
                lambda: chain.from_iterable(shard.chunks() for shard in shards),
                f"{shards[0].origin}, or another of its shards,",
            )
        )
