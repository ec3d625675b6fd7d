"""BERT and RoBERTa, as encoders and as cross-encoders."""

from typing import ClassVar

from llamacore.conversion.families.family import Family
from llamacore.conversion.folder import count, number
from llamacore.conversion.weights import Scope


class Bert(Family):
    arch = "bert"
    roots = ("bert.", "roberta.", "")
    layer_prefix = "encoder.layer."
    defaults = {"max_position_embeddings": 512, "hidden_act": "gelu"}
    only = {"position_embedding_type": ("absolute",), "is_decoder": (False,)}
    # The heads of pretraining, a pooler that no classifier follows, and constants.
    unneeded = (
        r"cls\.(predictions|seq_relationship)\.|lm_head\.|(\w+\.)?pooler\.|.*\.(position|token_type)_ids$"
    )
    classifier: ClassVar[tuple[str, str]] = ("{model}pooler.dense", "classifier")

    def describe(self) -> None:
        config = self.config
        if self.width % self.heads:
            raise ValueError("num_attention_heads must divide hidden_size")
        self._positions = self.context
        self.context -= self.first_position()
        self._inner = count(config, "intermediate_size")
        self._segments = count(config, "type_vocab_size", 2)
        self.header.add_token_type_count(self._segments)
        self.gelu("hidden_act")
        self.keys |= {
            "feed_forward_length": self._inner,
            "attention.layer_norm_epsilon": number(config, "layer_norm_eps", 1e-12),
            "attention.causal": False,
        }
        self._labels = self.labels()

    def first_position(self) -> int:
        return 0

    def ends(self, top: Scope, model: Scope) -> None:
        at, width = model.within("embeddings."), self.width
        at.copy("word_embeddings", "token_embd", self.vocab_size, width)
        at.copy("token_type_embeddings", "token_types", self._segments, width)
        positions = at.take("position_embeddings.weight", self._positions, width)
        at.put("position_embd.weight", positions.select(slice(-self.context, None)))
        self._norm(at, "token_embd_norm")
        if self._labels:
            hidden, output = self.classifier
            top.copy(hidden.format(model=model.old), "cls", width, width, bias=True)
            top.copy(output, "cls.output", len(self._labels), width, bias=True)

    def layer(self, at: Scope, index: int) -> None:
        width = self.width
        for name in ("query", "key", "value"):
            at.copy(f"attention.self.{name}", f"attn_{name[0]}", width, width, bias=True)
        at.copy("attention.output.dense", "attn_output", width, width, bias=True)
        self._norm(at.within("attention.output."), "attn_output_norm")
        at.copy("intermediate.dense", "ffn_up", self._inner, width, bias=True)
        at.copy("output.dense", "ffn_down", width, self._inner, bias=True)
        self._norm(at.within("output."), "layer_output_norm")

    def _norm(self, at: Scope, new: str) -> None:
        for part, early in (("weight", "gamma"), ("bias", "beta")):  # the first checkpoints' names
            old = early if f"LayerNorm.{early}" in at else part
            at.put(f"{new}.{part}", at.take(f"LayerNorm.{old}", self.width))


class Roberta(Bert):
    classifier = ("classifier.dense", "classifier.out_proj")

    def first_position(self) -> int:
        """RoBERTa counts from just after the padding token's id, and GGUF from 0."""
        padding = self.config.get("pad_token_id", 1)
        if type(padding) is not int or not 0 <= padding < self.context - 1:
            raise ValueError(f"pad_token_id is {padding!r}, which leaves no positions")
        return padding + 1
