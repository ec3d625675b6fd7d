"""Muse Glimmer: Gemma's four norms, gated attention, and RoPE in the sliding layers alone."""

import numpy as np

from llamacore.conversion.families.gemma import Gemma
from llamacore.conversion.families.llama import Llama
from llamacore.conversion.folder import CONFIG, number
from llamacore.conversion.weights import Scope
from llamacore.formats.writer import Tensor


class MuseGlimmer(Llama):
    arch = "muse-glimmer"
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    }
    only = {"hidden_activation": ("silu", "swish"), "attention_bias": (False,), "post_norm_eps": (1e-8,)}
    unneeded = Llama.unneeded + r"|(model\.)?vision_(adapter|projection)\."
    norms = Gemma.norms
    norm_offset = 1

    def describe(self) -> None:
        super().describe()
        config = self.config
        slides = self.layers_of(
            "sliding_attention", [(self.layers - 1 - i) % 4 != 0 for i in self.layer_indices()]
        )
        self.add_window(slides, self.periodic(4))
        rotates = config.get("layer_rope_theta") or slides
        if list(map(bool, rotates)) != slides:
            raise self.unsupported(
                f"has the layer_rope_theta {rotates}", "has RoPE in its sliding layers alone"
            )
        self._query_scale = number(config, "qk_scale_factor", 3.87)
        self.keys |= {
            "logit_scale": number(config, "output_multiplier", 26**-0.5),
            "final_logit_softcapping": number(config, "final_logit_softcapping", 20),
        }

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "embed_tokens")
        model.copy("norm", "output_norm", self.width)  # the one norm with no offset

    def attention(self, at: Scope, index: int) -> None:
        super().attention(at, index)
        at.copy("self_attn.gate_proj", "attn_gate", self.heads * self.head_size, self.width)
        # The checkpoint's norms of queries and keys have no weights.
        for name, value in (("q", self._query_scale), ("k", 1)):
            at.tensors.append(_uniform(f"{at.new}attn_{name}_norm.weight", self.head_size, value))


def _uniform(name: str, size: int, value: float) -> Tensor:
    return Tensor(name, (size,), lambda: [np.full(size, value, np.float32)], f"A scale in {CONFIG}")
