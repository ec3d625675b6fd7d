"""Which file holds a model's image encoder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from llamacore.conversion.folder import Snapshot
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.progress import Progress
from llamacore.sources import cache
from llamacore.sources.location import HubSource, mmproj_of, parse
from llamacore.sources.resolve import fetch

MmprojSource: TypeAlias = "str | os.PathLike[str] | None"


class Mmproj:
    """`source` is `Model`'s argument. The model was located at `place`, and is open from `path`.

    Only `fetch` downloads or converts anything.
    """

    def __init__(self, source: MmprojSource, place: Path | HubSource, path: Path, progress: Progress) -> None:
        if not isinstance(source, str | os.PathLike | None):
            raise TypeError(f"mmproj must be 'auto', None, a path or a Hub id, not {source!r}")
        self._path, self._progress = path.absolute(), progress
        self._place = place.absolute() if isinstance(place, Path) else place
        self._commit = path.name.partition("-")[0]  # if it is a conversion
        self._named = named = None if source is None or source == "auto" else parse(source, None)
        if named and (named.is_dir() if isinstance(named, Path) else not named.file):
            raise ValueError(f"mmproj must name a file, as a path or as org/repo/file.gguf, not {source}")
        self.source = source  # as a name that holds from any working folder
        if isinstance(named, Path):
            self.source = self._named = named.absolute()

    @property
    def exists(self) -> bool:
        """As far as the files at hand show."""
        place = self._place
        if self.source != "auto":
            return self.source is not None
        if isinstance(place, Path):
            return _has_encoder(place) if place.is_dir() else self._beside() is not None
        if not self._is_conversion(place):
            return cache.recall_companion(place, "mmproj") is not None
        from llamacore.sources.hub import downloaded_folder

        folder = downloaded_folder(place.repo, self._commit)
        return cache.mmproj_entry(self._path).exists() or (folder is not None and _has_encoder(folder))

    def fetch(self) -> Path:
        place, found = self._place, None
        if self._named:
            return fetch(self._named, None, None, self._progress)
        if self.source and isinstance(place, Path):
            found = self._of_folder(place) if place.is_dir() else self._beside()
        elif self.source and isinstance(place, HubSource):
            found = self._of_checkpoint(place) if self._is_conversion(place) else self._published(place)
        if found is None:
            raise UnsupportedModelError(
                f"{place.name if isinstance(place, Path) else place.repo} has no image encoder"
                f"{'' if self.source else ' with mmproj=None'}, so it cannot take images. "
                "Use a model that has one, or give its file as mmproj"
            )
        return found

    def _is_conversion(self, source: HubSource) -> bool:
        return self._path.parent == cache.hub_entry(source.repo, self._commit, "").parent.absolute()

    def _beside(self) -> Path | None:
        name = mmproj_of(self._path.name, [each.name for each in self._path.parent.glob("*")])
        return self._path.parent / name if name else None

    def _published(self, source: HubSource) -> Path | None:
        """From the model's own commit."""
        noted = cache.recall_companion(source, "mmproj")
        if noted and noted[0] in self._path.parents and (noted[0] / noted[1]).is_file():
            return noted[0] / noted[1]
        from llamacore.sources.hub import Repository

        commit = next(each for each in self._path.parents if each.parent.name == "snapshots")
        repository = Repository(source.repo, commit.name)
        name = mmproj_of(self._path.relative_to(commit).as_posix(), repository.files, published=True)
        if name is None and noted and repository.unreachable:
            raise repository.unreachable
        return repository.download([name], self._progress) / name if name else None

    def _of_folder(self, folder: Path) -> Path | None:
        def check() -> None:
            if not cache.local_entry(Snapshot(folder), "").name.startswith(self._commit):
                raise ModelFileError(f"{folder} has changed since the model was opened; open it again")

        return self._converted(folder, cache.mmproj_entry(self._path, folder), check)

    def _of_checkpoint(self, source: HubSource) -> Path | None:
        if (entry := cache.mmproj_entry(self._path)).exists():
            return entry
        from llamacore.sources import hub

        if (known := hub.downloaded_folder(source.repo, self._commit)) and not _has_encoder(known):
            return None
        repository = hub.Repository(source.repo, self._commit)
        folder = hub.download_descriptions(repository)
        return self._converted(
            folder, entry, lambda: hub.download_weights(repository, folder, self._progress)
        )

    def _converted(self, folder: Path, entry: Path, get_weights: Callable[[], object]) -> Path | None:
        if not entry.exists():
            if not _has_encoder(folder):
                return None
            from llamacore.conversion.vision import convert_encoder

            get_weights()
            with cache.lock(entry):
                if not entry.exists():
                    convert_encoder(folder, entry, self._progress)
        return entry


def _has_encoder(folder: Path) -> bool:
    from llamacore.conversion.vision import has_encoder

    return has_encoder(folder)
