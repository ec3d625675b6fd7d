"""Downloading, updating, listing and removing models."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from llamacore.arguments import user_path
from llamacore.errors import LlamacoreError, ModelFileError, UnsupportedModelError
from llamacore.progress import Progress
from llamacore.sources import cache, hub_cache
from llamacore.sources.draft_heads import published_head
from llamacore.sources.inventory import Entry, entries, select
from llamacore.sources.location import HubSource, locate
from llamacore.sources.mmproj import Mmproj
from llamacore.sources.resolve import fetch, mix_name

Consent: TypeAlias = bool | Callable[[Mapping[Path, int]], bool]


@dataclass(frozen=True)
class CachedModel:
    """A model that llamacore has downloaded or converted. `name` is a source, and `path` its GGUF file.

    `downloads` are its files in the Hub client's cache, and `conversions` those in llamacore's, each with
    its size in bytes. They include an image encoder and a draft head, and several models may share some.
    """

    name: str
    mix: str | None
    commit: str | None
    path: Path
    downloads: Mapping[Path, int] = field(repr=False)
    conversions: Mapping[Path, int] = field(repr=False)


def cached_models() -> list[CachedModel]:
    """The models that llamacore has downloaded or converted, by name. The Hub is not asked."""
    found = (entry for folder in cache.folders() for entry in entries(folder) if not entry.is_leftover)
    return sorted(map(_described, found), key=lambda model: model.name.casefold())


def pull(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    mmproj: bool = True,
    draft_head: bool = True,
    remove_downloads: Consent = False,
    threads: int | None = None,
    progress: Progress = None,
) -> CachedModel:
    """Download and convert all that `Model(source)` needs to run offline, or update it to the newest commit.

    An update removes the old conversion. `remove_downloads` decides on the old commit's files, as it does in
    `remove_model`.
    """
    _check_consent(remove_downloads)
    place = locate(source, revision)
    if isinstance(place, Path) and not place.is_dir():
        raise ValueError(f"pull takes a Hub id or a checkpoint's folder, and {place} is a local file")
    quantize = mix_name(quantize)
    folder = cache.local_folder(place) if isinstance(place, Path) else cache.repo_folder(place.repo)
    before = cache.recall(place, quantize) if isinstance(place, HubSource) else None
    path = fetch(place, quantize, threads, progress, update=True)
    if draft_head and isinstance(place, HubSource):
        published_head(place, progress)
    if mmproj and (encoder := Mmproj("auto", place, path, progress)).exists:
        try:
            encoder.fetch()
        except (ModelFileError, UnsupportedModelError) as error:
            warnings.warn(f"{source} is pulled without its image encoder: {error}", stacklevel=2)
    new = next(entry for entry in entries(folder) if entry.files[0] == path and not entry.is_leftover)
    if isinstance(place, HubSource):
        _lead_aliases_to(new, place, quantize)
        earlier = _superseded(new, before)
        named = [old for old in earlier if hub_cache.is_named(place.repo, old.commit)]
        _remove(named, consent=False)
        _remove([old for old in earlier if old not in named], remove_downloads)
    return _described(new)


def remove_model(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    remove_downloads: Consent = False,
) -> int:
    """Remove a model's conversion and forget the model. Returns the bytes freed. The Hub is not asked.

    Its downloads are in the Hub client's cache, which other programs share, so they stay unless
    `remove_downloads` is true. That may be a function, which gets each file with the bytes that removing it
    would free. Files that another of llamacore's models needs always stay, and so do the user's own.
    """
    _check_consent(remove_downloads)
    if chosen := select(source, mix_name(quantize), revision):
        return _remove(chosen, remove_downloads)
    if os.path.exists(user_path(source)):  # noqa: PTH110 - a URL may be too long for Path
        raise LlamacoreError(f"llamacore has cached nothing for {source}, and does not remove your own files")
    raise LlamacoreError(f"{source} is not among the cached models, which `llamacore list` shows")


def _check_consent(consent: object) -> None:
    if not (isinstance(consent, bool) or callable(consent)):
        raise TypeError(f"remove_downloads must be True, False or a function, not {consent!r}")


def _described(entry: Entry) -> CachedModel:
    downloads, conversions = (
        {file: file.stat().st_size for file in sorted(files)}
        for files in (entry.downloads(), entry.conversions())
    )
    commit = entry.commit if entry.repo else None
    return CachedModel(entry.name, entry.mix, commit, entry.files[0], downloads, conversions)


def _lead_aliases_to(new: Entry, source: HubSource, quantize: str | None) -> None:
    """`org/repo` and `org/repo:Q8_0` may be one model, and an update of either is one of both."""
    for old in entries(new.folder):
        if old.variant == new.variant and old.commit != new.commit and not old.is_leftover:
            for request in old.requests(source.revision):
                cache.copy_record(cache.record_path(source, quantize), cache.record_path(*request))


def _superseded(new: Entry, before: Path | None) -> list[Entry]:
    """The earlier versions that no request leads to any more."""
    return [
        old
        for old in entries(new.folder)
        if (old.is_leftover and old.commit != new.commit and (old.file == new.file or old.files[0] == before))
        or (not old.records and (old.variant == new.variant or old.files[0] == before))
    ]


def _remove(chosen: list[Entry], consent: Consent) -> int:
    """The entries are those of one folder. Nothing changes before `consent` has answered."""
    if not chosen:
        return 0
    folder, repo = chosen[0].folder, chosen[0].repo or ""
    others = [entry for entry in entries(folder) if not entry.is_leftover and entry not in chosen]

    def unneeded(files: Callable[[Entry], set[Path]]) -> set[Path]:
        return set[Path]().union(*map(files, chosen)).difference(*map(files, others))

    # A commit's folder in the Hub client's cache may also have been opened as a local checkpoint.
    own = {Path(path) for path in map(cache.recall_folder, cache.folders()) if path}
    downloads = hub_cache.freed_by(repo, {f for f in unneeded(Entry.downloads) if own.isdisjoint(f.parents)})
    agreed = not downloads or (consent(dict(downloads)) if callable(consent) else consent)
    freed = 0
    for conversion in unneeded(Entry.conversions):
        freed += conversion.stat().st_size
        conversion.unlink()
        conversion.with_suffix(".stamp").unlink(missing_ok=True)
    if agreed:
        hub_cache.remove(repo, downloads)
        freed += sum(downloads.values())
    for entry in chosen:
        for record in entry.records:
            record.unlink(missing_ok=True)
        if not agreed:
            for request in [record.stem.partition("-")[0] for record in entry.records] or ["none"]:
                cache.note_leftover(repo, entry.files, entry.companions, request)
    if not entries(folder):
        with suppress(OSError):  # the lock stays, since another process may hold it
            (folder / cache.FOLDER_NOTE).unlink(missing_ok=True)
            folder.rmdir()
    return freed
