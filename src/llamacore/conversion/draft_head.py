"""A checkpoint's draft head (multi-token prediction), which GGUF stores as one more layer."""

import warnings
from collections.abc import Mapping
from typing import Any

import gguf

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.family import Family
from llamacore.conversion.weights import Scope, Weights
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import Tensor

# The architectures in which llama.cpp, too, expects such a layer.
_ARCHITECTURES = ("deepseek2", "glm4moe", "qwen35", "qwen35moe", "qwen3next")
_NORMS = ("enorm", "hnorm", "shared_head_norm")


def add_draft_head(family: Family, weights: Weights) -> list[Tensor]:
    """The tensors of the checkpoint's head, if it has one. The family's header then gains its keys.

    Of several layers the first is kept, which drafts every token. It uses the model's embeddings and output
    matrix, of which some checkpoints hold a second copy.
    """
    if not isinstance(family, Decoder) or family.header.arch not in _ARCHITECTURES:
        return []
    top = Scope(weights, [], new=f"blk.{family.layers}.")
    last = top.within(f"model.layers.{family.layers}.")
    if "mtp.pre_fc_norm_hidden.weight" in top:
        at, layer = top.within("mtp."), top.within("mtp.layers.0.")
        projection, norms = "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    elif "hnorm.weight" in last:
        at = layer = last
        projection, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
    else:
        return []
    try:
        at.copy(projection, "nextn.eh_proj", family.width, 2 * family.width)
        for old, new in zip(norms, _NORMS, strict=True):
            family.norm(at, old, f"nextn.{new}", family.width)
        family.layer(layer, family.layers)
    except (ModelFileError, UnsupportedModelError) as error:
        warnings.warn(f"The draft head is left out, which changes only the speed: {error}", stacklevel=2)
        return []
    _add_keys(family)
    return top.tensors


def _add_keys(family: Family) -> None:
    keys, prefix = family.header.kv_data[0], f"{family.header.arch}."
    keys[prefix + "block_count"].value += 1
    if recurrent := keys.get(prefix + "attention.recurrent_layers"):
        recurrent.value = [*recurrent.value, False]
    family.header.add_uint32(prefix + "nextn_predict_layers", 1)


def without_draft_head(keys: Mapping[str, gguf.GGUFValue]) -> dict[str, gguf.GGUFValue]:
    """A converted file's keys as they follow from the checkpoint's small files, which do not show a head."""
    out = dict(keys)
    prefix = f"{keys['general.architecture'].value}." if "general.architecture" in keys else ""
    if prefix[:-1] in _ARCHITECTURES and prefix + "nextn_predict_layers" in out:
        del out[prefix + "nextn_predict_layers"]
        for name in ("block_count", "attention.recurrent_layers"):
            if key := out.get(prefix + name):
                value: Any = key.value - 1 if name == "block_count" else key.value[:-1]
                out[prefix + name] = gguf.GGUFValue(value, key.type, key.sub_type)
    return out
