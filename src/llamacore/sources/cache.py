"""Where converted models are kept, and which files each Hub id resolved to.

Later releases must open these caches, so a change to any name or hash here needs a new version folder and
a fallback to this one. docs/models.md has the layout.
"""

import json
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from llamacore import _core
from llamacore.cache_root import cache_root
from llamacore.conversion.folder import PROCESSOR_FILES, PROCESSOR_TEMPLATE, PROMPTS, Snapshot
from llamacore.errors import ModelFileError
from llamacore.formats.atomic import replacing
from llamacore.sources.location import HubSource, is_model

# Raise this when the converter writes other keys for the same checkpoint, and extend `may_be_outdated`.
_CONVERTER_VERSION = 2
FOLDER_NOTE = "folder"
ADAPTER = "adapter"  # in place of `quantize`, for a request by `Lora`

Companions: TypeAlias = dict[str, tuple[Path, str]]


class Record(NamedTuple):
    path: Path
    files: list[Path]
    companions: Companions


def local_entry(snapshot: Snapshot, mix: str) -> Path:
    """The place of a local checkpoint's conversion. It moves whenever one of the files changes."""
    # The first release did not read these, and its names must hold.
    in_stamp = (PROMPTS, PROCESSOR_TEMPLATE, *PROCESSOR_FILES)
    state = [file for file in _state(snapshot) if file[0] not in in_stamp]
    return local_folder(snapshot.folder) / f"{_digest(state)}-{mix}.gguf"


def drop_outdated(entry: Path) -> None:
    """Remove the conversions of a local checkpoint's earlier states."""
    state = entry.name.partition("-")[0]
    for other in entry.parent.glob("[!.]*-*"):
        if not other.name.startswith(state):
            with suppress(OSError):  # Windows keeps a file that is open
                other.unlink()


def hub_entry(repo: str, commit: str, mix: str) -> Path:
    return repo_folder(repo) / f"{commit}-{mix}.gguf"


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
    record = _read(record_path(source, quantize))
    # An old record may lead to a draft head, which was taken for a model.
    if not record or not (source.file or is_model(record.files[0].name)):
        return None
    return record.files[0] if all(path.is_file() for path in record.files) else None


def recall_companion(source: HubSource, kind: str) -> tuple[Path, str] | None:
    """The folder of the model's commit, and the name there of its "draft_head" or "mmproj" if it has one."""
    record = _read(record_path(source, None))
    return record.companions.get(kind) if record else None


def remember(source: HubSource, quantize: str | None, files: list[Path], companions: Companions) -> None:
    path = record_path(source, quantize)
    if (old := _read(path)) and old.files != files:
        note_leftover(source.repo, old.files, old.companions)
    _write(path, files, companions)


def note_leftover(repo: str, files: list[Path], companions: Companions, request: str = "none") -> None:
    """Note downloads that no request may lead to, so that removing their model still finds them."""
    with suppress(OSError):
        _write(repo_folder(repo) / f"{request}-{_digest(files[0].parts[-3:])}.left", files, companions)


def copy_record(original: Path, copy: Path) -> None:
    if record := _read(original):
        _write(copy, record.files, record.companions)


def records(folder: Path) -> list[Record]:
    return [
        record for path in sorted([*folder.glob("*.json"), *folder.glob("*.left")]) if (record := _read(path))
    ]


def remember_folder(checkpoint: Path) -> None:
    note = local_folder(checkpoint) / FOLDER_NOTE
    with suppress(OSError):
        if not note.exists():
            name = os.fsencode(checkpoint.resolve())
            with replacing(note, len(name)) as partial:
                partial.write_bytes(name)


def recall_folder(folder: Path) -> str | None:
    """The path of the local checkpoint whose conversions are in `folder`."""
    try:
        return os.fsdecode((folder / FOLDER_NOTE).read_bytes())
    except OSError:
        return None


def _read(path: Path) -> Record | None:
    try:
        fields = json.loads(path.read_bytes())
        first, *rest = (path.parent.joinpath(name) for name in fields["files"])
        noted = {kind: fields[kind] for kind in ("draft_head", "mmproj") if kind in fields}
        companions = {kind: (Path(folder), os.fspath(name)) for kind, (folder, name) in noted.items()}
        return Record(path, [first, *rest], companions)
    except (OSError, LookupError, TypeError, ValueError):  # absent or damaged: ask the Hub again
        return None


def _write(record: Path, files: list[Path], companions: Companions) -> None:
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


def record_path(source: HubSource, quantize: str | None) -> Path:
    return repo_folder(source.repo) / f"{_digest([source.revision, source.mix, source.file, quantize])}.json"


def repo_folder(repo: str) -> Path:
    return cache_root() / "hub" / repo.replace("/", "--")


def local_folder(checkpoint: Path) -> Path:
    return cache_root() / "local" / _digest(os.path.realpath(checkpoint))


def folders() -> list[Path]:
    """Those of all repositories and local checkpoints."""
    return sorted([*cache_root().glob("hub/*--*"), *cache_root().glob("local/*")])


def _digest(value: object) -> str:
    import hashlib  # loading OpenSSL would add a tenth to `import llamacore`

    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
