"""Small checkpoints with a draft head, and a look at what the head computes."""

import json
import re
from typing import NamedTuple

import numpy as np
from families import _add_tokenizer, weights_of, write_checkpoint
from safetensors.numpy import save_file

import llamacore
from llamacore import _core
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf

FAMILIES = ["qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2", "nemotron_h_moe"]


class Layout(NamedTuple):
    layers: dict[int, str]  # each of the head's, by the model's layer that it is made from
    projection: str
    norms: list[str]  # of the embedding, the state and the result


def layout_of(family, weights):
    found = [re.match(r"\w+\.layers\.(\d+)\.(.*)", name) for name in weights]
    parts = [(int(each[1]), each[2]) for each in found if each and not each[0].startswith("mtp")]
    attention = max(index for index, name in parts if name.endswith("o_proj.weight"))
    if family.startswith("qwen"):
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        return Layout({attention: "mtp.layers.0."}, "mtp.fc", norms)
    if family.startswith("nemotron"):
        experts, at = max(index for index, name in parts if "experts" in name), "mtp.layers.0."
        norms = [f"{at}enorm", f"{at}hnorm", "mtp.layers.1.final_layernorm"]
        return Layout({attention: at, experts: "mtp.layers.1."}, f"{at}eh_proj", norms)
    at = f"model.layers.{max(parts)[0] + 1}."
    return Layout({attention: at}, f"{at}eh_proj", [f"{at}enorm", f"{at}hnorm", f"{at}shared_head.norm"])


def add_head(family, folder, *, often_right=False):
    """The head's layers are the model's last of their kind, with the matrices negated.

    If the head is to be `often_right`, the next token depends mostly on the last one.
    """
    weights, rng = weights_of(folder), np.random.default_rng(1)
    width, layout = (
        json.loads((folder / "config.json").read_text())["hidden_size"],
        layout_of(family, weights),
    )
    for name, weight in list(weights.items()):
        if (found := re.match(r"\w+\.layers\.(\d+)\.(.*)", name)) and int(found[1]) in layout.layers:
            weights[layout.layers[int(found[1])] + found[2]] = -weight if weight.ndim > 1 else weight
    neutral, norms = 0 if family.startswith("qwen") else 1, [f"{name}.weight" for name in layout.norms]
    weights[f"{layout.projection}.weight"] = rng.normal(0, 0.1, (width, 2 * width))
    weights |= {name: rng.normal(neutral, 0.2, width) for name in norms}
    if family == "qwen4exp":
        _widen_to_streams(weights, rng)
    if often_right:
        weights["model.embed_tokens.weight"] *= 80
        weights[f"{layout.projection}.weight"] += 10 * np.eye(width, 2 * width)
        weights[norms[0]][:], weights[norms[2]] = neutral, weights["model.norm.weight"]
    weights = {name: w if w.dtype == np.int64 else np.array(w, np.float32) for name, w in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return layout


def _widen_to_streams(weights, rng):
    """The head's last mixer is the model's, with its matrices negated."""
    for name in [name for name in weights if name.startswith("model.hyper_connection_mixer.")]:
        weights[name.replace("model.", "mtp.")] = weights[name] * (-1 if weights[name].ndim > 1 else 1)
    del weights["mtp.norm.weight"]
    halves = np.hsplit(weights.pop("mtp.fc.weight"), 2)
    weights["mtp.fc_embedding.weight"], weights["mtp.fc_hidden.weight"] = map(np.ascontiguousarray, halves)
    all_streams = weights["mtp.hyper_connection_mixer.hc_norm.weight"].size
    weights["mtp.pre_fc_norm_hidden.weight"] = rng.normal(0, 0.2, all_streams)


def write_with_head(family, folder, **options):
    """Returns the F32 GGUF file."""
    add_head(family, write_checkpoint(family, folder), **options)
    return llamacore.convert(folder, folder.with_suffix(".gguf"), quantize="F32")


def split(path, folder, head_name="mtp-m-F32.gguf"):
    """`write_with_head("qwen35moe")`'s model and head in two files, as they are published."""
    keys, tensors = read_model(path)
    write_gguf(folder / head_name, keys, [t for t in tensors if t.name.startswith(("blk.3", "token", "out"))])
    keys["qwen35moe.block_count"].value -= keys.pop("qwen35moe.nextn_predict_layers").value
    write_gguf(folder / "m-F32.gguf", keys, [t for t in tensors if not t.name.startswith("blk.3")])
    return folder / "m-F32.gguf", folder / head_name


def write_assistant(folder, model_folder):
    """Gemma 4's assistant for the checkpoint in `model_folder`, with one layer of each kind."""
    theirs = json.loads((model_folder / "config.json").read_text())
    model_width, width, inner, heads = theirs["hidden_size"], 32, 64, theirs["num_attention_heads"]
    full = list(theirs["per_layer_config"].values())[-1]
    text = theirs | {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "per_layer_config": {"1": full},
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
    }
    shapes = {
        "model.embed_tokens.weight": (text["vocab_size"], width),
        "model.norm.weight": (width,),
        "pre_projection.weight": (width, 2 * model_width),
        "post_projection.weight": (model_width, width),
    }
    for index, size in enumerate((text["head_dim"], full["head_dim"])):
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        own = {f"{norm}_layernorm.weight": (width,) for norm in norms} | {
            "layer_scalar": (1,),
            "self_attn.q_norm.weight": (size,),
            "self_attn.q_proj.weight": (heads * size, width),
            "self_attn.o_proj.weight": (width, heads * size),
            "mlp.gate_proj.weight": (inner, width),
            "mlp.up_proj.weight": (inner, width),
            "mlp.down_proj.weight": (width, inner),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    rng = np.random.default_rng(2)
    weights = {
        name: np.float32(rng.normal(len(shape) == 1, 0.125, shape) / (6 if re.search("q_norm", name) else 1))
        for name, shape in shapes.items()
    }
    folder.mkdir()
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": model_width, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _add_tokenizer("gemma4_text", folder)
    return llamacore.convert(folder, folder.with_suffix(".gguf"), quantize="F32")


def head_logits(model, tokens, count=3, chunks=(40, 5), vocabulary=None):
    """The head's draft tokens after `tokens`, and their logits. The model takes the text in these chunks."""
    runtime, policy = model._runtime, _core.DraftPolicy()
    sequence = runtime.disposable_state().sequence
    for chunk in np.split(np.array(tokens[:-1]), np.cumsum(chunks)):
        runtime.engine.step([_core.Span(sequence, chunk.tolist(), 0, policy=policy)])
    return runtime.engine.core.draft(sequence, tokens[-1], count, vocabulary or runtime.vocab_size)


def record_policies(monkeypatch):
    """Returns a list that gains the policy, with its counts of draft tokens, of each job that has a head.

    They read no clock, so the counts are the same every time.
    """
    policies, make = [], _core.DraftPolicy
    monkeypatch.setattr(_core, "DraftPolicy", lambda: policies.append(make(timed=False)) or policies[-1])
    return policies
