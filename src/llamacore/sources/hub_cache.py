"""Finding and removing files in the Hub client's cache, which other programs share.

A file there is `models--ORG--REPO/snapshots/COMMIT/NAME`. It is a link to one of the repository's `blobs`,
which files with the same content share. Where the system has no links, it is the content itself.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from llamacore.conversion.folder import DESCRIPTIONS, INDEX, WEIGHTS, matching, parsing, read_json
from llamacore.errors import ModelFileError

_BOOKKEEPING = ("refs", "trees", ".no_exist")


def snapshot_of(file: Path, repo: str) -> Path | None:
    """The folder of the file's commit, if it is a file of `repo` in a cache of the Hub client."""
    expected = (_folder_name(repo).casefold(), "snapshots")
    return next(
        (each for each in file.parents if tuple(map(str.casefold, each.parts[-3:-1])) == expected), None
    )


def files_in(snapshot: Path) -> dict[str, Path]:
    """By their names in the repository. What a user has put there, in a link's place, is left out."""
    files = [path for path in snapshot.rglob("*") if path.is_file()]
    if any(path.is_symlink() for path in snapshot.parent.rglob("*")):
        files = [path for path in files if path.is_symlink() and _target(path).parent == _blobs(snapshot)]
    return {path.relative_to(snapshot).as_posix(): path for path in files}


def checkpoint_files(repo: str, commit: str) -> set[Path]:
    """Those that a conversion reads. Other programs may have downloaded more."""
    snapshot = _repository(repo) / "snapshots" / commit
    files = files_in(snapshot)
    names = {WEIGHTS, *matching(files, DESCRIPTIONS)}
    with suppress(ModelFileError), parsing(INDEX):
        names.update(() if WEIGHTS in files else read_json(snapshot / INDEX)["weight_map"].values())
    return {path for name, path in files.items() if name in names}


def is_named(repo: str, commit: str) -> bool:
    """Whether a branch or a tag stood for the commit when it was last downloaded."""
    return bool(_refs(_repository(repo), commit))


def freed_by(repo: str, files: Collection[Path]) -> dict[Path, int]:
    """The bytes that removing each of the files would free: none, if another file has the same blob."""
    links = (link for root in _roots(repo, files) for link in _links(root, "snapshots"))
    used, freed = {link.resolve() for link in links if link not in files}, {}
    for file in sorted(files):
        freed[file] = 0 if file.resolve() in used else file.stat().st_size
        used.add(file.resolve())
    return freed


def remove(repo: str, files: Collection[Path]) -> None:
    """Remove some of what `files_in` gave, with the blobs that nothing else links to."""
    roots = _roots(repo, files)
    blobs = {_target(file) for file in files if file.is_symlink()}
    blobs -= {_target(link) for root in roots for link in _links(root, "*") if link not in files}
    if stored := {
        file for file in files if file.is_symlink() and _target(file) in filter(Path.is_symlink, blobs)
    }:
        for root in roots:
            _release(root, stored)
    for path in (*files, *blobs):
        path.unlink(missing_ok=True)
    for snapshot in _snapshots(repo, files):
        _tidy(snapshot)


def _release(root: Path, files: set[Path]) -> None:
    """Newer clients link blobs into a store for all repositories, which only they can clean."""
    from huggingface_hub import scan_cache_dir

    if hasattr(info := scan_cache_dir(root), "delete_files"):
        known = (file for repo in info.repos for revision in repo.revisions for file in revision.files)
        info.delete_files(*(file for file in known if file.file_path in files)).execute()


def _tidy(snapshot: Path) -> None:
    """Remove an empty commit and an empty repository. To the client, a branch without a commit is damage."""
    for folder, _, _ in os.walk(snapshot, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()
    if snapshot.exists():
        return
    repository = snapshot.parents[1]
    for ref in _refs(repository, snapshot.name):
        ref.unlink()
    rest = (path.relative_to(repository).parts for path in repository.rglob("*"))
    if not repository.is_symlink() and all(
        parts[0] in _BOOKKEEPING or parts in (("blobs",), ("snapshots",)) for parts in rest
    ):
        shutil.rmtree(repository, ignore_errors=True)


def _repository(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / _folder_name(repo)


def _refs(repository: Path, commit: str) -> list[Path]:
    refs = filter(Path.is_file, repository.glob("refs/**/*"))
    return [ref for ref in refs if ref.read_bytes().strip() == commit.encode()]


def _snapshots(repo: str, files: Collection[Path]) -> set[Path]:
    return {snapshot for file in files if (snapshot := snapshot_of(file, repo))}


def _roots(repo: str, files: Collection[Path]) -> set[Path]:
    """There are several only if HF_HUB_CACHE has changed."""
    return {snapshot.parents[2] for snapshot in _snapshots(repo, files)}


def _links(root: Path, folder: str) -> Iterator[Path]:
    return filter(Path.is_symlink, root.glob(f"*--*/{folder}/**/*"))


def _target(link: Path) -> Path:
    """Only one link is followed, since a blob may be a link in turn."""
    target = link.parent / link.readlink()
    return target.parent.resolve() / target.name


def _blobs(snapshot: Path) -> Path:
    return (snapshot.parents[1] / "blobs").resolve()


def _folder_name(repo: str) -> str:
    return f"models--{repo.replace('/', '--')}"
