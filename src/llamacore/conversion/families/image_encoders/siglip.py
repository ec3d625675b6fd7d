"""SigLIP, with the projectors of Idefics3 and Gemma 3."""

from llamacore.conversion.families.image_encoders.encoder import TANH_GELU, ImageEncoder, find
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope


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


class Idefics3(_Siglip):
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


class Gemma3(_Siglip):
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
