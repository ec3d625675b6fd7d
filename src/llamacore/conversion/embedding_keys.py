"""How an embedding model or a reranker treats a text, as GGUF keys: its pooling, length and prompts.

GGUF has a standard key only for the pooling. The others are our own, and llama.cpp ignores them.
"""

import json
from pathlib import Path

from gguf import GGUFWriter, PoolingType

from llamacore.conversion.families import Family
from llamacore.conversion.folder import (
    CONFIG,
    DENSE_WEIGHTS,
    MODULES,
    PROMPTS,
    SENTENCE_CONFIG,
    TOKENIZER_CONFIG,
    WEIGHTS,
    Json,
    count,
    parsing,
    read_json,
)
from llamacore.conversion.rerankers import add_qwen_reranker, add_scoring, is_qwen_reranker
from llamacore.errors import UnsupportedModelError

_PREFIX = "llamacore.embedding."
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAG = "pooling_mode_"  # older versions have a flag for each mode
_FLAG_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}


def add_embedding_keys(family: Family, folder: Path) -> None:
    """Add what sentence-transformers would apply. A model that generates text gets nothing."""
    header, context_length = family.header, family.context
    if (folder / MODULES).exists():
        _add_modules(family, folder)
    elif is_qwen_reranker(family, folder):
        add_qwen_reranker(family, folder)
    if f"{header.arch}.pooling_type" not in header.kv_data[0]:
        return
    settings, tokenizer = read_json(folder / SENTENCE_CONFIG), read_json(folder / TOKENIZER_CONFIG)
    if settings.get("do_lower_case") and not tokenizer.get("do_lower_case"):
        raise UnsupportedModelError(
            f"{folder / SENTENCE_CONFIG} sets do_lower_case for a tokenizer that keeps case, "
            "which GGUF cannot express"
        )
    with parsing(f"The maximum length in {folder}"):
        length = settings.get("max_seq_length") or tokenizer.get("model_max_length") or context_length
        if 0 < length < context_length:
            header.add_uint32(_PREFIX + "max_length", int(length))
    if not family.answers:  # whose prompt is in the template
        with parsing(folder / PROMPTS):
            _add_prompts(header, read_json(folder / PROMPTS))


def _add_prompts(header: GGUFWriter, settings: Json) -> None:
    prompts, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
    header.add_array(_PREFIX + "prompt_names", list(prompts))
    header.add_array(_PREFIX + "prompts", [str(prompt or "") for prompt in prompts.values()])
    if default is not None:
        if default not in prompts:
            raise ValueError(f"default_prompt_name is {default!r}, which is not among its prompts")
        header.add_string(_PREFIX + "default_prompt_name", default)
    if settings.get("truncate_dim"):
        header.add_uint32(_PREFIX + "dimensions", count(settings, "truncate_dim"))


def _add_modules(family: Family, folder: Path) -> None:
    with parsing(folder / MODULES):
        normalized = False
        for module in json.loads((folder / MODULES).read_bytes()):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                _add_pooling(family.header, folder / module["path"] / CONFIG)
            elif kind == "LogitScore":
                add_scoring(family, folder, _settings(folder / module["path"] / CONFIG))
            elif kind == "Dense" and family.has_dense and not normalized:
                _add_dense(family, folder, module["path"])
            elif kind not in ("Transformer", "Normalize"):
                raise UnsupportedModelError(
                    f"{folder / MODULES} has a {kind} module, which GGUF cannot express"
                )
            normalized |= kind == "Normalize"
    shapes = list(family.dense.values())
    if shapes and shapes != [(shapes[0][0], family.width), (family.width, shapes[0][0])]:
        raise UnsupportedModelError(
            f"{folder / MODULES} has Dense modules of the shapes {shapes}; "
            "GGUF has two, which end at the model's width"
        )


def _settings(path: Path) -> Json:
    with parsing(path):
        if not path.exists():
            raise ValueError("the file is missing")
        return read_json(path)


def _add_dense(family: Family, folder: Path, module: str) -> None:
    path = folder / module / CONFIG
    with parsing(path):
        settings = _settings(path)
        activation = settings.get("activation_function", "Tanh")
        if settings.get("bias", True) or settings.get("use_residual") or not activation.endswith("Identity"):
            raise UnsupportedModelError(f"{path} is more than a plain matrix, which GGUF cannot express")
        if folder / module / WEIGHTS not in folder.glob(DENSE_WEIGHTS):
            raise ValueError(f"the module has no {WEIGHTS}")
        rows, cols = family.dense[module] = count(settings, "out_features"), count(settings, "in_features")
    prefix = f"{family.header.arch}.dense_{len(family.dense) + 1}_feat_"
    family.header.add_uint32(prefix + "in", cols)
    family.header.add_uint32(prefix + "out", rows)


def _add_pooling(header: GGUFWriter, path: Path) -> None:
    with parsing(path):
        settings = _settings(path)
        flags = [
            key.removeprefix(_FLAG) for key, value in settings.items() if key.startswith(_FLAG) and value
        ]
        stated = settings.get("pooling_mode") or [_FLAG_NAMES.get(flag, flag) for flag in flags] or "mean"
        modes = [stated] if isinstance(stated, str) else stated
        if len(modes) > 1 or modes[0] not in _MODES:
            raise UnsupportedModelError(
                f"{path} pools by {' and '.join(modes)}; GGUF has one of {', '.join(_MODES)}"
            )
        header.add_pooling_type(_MODES[modes[0]])
        if not settings.get("include_prompt", True):
            header.add_bool(_PREFIX + "include_prompt", False)
