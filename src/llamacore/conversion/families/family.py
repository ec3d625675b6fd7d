"""What every family's description is made of."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import gguf
import numpy as np

from llamacore.conversion.folder import CONFIG, Json, count
from llamacore.conversion.weights import Scope, Weights
from llamacore.errors import UnsupportedModelError
from llamacore.formats.writer import Tensor

# Before a config's field that changed some matrices in an unusual way, which an adapter's must follow.
CONFIG_KEYS = "llamacore.config."

_MOST_LAYERS = 512
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
_ERF_GELUS = ("gelu", "gelu_python")


class Family(ABC):
    """One architecture's keys and tensors. It is made from the config, and refuses what it cannot express."""

    arch: ClassVar[str]
    defaults: ClassVar[Json] = {}  # what transformers assumes for the keys that a config leaves out
    aliases: ClassVar[dict[str, str]] = {}  # the family's own names for the usual keys
    only: ClassVar[dict[str, tuple[object, ...]]] = {}  # the values that the architecture can express
    quantization: ClassVar[str | None] = None  # the quant_method whose tensors it reads
    yarn_truncates: ClassVar[bool] = True  # whether engines assume that YaRN's ramp ends at whole pairs
    has_dense = False  # whether two linear layers may follow the pooling
    roots: ClassVar[tuple[str, ...]]  # the prefixes that the text model may be saved under
    layer_prefix: ClassVar[str]
    unneeded: ClassVar[str] = "(?!)"  # a regular expression for the tensors that play no part in the result

    def __init__(self, config: Json) -> None:
        renamed = {usual: config[own] for own, usual in self.aliases.items() if config.get(own) is not None}
        self.config = config = self.defaults | config | renamed
        for key, allowed in self.only.items():
            self.require(config, key, *allowed)
        self.header = gguf.GGUFWriter(None, self.architecture())
        self.constants: list[Tensor] = []  # tensors that follow from the config alone
        self.vocab_size = count(config, "vocab_size")
        self.layers = count(config, "num_hidden_layers")
        self.width = count(config, "hidden_size")
        self.heads = count(config, "num_attention_heads")
        self.context = count(config, "max_position_embeddings")
        self.keys: dict[str, Any] = {}  # without the architecture's prefix
        self.dense: dict[str, tuple[int, int]] = {}  # the folders and shapes of the layers after the pooling
        self.answers: list[int] = []  # the tokens whose logits are a reranker's scores
        self.describe()
        add_keys(
            self.header,
            {
                "vocab_size": self.vocab_size,
                "context_length": self.context,
                "block_count": self.layers,
                "embedding_length": self.width,
                "attention.head_count": self.heads,
            }
            | self.keys,
        )

    def architecture(self) -> str:
        """`arch`, unless the config decides among several."""
        return self.arch

    @abstractmethod
    def describe(self) -> None:
        """Read the rest of the config, and fill `keys`."""

    @abstractmethod
    def ends(self, top: Scope, model: Scope) -> None:
        """The tensors outside the layers. `top` is the whole checkpoint, and `model` its text model."""

    @abstractmethod
    def layer(self, at: Scope, index: int) -> None:
        """The tensors of one layer."""

    def tensors(self, weights: Weights) -> list[Tensor]:
        top = Scope(weights, list(self.constants))
        found = (r for r in self.roots if any(n.startswith(r + self.layer_prefix) for n in weights.unused))
        model = top.within(next(found, self.roots[0]))
        self.ends(top, model)
        for index in range(self.layers):
            self.layer(model.within(f"{self.layer_prefix}{index}.", f"blk.{index}."), index)
        top.ignore(self.unneeded)
        return top.tensors

    def tables(self, top: Scope, model: Scope, name: str, *, always_output: bool = False) -> None:
        """The embeddings `name`, and the output matrix unless it is the same."""
        shape = (self.vocab_size, self.width)
        tied = self.config.get("tie_word_embeddings")
        first = f"{model.old}{name}.weight"
        last = "language_model.lm_head.weight" if "language_model.lm_head.weight" in top else "lm_head.weight"
        # A tied pair may be saved under either name, or under both.
        only_last = tied and first not in top and last in top
        embeddings = top.take(last if only_last else first, *shape)
        top.put("token_embd.weight", embeddings)
        # A model for embeddings may be saved without the matrix.
        embeds = f"{self.header.arch}.pooling_type" in self.header.kv_data[0] and not self.answers
        output = top.take(last, *shape) if last in top or not (tied or embeds) else embeddings
        same = output is embeddings or (
            tied and all(map(np.array_equal, embeddings.chunks(), output.chunks()))
        )
        if always_output or not same:
            top.put("output.weight", output)
        if self.answers:
            top.put("cls.output.weight", output.select(np.array(self.answers)))

    def labels(self) -> list[str]:
        """Those of a model for sequence classification, which becomes a reranker."""
        if not any(
            name.endswith("ForSequenceClassification") for name in self.config.get("architectures") or []
        ):
            return []
        names = self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        labels = [str(names[index]) for index in sorted(names, key=int)]
        self.keys |= {"pooling_type": int(gguf.PoolingType.RANK), "classifier.output_labels": labels}
        return labels

    def require(self, fields: Json, key: str, *allowed: object) -> None:
        if fields.get(key) not in (None, *allowed):
            raise self.unsupported(f"sets {key} to {fields[key]!r}", f"has only {allowed[0]!r}")

    def unsupported(self, setting: str, limit: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"{CONFIG} {setting}; the {self.architecture()} architecture {limit}")

    def gelu(self, key: str) -> None:
        """GGUF's GELU is the tanh form. A key of our own, which llama.cpp ignores, asks for the exact one."""
        self.require(self.config, key, *_TANH_GELUS, *_ERF_GELUS)
        if self.config.get(key) in _ERF_GELUS:
            self.keys["gelu_exact"] = True

    def periodic(self, period: int) -> list[bool]:
        """True for all layers but the last of each period."""
        return [(index + 1) % period != 0 for index in self.layer_indices()]

    def layer_indices(self) -> range:
        if self.layers > _MOST_LAYERS:
            raise self.unsupported(f"has {self.layers} layers", f"has at most {_MOST_LAYERS}")
        return range(self.layers)

    def layers_of(self, kind: str, default: list[bool]) -> list[bool]:
        """Which layers are of this kind and not of full attention, by `layer_types` if the config has it."""
        kinds = self.config.get("layer_types")
        if kinds is None:
            return default
        if len(kinds) != self.layers:
            raise ValueError(f"layer_types has {len(kinds)} entries for {self.layers} layers")
        for other in kinds:
            if other not in (kind, "full_attention"):
                raise self.unsupported(f"has {other!r} in layer_types", f"has {kind} and full_attention")
        return [other == kind for other in kinds]


def add_keys(header: gguf.GGUFWriter, keys: Mapping[str, Any]) -> None:
    adders: dict[type, Any] = {
        bool: header.add_bool,
        int: header.add_uint32,
        float: header.add_float32,
        str: header.add_string,
        list: header.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](f"{header.arch}.{key}", value)
