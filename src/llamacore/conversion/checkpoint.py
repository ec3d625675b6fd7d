"""From a checkpoint folder to a GGUF file: the part that all model families share."""

from dataclasses import replace
from pathlib import Path

import gguf

from llamacore.conversion.draft_head import add_draft_head, without_draft_head
from llamacore.conversion.embedding_keys import add_embedding_keys
from llamacore.conversion.families import FAMILIES, Family
from llamacore.conversion.families.qwen4 import HASH_KEYS
from llamacore.conversion.folder import (
    CONFIG,
    GENERATION,
    Json,
    Snapshot,
    count,
    names_in,
    number,
    parsing,
    read_json,
    require_checkpoint,
)
from llamacore.conversion.tokenizer_keys import add_tokenizer
from llamacore.conversion.vocabulary import read_vocabulary
from llamacore.conversion.weights import Weights
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.reader import read_model
from llamacore.formats.writer import Tensor, encode_value
from llamacore.progress import Progress
from llamacore.quantizing.encoder import write_model
from llamacore.quantizing.recipe import Recipe


def check_convertible(folder: Path) -> None:
    """Raise what can be known without the weights, so that they are not downloaded in vain."""
    _family(folder)
    read_vocabulary(folder)


def is_converted(folder: Path, path: Path) -> bool:
    """Whether the GGUF file has the keys that the checkpoint in `folder` would be given today."""
    try:
        stored, _ = read_model(path)
    except (FileNotFoundError, ModelFileError):
        return False
    family = _family(folder)
    _add_text_keys(family, folder, "model")
    wanted, found = (
        {
            key: encode_value(value)
            for key, value in keys.items()
            if not key.startswith(("general.", *HASH_KEYS))
        }
        for keys in (family.header.kv_data[0], without_draft_head(stored))
    )
    return wanted == found


def convert_folder(snapshot: Snapshot, name: str, out: Path, recipe: Recipe, progress: Progress) -> None:
    """Write the checkpoint to `out` as the model `name`, from its files as they were in the snapshot."""
    try:
        _convert(snapshot, name, out, recipe, progress)
    except Exception:
        snapshot.check()  # a file that is being replaced can seem to have any fault
        raise


def _convert(snapshot: Snapshot, name: str, out: Path, recipe: Recipe, progress: Progress) -> None:
    folder = snapshot.folder
    require_checkpoint(names_in(folder), folder)
    family = _family(folder)
    weights = Weights(snapshot, family.dense)
    tensors = family.tensors(weights) + add_draft_head(family, weights)
    if weights.unused:
        raise UnsupportedModelError(
            f"{folder} has tensors that the {family.header.arch} architecture has no place for: "
            f"{min(weights.unused)} ({len(weights.unused)} in all)"
        )
    _add_text_keys(family, folder, name)
    snapshot.check()  # from here on only weights are read, and each read checks its own file
    # Weights that were trained in a format would only grow or lose in another. F32 alone decodes them.
    if recipe.mix == "F32":
        tensors = list(map(_decoded, tensors))
    kept = {tensor.name for tensor in tensors if tensor.format != "F32"}
    write_model(out, family.header.kv_data[0], tensors, recipe, progress, kept)


def _add_text_keys(family: Family, folder: Path, name: str) -> None:
    """Add the model's name, its sampling settings and its tokenizer."""
    family.header.add_type("model")
    family.header.add_name(name)
    generation = read_json(folder / GENERATION)
    with parsing(folder / GENERATION):
        _add_sampling(family.header, generation)
    add_tokenizer(family.header, folder, family.vocab_size, family.config, generation)


def _decoded(tensor: Tensor) -> Tensor:
    kind = gguf.GGMLQuantizationType[tensor.format]
    return replace(tensor, format="F32", chunks=lambda: (gguf.dequantize(r, kind) for r in tensor.chunks()))


def _family(folder: Path) -> Family:
    config = read_json(folder / CONFIG)
    with parsing(folder / CONFIG):
        if config["model_type"] not in FAMILIES:
            raise UnsupportedModelError(
                f"{folder / CONFIG} has the model_type {config['model_type']!r}, and llamacore converts "
                f"only {', '.join(FAMILIES)}"
            )
        kind = FAMILIES[config["model_type"]]
        quantization = config.get("quantization_config")
        if quantization and quantization["quant_method"] != (kind.quantization or "fp8"):
            raise UnsupportedModelError(
                f"{folder / CONFIG} has a quantization_config; use a checkpoint in F32, F16, BF16 or FP8"
            )
        family = kind(_text_config(config))
    add_embedding_keys(family, folder)
    return family


def _text_config(config: Json) -> Json:
    """Of a multimodal checkpoint, the text model's settings and those of the whole that concern it."""
    if "text_config" not in config:
        return config
    ids = ("bos_token_id", "eos_token_id", "pad_token_id")
    shared = ("tie_word_embeddings", *ids, "backbone_hidden_size", "vision_config")
    return dict(config["text_config"]) | {key: config[key] for key in shared if config.get(key) is not None}


def _add_sampling(header: gguf.GGUFWriter, generation: Json) -> None:
    if generation.get("repetition_penalty") is not None:
        header.add_sampling_penalty_repeat(number(generation, "repetition_penalty"))
    if generation.get("do_sample") is False:  # transformers then ignores the rest
        return
    if generation.get("top_k") is not None:
        header.add_sampling_top_k(0 if generation["top_k"] in (0, -1) else count(generation, "top_k"))
    for source, target in (("temperature", "temp"), ("top_p", "top_p"), ("min_p", "min_p")):
        if generation.get(source) is not None:
            header.add_float32(f"general.sampling.{target}", number(generation, source))
