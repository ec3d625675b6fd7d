"""The small files of a Hugging Face checkpoint folder, and which files a checkpoint consists of."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias

from llamacore.errors import ModelFileError, UnsupportedModelError

Json: TypeAlias = dict[str, Any]

CONFIG = "config.json"
GENERATION = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
DENSE_WEIGHTS = f"*_Dense/{WEIGHTS}"  # of sentence-transformers' small layers after the pooling
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# Everything that conversion reads, beside the weights.
DESCRIPTIONS = (
    CONFIG,
    INDEX,
    GENERATION,
    *PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    MODULES,
    SENTENCE_CONFIG,
    PROMPTS,
    "*_Pooling/config.json",
    "*_LogitScore/config.json",
    "*_Dense/config.json",
    DENSE_WEIGHTS,
)
_PICKLES = ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")


class Snapshot:
    """The state of a checkpoint's files at one moment, by which a conversion notices that one changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = {path for pattern in (*DESCRIPTIONS, "*.safetensors") for path in folder.glob(pattern)}
        with suppress(ModelFileError):  # the conversion reports a bad index
            paths |= {folder / shard for shard in shard_names(folder, names_in(folder))}
        self.files: dict[Path, os.stat_result] = {}
        for path in paths:
            with suppress(FileNotFoundError):
                self.files[path] = path.stat()

    def read(self, path: Path, runs: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset. The file is not mapped: if it shrank, that would raise SIGBUS."""
        with path.open("rb") as file:
            for offset, buffer in runs:
                file.seek(offset)
                file.readinto(buffer)
            if _stamp(os.fstat(file.fileno())) != _stamp(self.files[path]):
                raise _changed(path)

    def check(self) -> None:
        """Raise if a file has been changed, added or removed."""
        now = Snapshot(self.folder).files
        for path in sorted({*self.files, *now}):
            if _stamp(self.files.get(path)) != _stamp(now.get(path)):
                raise _changed(path)


def _stamp(stat: os.stat_result | None) -> tuple[int, ...]:
    # A copy may keep the modification time, but not the change time, which only POSIX systems have.
    return (
        (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns * (os.name == "posix")) if stat else ()
    )


def _changed(path: Path) -> ModelFileError:
    return ModelFileError(f"{path} changed while it was converted; try again once nothing writes to it")


def names_in(folder: Path) -> list[str]:
    """The names of a folder's files, without broken links."""
    return [path.name for path in folder.iterdir() if path.exists()]


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def is_checkpoint(names: Collection[str]) -> bool:
    return CONFIG in names and (WEIGHTS in names or INDEX in names)


def require_checkpoint(names: Collection[str], where: object) -> None:
    """Raise an error that says what these files are, unless they are a safetensors checkpoint."""
    if is_checkpoint(names):
        return
    if ADAPTER_CONFIG in names:
        raise UnsupportedModelError(
            f"{where} is a LoRA adapter, not a model; open its base model and pass this as its lora, or "
            "merge the two with peft's merge_and_unload() and save the result"
        )
    if models := matching(names, ["*.gguf"]):
        raise ModelFileError(f"{where} holds GGUF files, not a checkpoint; open one: {', '.join(models)}")
    if pickles := matching(names, _PICKLES):
        raise UnsupportedModelError(
            f"{where} has its weights in a pickle ({pickles[0]}), which can run code when it is read. "
            "If you trust it, save it as safetensors with transformers: "
            "AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder), and likewise AutoTokenizer"
        )
    raise ModelFileError(f"{where} is not a checkpoint: it needs {CONFIG}, and {WEIGHTS} or {INDEX}")


def shard_names(folder: Path, names: Collection[str]) -> list[str]:
    """The files that hold the weights, of a checkpoint that has the files `names`."""
    if WEIGHTS in names:
        return [WEIGHTS]
    with parsing(folder / INDEX):
        shards = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    for shard in shards:
        if shard not in names:
            raise ModelFileError(f"{folder / INDEX} lists {shard}, which is missing; download it again")
    return shards


def fp8_block(folder: Path) -> tuple[int, int] | None:
    """The rows and columns that share a scale in an FP8 checkpoint, unless a whole matrix does."""
    with parsing(folder / CONFIG):
        sizes = (read_json(folder / CONFIG).get("quantization_config") or {}).get("weight_block_size")
        if not sizes:
            return None
        rows, cols = (count({"weight_block_size": size}, "weight_block_size") for size in sizes)
        return rows, cols


def read_json(path: Path) -> Json:
    """The object in a JSON file; empty if there is no such file."""
    if not path.exists():
        return {}
    with parsing(path):
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it does not hold a JSON object")
        return value


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Turn what Python raises on a missing or ill-typed field into an error that names the file."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(f"{what} is damaged: {cause}; correct it or download it again") from error


def count(fields: Json, key: str, default: int | None = None) -> int:
    """A positive 32-bit integer field. A null counts as absent."""
    value = fields[key] if default is None or fields.get(key) is not None else default
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"{key} is {value!r}, not a positive integer")
    return value


def count_or_zero(fields: Json, key: str) -> int:
    return count(fields, key) if fields.get(key) else 0


def number(fields: Json, key: str, default: float | None = None) -> float:
    """A field that is a float32 and not negative. A null counts as absent."""
    value = fields[key] if default is None or fields.get(key) is not None else default
    if type(value) not in (int, float) or not 0 <= value < 3e38:
        raise ValueError(f"{key} is {value!r}, not a finite number of zero or more")
    return float(value)
