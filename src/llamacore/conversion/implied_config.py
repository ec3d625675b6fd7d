"""The way back from a GGUF file to the families that could have written it."""

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from llamacore.conversion.families import FAMILIES, Family
from llamacore.conversion.families.family import CONFIG_KEYS
from llamacore.conversion.families.gemma import Gemma2
from llamacore.conversion.families.gemma4 import Gemma4
from llamacore.conversion.folder import Json
from llamacore.errors import LlamacoreError

# The keys that decide the shapes of matrices or the order of their rows, with the names that configs use.
_FIELDS = {
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size n_inner ffn_hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads num_kv_heads",
    "attention.key_length": "head_dim global_head_dim",
    "attention.key_length_swa": "head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "expert_count": "num_experts enable_moe_block",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_intermediate_size shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
    "ssm.state_size": "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
}
# What a family would otherwise assume, and the file has not. A tied head has an adapter of its own.
_DEFAULTS = {
    "tie_word_embeddings": False,
    "num_experts": 0,
    "q_lora_rank": 0,
    "first_k_dense_replace": 0,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "block_auto_adjust_ff_dim": False,
    "new_decoder_architecture": True,
}
# A layer's kind, by the first of these tensors that it has.
_KINDS = {
    "ssm_out": "linear_attention",
    "shortconv.out_proj": "conv",
    "attn_output": "full_attention",
    "ffn_gate_inp": "moe",
    "ffn_down": "mlp",
}


def families_of(metadata: Mapping[str, Any], tensors: Container[str], vocab_size: int) -> list[Family]:
    """Each places a checkpoint's matrices as this file has them. Their other settings mean nothing."""
    unfit = suppress(LlamacoreError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
    families = []
    with unfit:
        config = _config(metadata, tensors) | {"vocab_size": vocab_size}
        for kind in dict.fromkeys(FAMILIES.values()):
            with unfit:
                families.append(kind(config))
    return [family for family in families if family.architecture() == metadata["general.architecture"]]


def _config(metadata: Mapping[str, Any], tensors: Container[str]) -> Json:
    keys, recorded = (
        {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        for prefix in (f"{metadata['general.architecture']}.", CONFIG_KEYS)
    )
    layers = keys["block_count"] - keys.get("nextn_predict_layers", 0)
    kinds = [
        next((kind for name, kind in _KINDS.items() if f"blk.{index}.{name}.weight" in tensors), "")
        for index in range(layers)
    ]
    config: Json = _DEFAULTS | {"num_hidden_layers": layers, "layer_types": kinds}
    for key, names in _FIELDS.items():
        if key in keys:  # a list has 0 for the layers that the key does not concern
            config |= dict.fromkeys(names.split(), next(filter(None, _by_layer(keys[key], 1)), 0))
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.setdefault("head_dim", width // heads)
    config.setdefault("num_key_value_heads", heads)
    config["query_pre_attn_scalar"] = width // heads if layers == Gemma2.layers_of_27b else head_size
    if inner := config.get("intermediate_size"):
        config["expansion_ratio"] = inner / width
    if not keys.get("expert_count"):
        config["shared_intermediate_size"] = inner
    if "mlp" in kinds:
        config["intermediate_size"] = _by_layer(keys["feed_forward_length"], layers)[kinds.index("mlp")]
    if "attention.key_length_mla" in keys:
        config["qk_nope_head_dim"] = keys["attention.key_length_mla"] - keys["rope.dimension_count"]
    if "linear_attention" in kinds:
        config["mamba_expand"] = keys["ssm.inner_size"] // width
        config["mamba_head_dim"] = keys["ssm.inner_size"] // keys["ssm.time_step_rank"]
    if metadata["general.architecture"] == Gemma4.arch:
        slides = keys["attention.sliding_window_pattern"]
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        inners, kv_heads = (
            _by_layer(keys[key], 1) for key in ("feed_forward_length", "attention.head_count_kv")
        )
        config["use_double_wide_mlp"] = inners[0] != inners[-1]
        config["attention_k_eq_v"] = f"blk.{slides.index(False)}.attn_v.weight" not in tensors
        config["num_global_key_value_heads"] = kv_heads[-1]
    return config | recorded


def _by_layer(value: Any, layers: int) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] * layers
