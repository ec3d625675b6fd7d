"""The image encoders that `convert` knows, with llama.cpp's keys and tensor names."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from llamacore.conversion.folder import (
    CONFIG,
    Json,
    count,
    number,
)
from llamacore.conversion.weights import Scope, Weight
from llamacore.errors import UnsupportedModelError

TANH_GELU = "gelu_pytorch_tanh"
_CLIP_COLOURS = {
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
        } | {key: [float(each) for each in self.processor[key]] for key in _CLIP_COLOURS}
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


class _Siglip(ImageEncoder):
    patches = "embeddings.patch_embedding.weight"
    defaults = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "hidden_act": TANH_GELU}

    def tensors(self, top: Scope, tower: Scope) -> None:
        width = self.width
        self.convolution(tower)
        tower.put("v.patch_embd.bias", tower.take("embeddings.patch_embedding.bias", width))
        places = (self.keys["image_size"] // self.patch) ** 2
        tower.copy("embeddings.position_embedding", "v.position_embd", places, width)
        for index in range(self.layers):
            at = tower.within(f"encoder.layers.{index}.", f"v.blk.{index}.")
            for half in "12":
                at.copy(f"layer_norm{half}", f"ln{half}", width, bias=True)
            for name in ("q", "k", "v", "out"):
                at.copy(f"self_attn.{name}_proj", f"attn_{name}", width, width, bias=True)
            at.copy("mlp.fc1", "ffn_up", self.inner, width, bias=True)
            at.copy("mlp.fc2", "ffn_down", width, self.inner, bias=True)
        tower.copy("post_layernorm", "v.post_ln", width, bias=True)
        tower.ignore(r"head\.")


class _Idefics3(_Siglip):
    projector = "idefics3"
    defaults = _Siglip.defaults | {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "patch_size": 32,
    }
    only = {"hidden_act": TANH_GELU, "resample": 1, "do_image_splitting": True}

    def describe(self) -> None:
        self.keys["projector.scale_factor"] = count(self.whole, "scale_factor", 2)
        self.keys["preproc_image_size"] = count(self.processor["size"], "longest_edge")
        if self.processor["max_image_size"]["longest_edge"] != self.keys["image_size"]:
            raise ValueError("the processor's max_image_size is not the encoder's image_size")

    def tensors(self, top: Scope, tower: Scope) -> None:
        super().tensors(top, tower)
        name, joined = (
            "connector.modality_projection.proj",
            self.width * self.keys["projector.scale_factor"] ** 2,
        )
        find(top, f"{name}.weight").copy(name, "mm.model.fc", self.text_width, joined)


class _Gemma3(_Siglip):
    projector = "gemma3"
    only = {"hidden_act": TANH_GELU, "resample": 2, "do_pan_and_scan": False}

    def describe(self) -> None:
        cells = int(count(self.whole, "mm_tokens_per_image", 256) ** 0.5)
        self.keys["projector.scale_factor"] = self.keys["image_size"] // self.patch // cells

    def tensors(self, top: Scope, tower: Scope) -> None:
        super().tensors(top, tower)
        at = find(top, "mm_input_projection_weight")
        at.put(
            "mm.input_projection.weight", at.take("mm_input_projection_weight", self.width, self.text_width)
        )
        at.put(
            "mm.soft_emb_norm.weight", at.take("mm_soft_emb_norm.weight", self.width).change(lambda w: w + 1)
        )


class _Gemma4(ImageEncoder):
    projector = "gemma4v"
    patches = "patch_embedder.input_proj.weight"
    defaults = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "hidden_act": TANH_GELU}
    aliases = {"rms_norm_eps": "layer_norm_eps"}
    only = {
        "hidden_activation": TANH_GELU,
        "resample": 3,
        "do_normalize": False,
        "rope_theta": 100.0,
    }

    def describe(self) -> None:
        merge = self.keys["projector.scale_factor"] = count(self.config, "pooling_kernel_size", 3)
        self.keys["image_max_pixels"] = (
            count(self.processor, "max_soft_tokens", 280) * (merge * self.patch) ** 2
        )
        self.keys["image_bidirectional"] = self.text.get("use_bidirectional_attention") == "vision"

    def tensors(self, top: Scope, tower: Scope) -> None:
        width, inner = self.width, self.inner
        channels_first = np.arange(3 * self.patch**2).reshape(-1, 3).T.ravel()
        weight = tower.take(self.patches, width, len(channels_first))
        self.kernel(
            tower, "v.patch_embd.weight", weight.change(lambda rows: rows.take(channels_first, axis=1))
        )
        places = count(self.config, "position_embedding_size", 10240)
        tower.put(
            "v.position_embd.weight", tower.take("patch_embedder.position_embedding_table", 2, places, width)
        )
        for index in range(self.layers):
            at = tower.within(f"encoder.layers.{index}.", f"v.blk.{index}.")
            at.copy("input_layernorm", "ln1", width)
            at.copy("post_attention_layernorm", "attn_post_norm", width)
            at.copy("pre_feedforward_layernorm", "ln2", width)
            at.copy("post_feedforward_layernorm", "ffn_post_norm", width)
            for name in "qk":
                at.copy(f"self_attn.{name}_norm", f"attn_{name}_norm", width // self.heads)
            for old, new in zip("qkvo", ("q", "k", "v", "out"), strict=True):
                self._linear(at, f"self_attn.{old}_proj", f"attn_{new}", width, width)
            for name, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
                self._linear(at, f"mlp.{name}_proj", f"ffn_{name}", *shape)
        for name in ("std_bias", "std_scale") if self.config.get("standardize") else ():
            tower.put(f"v.{name}", tower.take(name, width))
        name = "embed_vision.embedding_projection"
        find(top, f"{name}.weight").copy(name, "mm.input_projection", self.text_width, width)

    def _linear(self, at: Scope, old: str, new: str, *shape: int) -> None:
        at.copy(f"{old}.linear", new, *shape)
        for limit in ("input_min", "input_max", "output_min", "output_max"):
            if self.config.get("use_clipped_linears"):
                at.put(f"{new}.{limit}", at.take(f"{old}.{limit}", reshape=(1,)))


class _Gemma4Unified(_Gemma4):
    projector = "gemma4uv"
    patches = "patch_dense.weight"
    aliases = _Gemma4.aliases | {"mm_embed_dim": "hidden_size"}
    has_layers = False

    def tensors(self, top: Scope, tower: Scope) -> None:
        width, side = self.width, self.patch * self.keys["projector.scale_factor"]
        channels_first = np.arange(3 * side**2).reshape(-1, 3).T.ravel()
        weight = tower.take(self.patches, width, len(channels_first))
        tower.copy("patch_ln1", "v.patch_norm.1", len(channels_first), bias=True, order=channels_first)
        tower.put("v.patch_embd.weight", weight.change(lambda rows: rows.take(channels_first, axis=1)))
        tower.put("v.patch_embd.bias", tower.take("patch_dense.bias", width))
        tower.copy("patch_ln2", "v.patch_norm.2", width, bias=True)
        places = count(self.config, "mm_posemb_size", 1120)
        table = tower.take("pos_embedding", places, 2, width, reshape=(2 * places, width))
        by_axis = table.select(np.arange(2 * places).reshape(-1, 2).T.ravel()).named("v.position_embd.weight")
        tower.tensors.append(replace(by_axis, shape=(2, places, width)))
        tower.copy("pos_norm", "v.patch_norm.3", width, bias=True)
        top.ignore(r".*embed_audio\.")
        name = "embedding_projection"
        find(top, f"{name}.weight").copy(name, "mm.input_projection", self.text_width, width)


class Pixtral(ImageEncoder):
    projector = "pixtral"
    patches = "patch_conv.weight"
    defaults = _CLIP_COLOURS | {"layer_norm_eps": 1e-5, "hidden_act": "gelu"}
    only = {
        "resample": 3,
        "rope_theta": 10000.0,
    }
    biased = False

    def describe(self) -> None:
        self.keys["spatial_merge_size"] = count(self.whole, "spatial_merge_size", 2)
        self.keys["preproc_image_size"] = count(self.processor["size"], "longest_edge")

    def tensors(self, top: Scope, tower: Scope) -> None:
        width, text_width = self.width, self.text_width
        self.convolution(tower)
        tower.copy("ln_pre", "v.pre_ln", width)
        neighbours = np.arange(width).reshape(self.heads, 2, -1).swapaxes(1, 2).ravel()  # as for Llama
        for index in range(self.layers):
            at = tower.within(f"transformer.layers.{index}.", f"v.blk.{index}.")
            at.copy("attention_norm", "ln1", width)
            at.copy("ffn_norm", "ln2", width)
            for old, new in zip("qkvo", ("q", "k", "v", "out"), strict=True):
                at.copy(
                    f"attention.{old}_proj",
                    f"attn_{new}",
                    width,
                    width,
                    order=neighbours if old in "qk" else None,
                )
            self.gated(at.within("feed_forward."))
        at, bias = find(top, "linear_1.weight"), bool(self.whole.get("multimodal_projector_bias"))
        at.copy("norm", "mm.input_norm", width)
        at.copy(
            "patch_merger.merging_layer",
            "mm.patch_merger",
            width,
            width * self.keys["spatial_merge_size"] ** 2,
        )
        at.copy("linear_1", "mm.1", text_width, width, bias=bias)
        at.copy("linear_2", "mm.2", text_width, text_width, bias=bias)
        table = find(top, "embed_tokens.weight").take(
            "embed_tokens.weight", count(self.text, "vocab_size"), text_width
        )
        row_end = table.select(np.array([self.processor["break_id"]])).named("v.token_embd.img_break")
        top.tensors.append(replace(row_end, shape=(text_width,)))


class _Qwen(ImageEncoder):
    patches = "patch_embed.proj.weight"
    aliases = {"depth": "num_hidden_layers", "num_heads": "num_attention_heads"}
    only = {"resample": 3, "temporal_patch_size": 2, "spatial_merge_size": 2, "rope_theta": 10000.0}

    def describe(self) -> None:
        size = self.processor.get("size") or {}
        self.keys |= {
            "spatial_merge_size": 2,
            "image_min_pixels": count(self.processor, "min_pixels", size.get("shortest_edge", 56**2)),
            "image_max_pixels": count(self.processor, "max_pixels", size.get("longest_edge", 1280 * 28**2)),
        }

    def frames(self, tower: Scope) -> None:
        """The kernel of each of a video's two frames."""
        width, patch = self.width, self.patch
        both = tower.take(self.patches, width, 3, 2, patch, patch, reshape=(6 * width, patch**2))
        self.kernel(tower, "v.patch_embd.weight", both.select(slice(0, None, 2)))
        self.kernel(tower, "v.patch_embd.weight.1", both.select(slice(1, None, 2)))

    def merger(self, at: Scope, old: tuple[str, str], new: tuple[str, str]) -> None:
        at.copy(old[0], new[0], 4 * self.width, 4 * self.width, bias=True)
        at.copy(old[1], new[1], self.text_width, 4 * self.width, bias=True)


class _Qwen25(_Qwen):
    projector = "qwen2.5vl_merger"
    defaults = _CLIP_COLOURS | {"hidden_act": "silu", "patch_size": 14}

    def describe(self) -> None:
        super().describe()
        full = list(self.config["fullatt_block_indexes"])
        period = self.keys["n_wa_pattern"] = full[0] + 1
        if full != list(range(period - 1, self.layers, period)):
            raise UnsupportedModelError(f"{CONFIG} has fullatt_block_indexes that are not evenly spaced")
        self.keys["window_size"] = count(self.config, "window_size", 112)

    def tensors(self, top: Scope, tower: Scope) -> None:
        width = self.width
        self.frames(tower)
        for index in range(self.layers):
            at = tower.within(f"blocks.{index}.", f"v.blk.{index}.")
            for half in "12":
                at.copy(f"norm{half}", f"ln{half}", width)
            for name, order in zip("qkv", np.arange(3 * width).reshape(3, -1), strict=True):
                at.copy("attn.qkv", f"attn_{name}", 3 * width, width, bias=True, order=order)
            at.copy("attn.proj", "attn_out", width, width, bias=True)
            self.gated(at.within("mlp."))
        tower.copy("merger.ln_q", "v.post_ln", width)
        self.merger(tower, ("merger.mlp.0", "merger.mlp.2"), ("mm.0", "mm.2"))


class _Qwen3(_Qwen):
    projector = "qwen3vl_merger"
    defaults = _CLIP_COLOURS | {"hidden_act": TANH_GELU}

    def describe(self) -> None:
        super().describe()
        self._deep = list(self.config.get("deepstack_visual_indexes") or [])
        self.keys["is_deepstack_layers"] = [index in self._deep for index in range(self.layers)]
        self._places = count(self.config, "num_position_embeddings", 2304)
        self.keys["image_size"] = int(self._places**0.5) * self.patch

    def tensors(self, top: Scope, tower: Scope) -> None:
        width, old = self.width, ("linear_fc1", "linear_fc2")
        self.frames(tower)
        tower.put("v.patch_embd.bias", tower.take("patch_embed.proj.bias", width))
        tower.copy("pos_embed", "v.position_embd", self._places, width)
        for index in range(self.layers):
            at = tower.within(f"blocks.{index}.", f"v.blk.{index}.")
            for half in "12":
                at.copy(f"norm{half}", f"ln{half}", width, bias=True)
            at.copy("attn.qkv", "attn_qkv", 3 * width, width, bias=True)
            at.copy("attn.proj", "attn_out", width, width, bias=True)
            at.copy("mlp.linear_fc1", "ffn_up", self.inner, width, bias=True)
            at.copy("mlp.linear_fc2", "ffn_down", width, self.inner, bias=True)
        for index, layer in enumerate(self._deep):
            at = tower.within(f"deepstack_merger_list.{index}.", f"v.deepstack.{layer}.")
            at.copy("norm", "norm", 4 * width, bias=True)
            self.merger(at, old, ("fc1", "fc2"))
        tower.copy("merger.norm", "v.post_ln", width, bias=True)
        self.merger(tower.within("merger."), old, ("mm.0", "mm.2"))


ENCODERS: dict[str, type[ImageEncoder]] = {
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4Unified,
    "idefics3": _Idefics3,
    "mistral3": Pixtral,
    "qwen2_5_vl": _Qwen25,
    "qwen3_5": _Qwen3,
    "qwen3_5_moe": _Qwen3,
    "qwen3_vl": _Qwen3,
    "qwen3_vl_moe": _Qwen3,
    "smolvlm": _Idefics3,
}
