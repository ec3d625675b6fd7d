"""Small random Llama checkpoints, and a reader for what they convert to."""

import json
import os

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from llamacore import _core
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf
from llamacore.prepare import convert

CONFIG = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
MERGES = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["1", "2"]]
BOS, EOS, EOT, NOTE = 260, 261, 262, 263


def added_token(index, content, *, special=True, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": index, "content": content, "special": special} | plain | flags


def byte_level_tokenizer():
    alphabet = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
    texts = alphabet + ["".join(pair) for pair in MERGES]
    return {
        "version": "1.0",
        "added_tokens": [
            added_token(BOS, "<bos>"),
            added_token(EOS, "<eos>"),
            added_token(EOT, "<turn>"),
            added_token(NOTE, "<a note>", special=False),
        ],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(texts)}, "merges": MERGES},
    }


def random_weights(config, dtype):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (vocab, width)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if len(shape) == 2 and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    return {name: rng.normal("norm" in name, 0.15, shape).astype(dtype) for name, shape in shapes.items()}


def make_checkpoint(folder, *, dtype=ml_dtypes.bfloat16, shards=1, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    edit(folder / "config.json", **config)
    edit(folder / "tokenizer.json", **byte_level_tokenizer())
    edit(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>")
    weights = random_weights(config, dtype)
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
    edit(folder / "model.safetensors.index.json", weight_map=places, metadata={})
    return folder


def edit(path, **changes):
    fields = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(fields | changes))


def edit_weights(folder, changes):
    """Replace or add tensors, or remove those that map to None."""
    weights = load_file(folder / "model.safetensors") | changes
    (folder / "model.safetensors").unlink()
    save_file({name: w for name, w in weights.items() if w is not None}, folder / "model.safetensors")


def converted(folder, **options):
    return convert(folder, folder.with_suffix(".gguf"), **options)


def age(entry):
    """Make a cached conversion what the first release left: no stamp, window or embedding settings."""
    keys, tensors = read_model(entry)
    if window := keys.pop("llama.attention.sliding_window", None):
        keys["llama.context_length"] = window
    write_gguf(
        entry, {key: value for key, value in keys.items() if not key.startswith("llamacore.")}, tensors
    )
    entry.with_suffix(".stamp").unlink()
    return entry


def read_keys(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def read_formats(path):
    return {tensor.name: tensor.format for tensor in _core.Gguf(os.fsencode(path)).tensors}


def read_tensors(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
