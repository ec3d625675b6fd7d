"""From a model's source to the local GGUF file to open.

A GGUF path and a cached model lie on the way to the first token, so all that downloads or converts is
imported only when it is needed.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llamacore.conversion.folder import MODULES, PROMPTS, Snapshot, is_checkpoint
from llamacore.errors import LlamacoreError
from llamacore.progress import Progress
from llamacore.sources import cache
from llamacore.sources.location import HubSource, choose, draft_head_of, locate, mmproj_of, models

if TYPE_CHECKING:
    from llamacore.sources.hub import Repository

_DEFAULT_MIX = "Q8_0"


def resolve(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Path:
    """The GGUF file for a path, a checkpoint folder or a Hub id, downloaded and converted if need be."""
    return fetch(locate(source, revision), quantize, threads, progress)


def fetch(
    place: Path | HubSource,
    quantize: str | None,
    threads: int | None,
    progress: Progress,
    *,
    update: bool = False,
) -> Path:
    """The same, for what `locate` has found. With `update`, the Hub must say what the revision is now.

    Links are not followed: the parts of a split model are found by their names, beside the path returned.
    """
    quantize = mix_name(quantize)
    if isinstance(place, Path) and place.is_dir():
        mix = _DEFAULT_MIX if quantize is None else quantize
        return _Conversion(place.resolve().name, mix, threads, progress).of_folder(place)
    if quantize is not None and (isinstance(place, Path) or place.names_file):
        name = place if isinstance(place, Path) else f"{place.file or place.mix} in {place.repo}"
        raise ValueError(f"quantize applies only to a checkpoint, and {name} already names a GGUF model")
    if isinstance(place, Path):
        return place
    mix = (place.mix or _DEFAULT_MIX) if quantize is None else quantize
    conversion = _Conversion(place.model_name, mix, threads, progress)
    if not update and (known := cache.recall(place, quantize)):
        commit = known.name.partition("-")[0]
        if known == cache.hub_entry(place.repo, commit, mix) and not cache.is_current(known):
            conversion.update(known, place.repo, commit)
        return known
    files, companions = _from_hub(place, quantize, conversion, update)
    cache.remember(place, quantize, files, companions)
    return files[0]


def mix_name(quantize: object) -> str | None:
    """The argument `quantize`, in upper case."""
    if not isinstance(quantize, str | None):
        raise TypeError(f"quantize must be the name of a mix, such as {_DEFAULT_MIX!r}, not {quantize!r}")
    return quantize and quantize.upper()


def input_files(place: Path | HubSource, path: Path) -> list[Path]:
    """The user's files behind the GGUF file that `fetch` gave for `place`. No output may replace them."""
    checkpoint = Snapshot(place).files if isinstance(place, Path) and place.is_dir() else {}
    return [file.absolute() for file in (path, *checkpoint)]


@dataclass(frozen=True)
class _Conversion:
    """Gets a checkpoint's conversion from the cache, and makes it if it is missing or outdated."""

    name: str
    mix: str
    threads: int | None
    progress: Progress

    def of_folder(self, folder: Path) -> Path:
        snapshot = Snapshot(folder)
        entry = cache.local_entry(snapshot, self.mix)
        if not cache.is_current(entry, snapshot):
            with _falling_back_on(entry):
                self._write(entry, folder, lambda: snapshot)
                cache.mark_current(entry, snapshot)
                cache.drop_outdated(entry)
        cache.remember_folder(folder)
        return entry

    def of_repository(self, repository: "Repository") -> Path:
        from llamacore.sources.hub import download_descriptions, download_weights

        folder = download_descriptions(repository)
        entry = cache.hub_entry(repository.name, folder.name, self.mix)
        if not cache.is_current(entry):
            with _falling_back_on(entry):
                self._write(entry, folder, lambda: download_weights(repository, folder, self.progress))
                if repository.unreachable and _may_lack_prompts(folder):
                    _warn(entry, repository.unreachable)
                else:
                    cache.mark_current(entry)
        return entry

    def update(self, entry: Path, repo: str, commit: str) -> None:
        """Check an earlier converter's entry. The Hub is asked only if the files at hand leave a doubt."""
        if not _is_up_to_date(entry, repo, commit):
            from llamacore.sources.hub import Repository

            with _falling_back_on(entry):
                self.of_repository(Repository(repo, commit))
        else:
            cache.mark_current(entry)

    def _write(self, entry: Path, folder: Path, checkpoint: Callable[[], Snapshot]) -> None:
        from llamacore.conversion.checkpoint import convert_folder, is_converted
        from llamacore.quantizing.recipe import Recipe

        recipe = Recipe(self.mix, threads=self.threads)  # first, so that a wrong mix costs no download
        if not is_converted(folder, entry):
            snapshot = checkpoint()
            with cache.lock(entry):
                if not is_converted(folder, entry):
                    convert_folder(snapshot, self.name, entry, recipe, self.progress)


def _from_hub(
    source: HubSource, quantize: str | None, conversion: _Conversion, update: bool
) -> tuple[list[Path], cache.Companions]:
    """The files of the model, the one to open first, and where its companions would be once downloaded."""
    from llamacore.sources.hub import Repository

    repository = Repository(source.repo, source.revision, online=update)
    files = repository.files
    named = source.file in files or bool(source.mix and models(files, source.mix))
    if not (named or source.file) and (is_checkpoint(files) or not models(files)):
        return [conversion.of_repository(repository)], {}
    if repository.unreachable and not named:  # the files that happen to be here are no basis for a choice
        raise repository.unreachable
    if quantize is not None:
        raise ValueError(
            f"quantize applies only to a checkpoint, and {source.repo} holds GGUF files; "
            f"ask for {source.repo}:{quantize}"
        )
    parts = choose(source, files)
    if missing := sorted(set(parts) - set(files)):
        raise repository.unreachable or LlamacoreError(
            f"{source.repo} lacks {missing[0]}, a part of the model; choose another file"
        )
    try:
        folder = repository.download(parts, conversion.progress)
    except BaseException:
        if repository.folder:  # some parts have arrived
            cache.note_leftover(source.repo, [repository.folder / part for part in parts], {})
        raise
    names = {
        "draft_head": draft_head_of(parts[0], files),
        "mmproj": mmproj_of(parts[0], files, published=True),
    }
    return [folder / part for part in parts], {kind: (folder, name) for kind, name in names.items() if name}


def _is_up_to_date(entry: Path, repo: str, commit: str) -> bool:
    """By the entry's own keys, which is quick, and otherwise by the checkpoint's small files if at hand."""
    if not cache.may_be_outdated(entry):
        return True
    from llamacore.conversion.checkpoint import is_converted
    from llamacore.sources.hub import downloaded_folder

    if (folder := downloaded_folder(repo, commit)) and not _may_lack_prompts(folder):
        with suppress(LlamacoreError):  # some of its files have been deleted
            return is_converted(folder, entry)
    return False


def _may_lack_prompts(folder: Path) -> bool:
    """Earlier releases did not download the file that holds an embedding model's prompts."""
    return (folder / MODULES).exists() and not (folder / PROMPTS).exists()


@contextmanager
def _falling_back_on(entry: Path) -> Iterator[None]:
    """If the block cannot bring an existing entry up to date, warn and go on with it."""
    existed = entry.exists()
    try:
        yield
    except (LlamacoreError, OSError) as error:
        if not existed:
            raise
        _warn(entry, error)


def _warn(entry: Path, cause: Exception) -> None:
    warnings.warn(
        f"The cached conversion {entry} may lack settings of its checkpoint, such as a sliding window "
        f"or prompts. It is opened as it is, since it could not be brought up to date: {cause}",
        stacklevel=2,
    )
