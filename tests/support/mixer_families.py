"""The cases of families.py with latent attention, short convolutions or Mamba-2."""

_DECODER = {"max_position_embeddings": 512, "intermediate_size": 96, "num_key_value_heads": 2}
_ROPE = {"rope_theta": 500.0}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_FULL, _MAMBA = "full_attention", "linear_attention"
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_ROUTED |= {"routed_scaling_factor": 1.5}
_GROUPS = {"n_group": 4, "topk_group": 2}

_LATENT = _DECODER | _ROUTED | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 96}
_LATENT |= {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48}
_LFM2 = _DECODER | {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"], "rope_parameters": _ROPE}
_GRANITE = _DECODER | {
    "num_hidden_layers": 3,
    "layer_types": [_MAMBA, _FULL, _MAMBA],
    "shared_intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.4,
    "rms_norm_eps": 0.01,  # which is large enough to matter
}
_NEMOTRON = _DECODER | {
    "num_hidden_layers": 4,
    "layers_block_type": [_MAMBA, _FULL, _MAMBA, "mlp"],
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,  # one strip and a half
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}

# name: (model_type, settings)
DECODERS = {
    "deepseek2": (
        "deepseek_v3",
        _LATENT | _GROUPS | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 32, "intermediate_size": 130}),
    "lfm2moe": (
        "lfm2_moe",
        _LFM2
        | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "granitehybrid": ("granitemoehybrid", _GRANITE),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON
        | _ROUTED
        | {"layers_block_type": [_MAMBA, "moe", _FULL, _MAMBA], "moe_shared_expert_intermediate_size": 64}
        | {"moe_latent_size": 32},
    ),
}
# name: (a family's name, other settings)
VARIANTS = {
    "deepseek2-halves": ("deepseek2", {"rope_interleave": False, "kv_lora_rank": 40, "attention_bias": True}),
    "lfm2-biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    "granitehybrid-moe": (
        "granitehybrid",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "position_embedding_type": "rope"},
    ),
    "nemotron_h_moe-wide": ("nemotron_h_moe", _GROUPS | {"moe_latent_size": None}),
}
# Other model types that give one of the families.
KINDS = {
    "deepseek-v2": (
        "deepseek_v2",
        _LATENT
        | _GROUPS
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", _LATENT | {"rope_parameters": _ROPE}),
}
REPRESENTATIVES = [
    "deepseek2",  # latent attention, and routing by groups
    "lfm2",  # short convolutions
    "nemotron_h_moe",  # Mamba-2, and narrow experts without a gate
]
TEXT_SEEDS = {
    "deepseek2": 52,
    "deepseek2-halves": 29,
    "deepseek-v2": 3,
    "glm4-moe-lite": 39,
    "lfm2moe": 34,
    "granitehybrid-moe": 14,
    "nemotron_h_moe": 10,
    "nemotron_h_moe-wide": 12,
}
