"""From the image encoder of a checkpoint to an mmproj file."""

from pathlib import Path

import gguf

from llamacore.conversion.families.family import add_keys
from llamacore.conversion.families.image_encoders import ENCODERS
from llamacore.conversion.families.image_encoders.encoder import TANH_GELU, ImageEncoder, find
from llamacore.conversion.families.image_encoders.pixtral import Pixtral
from llamacore.conversion.folder import (
    CONFIG,
    PROCESSOR_FILES,
    Json,
    Snapshot,
    parsing,
    read_json,
)
from llamacore.conversion.weights import Scope, Weights
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.progress import Progress
from llamacore.quantizing.encoder import write_model
from llamacore.quantizing.recipe import Recipe


def has_encoder(folder: Path) -> bool:
    """Whether the checkpoint has an image encoder of a kind that can be converted."""
    config = read_json(folder / CONFIG)
    return bool(config.get("vision_config")) and str(config.get("model_type")) in ENCODERS


def convert_encoder(folder: Path, out: Path, progress: Progress = False) -> None:
    """Write the checkpoint's image encoder to `out`, with its matrices in F16."""
    snapshot = Snapshot(folder)
    if not has_encoder(folder):
        raise UnsupportedModelError(
            f"{folder} has no image encoder that llamacore converts. It has those of {', '.join(ENCODERS)}"
        )
    config, processor = read_json(folder / CONFIG), _processor(folder)
    with parsing(f"{folder / CONFIG} or its image processor's"):
        encoder = ENCODERS[config["model_type"]](config, processor)
        header = _header(encoder)
        if isinstance(encoder, Pixtral):
            added = read_json(folder / "tokenizer.json")["added_tokens"]
            encoder.processor["break_id"] = {token["content"]: token["id"] for token in added}["[IMG_BREAK]"]
    top = Scope(Weights(snapshot), [])
    tower = find(top, encoder.patches)
    encoder.tensors(top, tower)
    if unused := [name for name in top.weights.unused if name.startswith(tower.old)]:
        raise UnsupportedModelError(
            f"{folder} has a tensor that an mmproj file has no place for: {min(unused)}"
        )
    snapshot.check()
    in_float32 = {tensor.name for tensor in top.tensors if "_embd" in tensor.name}
    write_model(out, header.kv_data[0], top.tensors, Recipe("F16"), progress, in_float32)


def _processor(folder: Path) -> Json:
    """Since version 5, transformers saves the settings for images within those of the whole processor."""
    own, whole = (read_json(folder / name) for name in PROCESSOR_FILES)
    settings = whole.get("image_processor") or own
    if not settings or not isinstance(settings, dict):
        raise ModelFileError(f"{folder} does not say how to prepare images: it needs {PROCESSOR_FILES[0]}")
    return {key: value for key, value in settings.items() if value is not None}


def _header(encoder: ImageEncoder) -> gguf.GGUFWriter:
    activation = encoder.config["hidden_act"]
    if activation not in ("silu", "gelu", TANH_GELU):
        raise UnsupportedModelError(f"{CONFIG} gives the image encoder the activation {activation!r}")
    header = gguf.GGUFWriter(None, "clip")
    header.add_type("mmproj")
    flag = "use_silu" if activation == "silu" else "use_gelu"
    exact = {"vision.gelu_exact": True} if activation == "gelu" else {}
    keys = {f"vision.{key}": value for key, value in encoder.keys.items()}
    add_keys(
        header, {"has_vision_encoder": True, "projector_type": encoder.projector, flag: True} | exact | keys
    )
    return header
