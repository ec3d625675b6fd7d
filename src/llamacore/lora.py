"""LoRA adapters."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamacore.arguments import number
from llamacore.conversion.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, names_in
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.progress import Progress
from llamacore.sources import cache
from llamacore.sources.location import HubSource, choose, parse


@dataclass(frozen=True, init=False)
class Lora:
    """An adapter, for the option `lora`. It is applied beside the weights, `scale` times as strongly.

    `path` is a GGUF file, a PEFT adapter's folder, or the Hub id of either, which is downloaded at once.
    """

    path: Path
    scale: float

    def __init__(
        self,
        path: str | os.PathLike[str],
        scale: float = 1.0,
        *,
        revision: str | None = None,
        progress: Progress = None,
    ) -> None:
        object.__setattr__(self, "scale", number("scale", scale, -1e30, 1e30))
        place = parse(path, revision)
        if isinstance(place, HubSource):
            place = _download(place, progress)
        elif place.is_dir():
            _require_peft(names_in(place), place)
        object.__setattr__(self, "path", place.resolve())


def _download(source: HubSource, progress: Progress) -> Path:
    from llamacore.sources.hub import Repository

    repository = Repository(source.repo, source.revision)
    files = repository.files
    if source.names_file or (ADAPTER_CONFIG not in files and any(file.endswith(".gguf") for file in files)):
        parts = choose(source, files)
    else:
        _require_peft(files, source.repo)
        parts = [ADAPTER_WEIGHTS, ADAPTER_CONFIG]
    folder = repository.download(parts, progress)
    with suppress(OSError):  # only `list` and `rm` read the record
        cache.remember(source, cache.ADAPTER, [folder / part for part in parts], {})
    return folder if ADAPTER_CONFIG in parts else folder / parts[0]


def _require_peft(names: Collection[str], where: object) -> None:
    if ADAPTER_WEIGHTS not in names and "adapter_model.bin" in names:
        raise UnsupportedModelError(
            f"{where} has its weights in a pickle (adapter_model.bin), which can run code when it is read. "
            "If you trust it, load it with peft and save it again"
        )
    if not (ADAPTER_CONFIG in names and ADAPTER_WEIGHTS in names):
        raise ModelFileError(
            f"{where} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
        )
