"""Where converted models are kept, and which files each Hub id resolved to.

Later releases must open these caches, so a change to any name or hash here needs a new version folder and
a fallback to this one. docs/models.md has the layout.
"""

import json
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from llamacore import _core
from llamacore.cache_root import cache_root
from llamacore.conversion.folder import PROCESSOR_FILES, PROCESSOR_TEMPLATE, PROMPTS, Snapshot
from llamacore.errors import ModelFileError
from llamacore.formats.atomic import replacing
from llamacore.sources.location import HubSource, is_model

# Raise this when the converter writes other keys for the same checkpoint, and extend `may_be_outdated`.
_CONVERTER_VERSION = 2


def local_entry(snapshot: Snapshot, mix: str) -> Path:
    """The place of a local checkpoint's conversion. It moves whenever one of the files changes."""
    # The first release did not read these, and its names must hold.
    in_stamp = (PROMPTS, PROCESSOR_TEMPLATE, *PROCESSOR_FILES)
    state = [file for file in _state(snapshot) if file[0] not in in_stamp]
    return cache_root() / "local" / _digest(str(snapshot.folder.resolve())) / f"{_digest(state)}-{mix}.gguf"


def drop_outdated(entry: Path) -> None:
    """Remove the conversions of a local checkpoint's earlier states."""
    state = entry.name.partition("-")[0]
    for other in entry.parent.glob("[!.]*-*"):
        if not other.name.startswith(state):
            with suppress(OSError):  # Windows keeps a file that is open
                other.unlink()


def hub_entry(repo: str, commit: str, mix: str) -> Path:
    return _repo_folder(repo) / f"{commit}-{mix}.gguf"


def mmproj_entry(entry: Path, folder: Path | None = None) -> Path:
    """The image encoder of the entry's checkpoint, which all mixes share. A local one gives its `folder`."""
    settings = [path.stat() for name in PROCESSOR_FILES if folder and (path := folder / name).exists()]
    version = f"-{_digest([(stat.st_size, stat.st_mtime_ns) for stat in settings])}" if folder else ""
    return entry.with_name(f"{entry.name.partition('-')[0]}-mmproj{version}.gguf")


def lock(entry: Path) -> AbstractContextManager[object]:
    """Held while an entry is written, so that other processes and threads wait for it."""
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(entry.parent / "lock")


def is_current(entry: Path, snapshot: Snapshot | None = None) -> bool:
    """Whether this version of the converter has written or checked the entry."""
    try:
        return entry.with_suffix(".stamp").read_bytes() == _stamp(entry, snapshot)
    except OSError:
        return False


def mark_current(entry: Path, snapshot: Snapshot | None = None) -> None:
    with suppress(OSError):  # a read-only cache is checked each time
        entry.with_suffix(".stamp").write_bytes(_stamp(entry, snapshot))


def may_be_outdated(entry: Path) -> bool:
    """Whether the entry is a kind of model for which an earlier converter could leave something out."""
    try:
        keys = _core.Gguf(os.fsencode(entry)).metadata
    except ModelFileError:
        return True
    architecture = keys.get("general.architecture")
    # A sliding window used to end the context, which was short but right. No published model of these
    # architectures has a window with SmolLM's or Llama 3's vocabulary, or one that cuts off above 32K.
    may_slide = keys.get("tokenizer.ggml.pre") not in ("smollm", "llama-bpe")
    is_short = keys.get(f"{architecture}.context_length", 0) < 32768
    return (
        (architecture in ("llama", "qwen2", "qwen3", "qwen3moe") and may_slide and is_short)
        or (architecture == "qwen3" and "rerank" in entry.parent.name.lower())  # its scores
        or architecture == "gpt-oss"  # how YaRN's ramp is rounded
        or (keys.get("tokenizer.ggml.pre") == "qwen35" and "tokenizer.ggml.normalizer.nfc" not in keys)
        or f"{architecture}.pooling_type" in keys  # the length and the prompts
        or (keys.get("tokenizer.ggml.model"), keys.get("tokenizer.ggml.add_space_prefix")) == ("llama", True)
    )


def recall(source: HubSource, quantize: str | None) -> Path | None:
    """The model that this request led to before, if all its files are still there."""
    record = _record(source, quantize)
    try:
        files = [record.parent.joinpath(name) for name in json.loads(record.read_bytes())["files"]]
        if not (source.file or is_model(files[0].name)):  # earlier releases could choose a draft head
            return None
        return files[0] if all(path.is_file() for path in files) else None
    except (OSError, LookupError, TypeError, ValueError):  # absent or damaged: ask the Hub again
        return None


def recall_companion(source: HubSource, kind: str) -> tuple[Path, str] | None:
    """The folder of the model's commit, and the name there of its "draft_head" or "mmproj" if it has one."""
    try:
        folder, name = json.loads(_record(source, None).read_bytes())[kind]
        return Path(folder), os.fspath(name)
    except (OSError, LookupError, TypeError, ValueError):
        return None


def remember(
    source: HubSource, quantize: str | None, files: list[Path], companions: dict[str, tuple[Path, str]]
) -> None:
    record = _record(source, quantize)
    # Our own files go by name alone, so that the cache can be moved or copied to another machine.
    names = [path.name if path.parent == record.parent else str(path) for path in files]
    text = json.dumps({"files": names} | {kind: list(map(str, each)) for kind, each in companions.items()})
    record.parent.mkdir(parents=True, exist_ok=True)
    with replacing(record, len(text)) as partial:
        partial.write_text(text, encoding="ascii")


def _state(snapshot: Snapshot) -> list[tuple[str, int, int]]:
    return sorted(
        (path.relative_to(snapshot.folder).as_posix(), stat.st_size, stat.st_mtime_ns)
        for path, stat in snapshot.files.items()
    )


def _stamp(entry: Path, snapshot: Snapshot | None) -> bytes:
    return _digest([_CONVERTER_VERSION, entry.stat().st_size, snapshot and _state(snapshot)]).encode()


def _record(source: HubSource, quantize: str | None) -> Path:
    return _repo_folder(source.repo) / f"{_digest([source.revision, source.mix, source.file, quantize])}.json"


def _repo_folder(repo: str) -> Path:
    return cache_root() / "hub" / repo.replace("/", "--")


def _digest(value: object) -> str:
    import hashlib  # loading OpenSSL would add a tenth to `import llamacore`

    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
