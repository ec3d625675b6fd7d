"""A checkpoint's draft head (multi-token prediction), which GGUF stores as one more layer."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import gguf
import numpy as np

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.family import Family
from llamacore.conversion.families.qwen4 import Qwen4Exp
from llamacore.conversion.weights import Scope, Weights
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import Tensor

# The architectures in which llama.cpp, too, expects such a layer.
_ARCHITECTURES = ("deepseek2", "glm4moe", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp")
_NORMS = ("enorm", "hnorm", "shared_head_norm")
# The keys that may have a value for each layer, and which of those is the head's.
_BY_LAYER = {
    "attention.recurrent_layers": min,
    "attention.head_count_kv": max,
    "feed_forward_length": max,
    "attention.compress_ratios": max,
}


def add_draft_head(family: Family, weights: Weights) -> list[Tensor]:
    """The tensors of the checkpoint's head, if it has one. The family's header then gains its keys.

    Of several layers the first is kept, which drafts every token. It uses the model's embeddings and output
    matrix, of which some checkpoints hold a second copy.
    """
    if not isinstance(family, Decoder) or family.header.arch not in _ARCHITECTURES:
        return []
    top = Scope(weights, [], new=f"blk.{family.layers}.")
    last = f"model.layers.{family.layers}."
    if "mtp.pre_fc_norm_hidden.weight" in top:  # Qwen
        at, layer = top.within("mtp."), top.within("mtp.layers.0.")
        projection, norms = "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    elif "mtp.layers.0.hnorm.weight" in top:  # Nemotron
        at = layer = top.within("mtp.layers.")
        projection, norms = "0.eh_proj", ("0.enorm", "0.hnorm", "1.final_layernorm")
    elif f"{last}hnorm.weight" in top:  # DeepSeek and GLM
        at = layer = top.within(last)
        projection, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
    else:
        return []
    try:
        if isinstance(family, Qwen4Exp):
            family.draft_head_ends(at.within("", "nextn."))
        else:
            at.copy(projection, "nextn.eh_proj", family.width, 2 * family.width)
            for old, new in zip(norms, _NORMS, strict=True):
                family.norm(at, old, f"nextn.{new}", family.width)
        if family.header.arch == "nemotron_h_moe":
            _two_blocks(family, layer)
        else:
            family.layer(layer, family.layers)
    except (ModelFileError, UnsupportedModelError) as error:
        warnings.warn(f"The draft head is left out, which changes only the speed: {error}", stacklevel=2)
        return []
    _add_keys(family)
    return top.tensors


def _two_blocks(family: Family, at: Scope) -> None:
    """Each of Nemotron's layers is one block. Its head has two, attention and experts, which GGUF joins."""
    for part, key in enumerate(("attention.head_count_kv", "feed_forward_length")):
        own = replace(at.within(f"{part}."), tensors=[])
        family.layer(own, int(np.argmax(family.keys[key])))  # like the first layer of that kind
        for tensor in own.tensors:
            name = tensor.name.replace("attn_norm", "post_attention_norm") if part else tensor.name
            at.tensors.append(replace(tensor, name=name))


def _add_keys(family: Family) -> None:
    keys, prefix = family.header.kv_data[0], f"{family.header.arch}."
    keys[prefix + "block_count"].value += 1
    for name, choose in _BY_LAYER.items():
        if (key := keys.get(prefix + name)) and isinstance(key.value, list):
            key.value = [*key.value, choose(key.value)]
    family.header.add_uint32(prefix + "nextn_predict_layers", 1)


def without_draft_head(keys: Mapping[str, gguf.GGUFValue]) -> dict[str, gguf.GGUFValue]:
    """A converted file's keys as they follow from the checkpoint's small files, which do not show a head."""
    out = dict(keys)
    for prefix in (f"{name}." for name in _ARCHITECTURES if f"{name}.nextn_predict_layers" in keys):
        del out[prefix + "nextn_predict_layers"]
        if key := out.get(prefix + "block_count"):
            out[prefix + "block_count"] = replace(key, value=key.value - 1)
        for name in _BY_LAYER:
            if (key := out.get(prefix + name)) and isinstance(key.value, tuple):
                out[prefix + name] = replace(key, value=key.value[:-1])
    return out
