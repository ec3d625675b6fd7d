"""Where converted models are kept, and what each Hub id stood for.

Later releases must open these caches, so a change to any name or hash here needs a new version folder and
a fallback to this one. docs/models.md has the layout.
"""

import json
from collections.abc import Callable
from pathlib import Path

from llamacore.cache_root import cache_root
from llamacore.conversion.folder import DESCRIPTIONS
from llamacore.sources.location import HubSource


def local_entry(folder: Path, mix: str) -> Path:
    """The place of a local checkpoint's conversion. It moves whenever one of the files changes."""
    folder = folder.resolve()
    files = {path for pattern in (*DESCRIPTIONS, "*.safetensors") for path in folder.glob(pattern)}
    state = sorted(
        (path.relative_to(folder).as_posix(), path.stat().st_size, path.stat().st_mtime_ns)
        for path in files
        if path.exists()
    )
    return cache_root() / "local" / _digest(str(folder)) / f"{_digest(state)}-{mix}.gguf"


def drop_outdated(entry: Path) -> None:
    """Remove the conversions of a local checkpoint's earlier states."""
    state = entry.name.partition("-")[0]
    for other in entry.parent.glob("*.gguf"):
        if not other.name.startswith(state):
            other.unlink(missing_ok=True)


def hub_entry(repo: str, commit: str, mix: str) -> Path:
    return _repo_folder(repo) / f"{commit}-{mix}.gguf"


def fill(entry: Path, write: Callable[[], None]) -> None:
    """Have `write` make the entry, unless another process or thread does so first."""
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.parent / "lock"):
        if not entry.exists():
            write()


def recall(source: HubSource, quantize: str | None) -> Path | None:
    """The model that this request led to before, if all its files are still there."""
    record = _record(source, quantize)
    try:
        files = [record.parent.joinpath(name) for name in json.loads(record.read_bytes())["files"]]
        return files[0] if all(path.is_file() for path in files) else None
    except (OSError, LookupError, TypeError, ValueError):  # absent or damaged: ask the Hub again
        return None


def remember(source: HubSource, quantize: str | None, files: list[Path]) -> None:
    from llamacore.formats.atomic import replacing

    record = _record(source, quantize)
    # Our own files go by name alone, so that the cache can be moved or copied to another machine.
    text = json.dumps({"files": [path.name if path.parent == record.parent else str(path) for path in files]})
    record.parent.mkdir(parents=True, exist_ok=True)
    with replacing(record, len(text)) as draft:
        draft.write_text(text, encoding="ascii")


def _record(source: HubSource, quantize: str | None) -> Path:
    return _repo_folder(source.repo) / f"{_digest([source.revision, source.mix, source.file, quantize])}.json"


def _repo_folder(repo: str) -> Path:
    return cache_root() / "hub" / repo.replace("/", "--")


def _digest(value: object) -> str:
    import hashlib  # loading OpenSSL would add a tenth to `import llamacore`

    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
