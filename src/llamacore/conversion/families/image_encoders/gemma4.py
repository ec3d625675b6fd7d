"""Gemma 4's two encoders."""

from dataclasses import replace

import numpy as np

from llamacore.conversion.families.image_encoders.encoder import TANH_GELU, ImageEncoder, find
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope


class Gemma4(ImageEncoder):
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


class Gemma4Unified(Gemma4):
    projector = "gemma4uv"
    patches = "patch_dense.weight"
    aliases = Gemma4.aliases | {"mm_embed_dim": "hidden_size"}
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
