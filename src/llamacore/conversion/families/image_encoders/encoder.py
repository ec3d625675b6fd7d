"""What the descriptions of all image encoders are made of."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from llamacore.conversion.folder import Json, count, number
from llamacore.conversion.weights import Scope, Weight
from llamacore.errors import UnsupportedModelError

TANH_GELU = "gelu_pytorch_tanh"
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PLAIN_STEPS = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}


class ImageEncoder(ABC):
    """One projector type. `config` is the encoder's, and `processor` has the settings for its images."""

    projector: ClassVar[str]
    patches: ClassVar[str]  # the first tensor's name, by which the encoder's prefix is found
    defaults: ClassVar[Json] = {}  # what transformers assumes for the keys that either leaves out
    aliases: ClassVar[dict[str, str]] = {}
    only: ClassVar[Json] = {}  # the settings of either that an mmproj file cannot vary
    biased: ClassVar[bool] = True
    has_layers: ClassVar[bool] = True

    def __init__(self, whole: Json, processor: Json) -> None:
        self.whole, self.text = whole, whole.get("text_config", whole)
        own = whole["vision_config"] | (whole["vision_config"].get("rope_parameters") or {})
        renamed = {usual: own[name] for name, usual in self.aliases.items() if name in own}
        self.config, self.processor = self.defaults | own | renamed, self.defaults | processor
        for key, value in (_PLAIN_STEPS | self.only).items():
            for settings in (own, processor):
                if settings.get(key) not in (None, value):
                    raise UnsupportedModelError(
                        f"the checkpoint's {key} for images is {settings[key]!r}; llamacore has {value!r}"
                    )
        self.width = count(self.config, "hidden_size")
        sizes = ("intermediate_size", "num_attention_heads", "num_hidden_layers")
        self.inner, self.heads, self.layers = (count(self.config, n) if self.has_layers else 0 for n in sizes)
        self.patch, self.text_width = count(self.config, "patch_size"), count(self.text, "hidden_size")
        self.keys: dict[str, Any] = {
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": number(self.config, "layer_norm_eps", 1e-6),
            "projection_dim": self.text_width,
            "patch_size": self.patch,
            "image_size": count(self.config, "image_size", 224),
        } | {key: [float(each) for each in self.processor[key]] for key in CLIP_COLOURS}
        self.describe()

    @abstractmethod
    def describe(self) -> None:
        """Add the type's own keys."""

    @abstractmethod
    def tensors(self, top: Scope, tower: Scope) -> None:
        """`top` is the whole checkpoint, and `tower` its encoder."""

    def kernel(self, at: Scope, name: str, weight: Weight) -> None:
        """A patch's matrix, which has the shape of a convolution in the file."""
        at.tensors.append(replace(weight.named(name), shape=(self.width, 3, self.patch, self.patch)))

    def convolution(self, tower: Scope) -> None:
        flat = (self.width, 3 * self.patch**2)
        weight = tower.take(self.patches, self.width, 3, self.patch, self.patch, reshape=flat)
        self.kernel(tower, "v.patch_embd.weight", weight)

    def gated(self, at: Scope) -> None:
        at.copy("gate_proj", "ffn_gate", self.inner, self.width, bias=self.biased)
        at.copy("up_proj", "ffn_up", self.inner, self.width, bias=self.biased)
        at.copy("down_proj", "ffn_down", self.width, self.inner, bias=self.biased)


def find(top: Scope, tensor: str) -> Scope:
    """The scope that has this tensor. Its prefix differs between versions of transformers."""
    names = (name for name in sorted(top.weights.unused) if f".{name}".endswith(f".{tensor}"))
    return top.within(next(names, tensor).removesuffix(tensor))
