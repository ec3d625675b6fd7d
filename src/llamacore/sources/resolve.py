"""From a model's source to the local GGUF file to open.

A GGUF path and a cached model lie on the way to the first token, so all that downloads or converts is
imported only when it is needed.
"""

import os
from pathlib import Path

from llamacore.errors import LlamacoreError
from llamacore.progress import Progress
from llamacore.sources import cache
from llamacore.sources.location import HubSource, locate

_DEFAULT_MIX = "Q8_0"


def resolve(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Path:
    """The GGUF file for a path, a checkpoint folder or a Hub id, downloaded and converted if need be.

    Links are not followed: the parts of a split model are found by their names, beside the path returned.
    """
    if quantize is not None and not isinstance(quantize, str):
        raise TypeError(f"quantize must be the name of a mix, such as {_DEFAULT_MIX!r}, not {quantize!r}")
    quantize = None if quantize is None else quantize.upper()
    place = locate(source, revision)
    if isinstance(place, Path) and place.is_dir():
        return _from_folder(place, _DEFAULT_MIX if quantize is None else quantize, threads, progress)
    if quantize is not None and (isinstance(place, Path) or place.names_file):
        raise ValueError(f"quantize applies only to a checkpoint, and {source} already names a GGUF model")
    if isinstance(place, Path):
        return place
    if known := cache.recall(place, quantize):
        return known
    files = _from_hub(place, quantize, threads, progress)
    cache.remember(place, quantize, files)
    return files[0]


def _from_folder(folder: Path, mix: str, threads: int | None, progress: Progress) -> Path:
    entry = cache.local_entry(folder, mix)
    if not entry.exists():
        _convert(folder, folder.resolve().name, entry, mix, threads, progress)
        cache.drop_outdated(entry)
    return entry


def _from_hub(source: HubSource, quantize: str | None, threads: int | None, progress: Progress) -> list[Path]:
    """The files of the model, the one to open first."""
    from llamacore.conversion.folder import is_checkpoint
    from llamacore.quantizing.mixes import find_mix
    from llamacore.sources.hub import Repository, download_checkpoint
    from llamacore.sources.selection import choose, models

    repository = Repository(source.repo, source.revision)
    files = repository.files
    named = source.file in files or bool(source.mix and models(files, source.mix))
    if named or source.file or (models(files) and not is_checkpoint(files)):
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
        folder = repository.download(parts, progress)
        return [folder / part for part in parts]

    mix = (source.mix or _DEFAULT_MIX) if quantize is None else quantize
    if is_checkpoint(files):
        find_mix(mix)  # a wrong name should not cost a download
    folder = download_checkpoint(repository, progress)
    entry = cache.hub_entry(source.repo, folder.name, mix)
    _convert(folder, source.model_name, entry, mix, threads, progress)
    return [entry]


def _convert(folder: Path, name: str, entry: Path, mix: str, threads: int | None, progress: Progress) -> None:
    from llamacore.conversion.checkpoint import convert_folder
    from llamacore.quantizing.recipe import Recipe

    recipe = Recipe(mix, threads=threads)
    cache.fill(entry, lambda: convert_folder(folder, name, entry, recipe, progress))
