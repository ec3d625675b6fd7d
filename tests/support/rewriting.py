"""Changed copies of F32 GGUF files, and LoRA adapters for them."""

import gguf
import numpy as np

from llamacore import Lora, Model

RANK, ALPHA = 5, 10.0
UNTOUCHED = ("position_embd", "per_layer_token_embd", "conv1d", "shortconv.conv", "ssm_norm")


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def write(writer, tensors):
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(source, out, change=lambda tensors: None, keys=None):
    """`change` edits the dict of tensors in place."""
    fields, keys, tensors = gguf.GGUFReader(source).fields, keys or {}, tensors_of(source)
    writer = gguf.GGUFWriter(out, fields["general.architecture"].contents())
    for key, field in fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in keys:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    change(tensors)
    write(writer, tensors)
    return out


def write_adapter(out, architecture, tensors, alpha=0.0):
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    write(writer, tensors)
    return out


def adapter_for(path, folder, seed=0, scale=1.0):
    """An adapter for every matrix, and the model with it merged in."""
    rng, factors, changes = np.random.default_rng(seed), {}, {}
    for name, weight in tensors_of(path).items():
        if weight.ndim != 2 or not name.endswith(".weight") or any(part in name for part in UNTOUCHED):
            continue
        left, right = (np.float16(rng.normal(0, 0.08, (size, RANK))) for size in weight.shape)
        a, b = (left, right) if name == "token_embd.weight" else (right.T.copy(), left)
        factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        changes[name] = weight + scale * ALPHA / RANK * (np.float32(left) @ np.float32(right).T)
    adapter = write_adapter(folder / f"lora{seed}.gguf", Model(path).architecture, factors, ALPHA)
    return Lora(adapter, scale), rewrite(
        path, folder / f"merged{seed}.gguf", lambda tensors: tensors.update(changes)
    )
