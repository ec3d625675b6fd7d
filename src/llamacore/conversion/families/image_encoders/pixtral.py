"""Pixtral, the encoder of Mistral 3."""

from dataclasses import replace

import numpy as np

from llamacore.conversion.families.image_encoders.encoder import CLIP_COLOURS, ImageEncoder, find
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope


class Pixtral(ImageEncoder):
    projector = "pixtral"
    patches = "patch_conv.weight"
    defaults = CLIP_COLOURS | {"layer_norm_eps": 1e-5, "hidden_act": "gelu"}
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
