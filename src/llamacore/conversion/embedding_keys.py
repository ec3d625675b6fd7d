"""How a sentence-transformers checkpoint makes one vector of a text, as GGUF keys."""

import json
from pathlib import Path

import gguf
from gguf import PoolingType

from llamacore.conversion.folder import CONFIG, MODULES, SENTENCE_CONFIG, parsing, read_json
from llamacore.errors import UnsupportedModelError

_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAG = "pooling_mode_"  # older versions have a flag for each mode
_FLAG_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}


def add_pooling(header: gguf.GGUFWriter, folder: Path) -> None:
    """Add the pooling, if `folder` is of sentence-transformers."""
    if not (folder / MODULES).exists():
        return
    with parsing(folder / MODULES):
        for module in json.loads((folder / MODULES).read_bytes()):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                header.add_pooling_type(_pooling(folder / module["path"] / CONFIG))
            elif kind not in ("Transformer", "Normalize"):
                raise UnsupportedModelError(
                    f"{folder / MODULES} has a {kind} module, which GGUF cannot express"
                )

    settings, tokenizer = read_json(folder / SENTENCE_CONFIG), read_json(folder / "tokenizer_config.json")
    if settings.get("do_lower_case") and not tokenizer.get("do_lower_case"):
        raise UnsupportedModelError(
            f"{folder / SENTENCE_CONFIG} sets do_lower_case for a tokenizer that keeps case, "
            "which GGUF cannot express"
        )


def _pooling(path: Path) -> PoolingType:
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
        return _MODES[modes[0]]
