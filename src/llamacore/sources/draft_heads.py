"""Which file holds a model's draft head."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple, TypeAlias

from llamacore import _core
from llamacore.errors import LlamacoreError
from llamacore.progress import Progress
from llamacore.sources import cache
from llamacore.sources.location import HubSource, draft_head_of, parse
from llamacore.sources.resolve import fetch

DraftHeadSource: TypeAlias = "str | os.PathLike[str] | None"


class DraftFile(NamedTuple):
    path: Path
    file: _core.Gguf
    source: Path | str | None = None  # if the user named it: a name that holds from any working folder
    built_in: bool = False  # it is the model's own file

    @property
    def required(self) -> bool:
        return self.source is not None


def find_draft_head(
    source: DraftHeadSource, place: Path | HubSource, path: Path, file: _core.Gguf, progress: Progress
) -> DraftFile | None:
    """`source` is `Model`'s argument. The model was located at `place`, and is open as `file` from `path`."""
    if source is None:
        return None
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"draft_head must be 'auto', None, a path or a Hub id, not {source!r}")
    if source != "auto":
        own = parse(source, None)
        named = fetch(own, None, None, progress)
        return DraftFile(
            named,
            _core.Gguf(os.fsencode(named)),
            own.absolute() if isinstance(own, Path) else os.fspath(source),
        )
    if any(".nextn." in tensor.name for tensor in file.tensors):
        return DraftFile(path, file, built_in=True)
    try:
        found = _beside(path) if isinstance(place, Path) else published_head(place, progress)
        return DraftFile(found, _core.Gguf(os.fsencode(found))) if found else None
    except (LlamacoreError, OSError) as error:
        warn_without_head(str(error))
        return None


def warn_without_head(cause: str) -> None:
    warnings.warn(
        f"The model runs without its draft head, which changes only its speed: {cause}. "
        "Pass draft_head=None to look for none",
        stacklevel=2,
    )


def _beside(model: Path) -> Path | None:
    name = draft_head_of(model.name, (each.name for each in model.parent.glob("[mM][tT][pP][-_]*")))
    return model.parent / name if name else None


def published_head(source: HubSource, progress: Progress) -> Path | None:
    """The file that the repository had when the model was downloaded. The Hub is asked only to fetch it."""
    if not (noted := cache.recall_companion(source, "draft_head")):
        return None
    folder, name = noted
    if not (folder / name).is_file():
        from llamacore.sources.hub import Repository

        folder = Repository(source.repo, folder.name).download([name], progress)
    return folder / name
