"""The encoders of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import numpy as np

from llamacore.conversion.families.image_encoders.encoder import CLIP_COLOURS, TANH_GELU, ImageEncoder
from llamacore.conversion.folder import CONFIG, count
from llamacore.conversion.weights import Scope
from llamacore.errors import UnsupportedModelError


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


class Qwen25(_Qwen):
    projector = "qwen2.5vl_merger"
    defaults = CLIP_COLOURS | {"hidden_act": "silu", "patch_size": 14}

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


class Qwen3(_Qwen):
    projector = "qwen3vl_merger"
    defaults = CLIP_COLOURS | {"hidden_act": TANH_GELU}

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
