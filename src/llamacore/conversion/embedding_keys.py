"""How an embedding model or a reranker treats a text, as GGUF keys: its pooling, length and prompts.

GGUF has a standard key only for the pooling. The others are our own, and llama.cpp ignores them.
"""

import json
from pathlib import Path

from gguf import GGUFWriter, PoolingType

from llamacore.conversion.folder import (
    CONFIG,
    MODULES,
    PROMPTS,
    SENTENCE_CONFIG,
    TOKENIZER_CONFIG,
    Json,
    count,
    parsing,
    read_json,
)
from llamacore.errors import UnsupportedModelError

_PREFIX = "llamacore.embedding."
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAG = "pooling_mode_"  # older versions have a flag for each mode
_FLAG_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}


def add_embedding_keys(header: GGUFWriter, folder: Path, context_length: int) -> None:
    """Add what sentence-transformers would apply. A model that generates text gets nothing."""
    if (folder / MODULES).exists():
        _add_modules(header, folder)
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


def _add_modules(header: GGUFWriter, folder: Path) -> None:
    with parsing(folder / MODULES):
        for module in json.loads((folder / MODULES).read_bytes()):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                _add_pooling(header, folder / module["path"] / CONFIG)
            elif kind not in ("Transformer", "Normalize"):
                raise UnsupportedModelError(
                    f"{folder / MODULES} has a {kind} module, which GGUF cannot express"
                )


def _add_pooling(header: GGUFWriter, path: Path) -> None:
    with parsing(path):
        if not path.exists():
            raise ValueError("the file is missing")
        settings = read_json(path)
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
