"""Adapters as peft saves them, made without it."""

import json
import re

import numpy as np
from families import weights_of
from safetensors.numpy import save_file

# Tables, experts and their routers, and what the engine keeps as vectors or multiplies head by head.
_NOT_ADAPTED = (
    r"embed|wte|wpe|conv1d|conv\.conv|experts\.\d|router|\.gate\.|shared_expert_gate|kv_b_proj|vision"
)


def write_peft(folder, factors, **config):
    folder.mkdir()
    tensors = {f"base_model.model.{name}": np.float32(values) for name, values in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2} | config))
    return folder


def peft_for(checkpoint, folder, transposed=False):
    """An adapter for every linear layer, and those layers' weights with it merged in."""
    rng, factors, merged = np.random.default_rng(0), {}, {}
    for key, weight in weights_of(checkpoint).items():
        if weight.ndim == 2 and key.endswith(".weight") and not re.search(_NOT_ADAPTED, key):
            rows, columns = weight.T.shape if transposed else weight.shape
            b, a = rng.normal(0, 0.08, (rows, 4)), rng.normal(0, 0.08, (4, columns))
            factors |= {key[:-6] + "lora_A.weight": a, key[:-6] + "lora_B.weight": b}
            merged[key] = np.ascontiguousarray(
                np.float32(weight) + 2 * (a.T @ b.T if transposed else b @ a), np.float32
            )
    return write_peft(folder, factors, lora_alpha=8), merged
