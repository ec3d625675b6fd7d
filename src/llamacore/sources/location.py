"""Whether a model's source names a path or something on the Hub."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from llamacore.arguments import user_path

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<mix>[\w.-]+)|/(?P<file>.+\.gguf)|(?<!\.gguf))",
    re.ASCII | re.IGNORECASE,
)


class HubSource(NamedTuple):
    repo: str
    mix: str | None
    file: str | None
    revision: str

    @property
    def model_name(self) -> str:
        return self.repo.partition("/")[2]

    @property
    def names_file(self) -> bool:
        return bool(self.mix or self.file)


def locate(source: str | os.PathLike[str], revision: str | None) -> Path | HubSource:
    """An existing path, or a Hub id. Only a string can be an id, and not if it starts with a local folder."""
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be the name of a branch, tag or commit, not {revision!r}")
    if not os.fspath(source) or revision == "":
        raise ValueError("The model's source and revision cannot be empty")
    hub = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub and not Path(hub["repo"]).parent.is_dir():
        return HubSource(hub["repo"], hub["mix"] and hub["mix"].upper(), hub["file"], revision or "main")

    path = user_path(source)
    if not path.exists():
        hint = "; a Hub id looks like org/repo, org/repo:Q4_K_M or org/repo/file.gguf"
        if hub:
            hint = f"; it is not taken as a Hub id because the folder {path.parts[0]} exists here"
        raise FileNotFoundError(f"There is no file or folder {path}{hint if isinstance(source, str) else ''}")
    if revision is not None:
        raise ValueError(f"revision applies only to a Hub id, and {path} is a local path")
    if path.suffix == ".safetensors" and not path.is_dir():
        raise ValueError(f"{path} is only a part of a checkpoint; give its folder, {path.parent}")
    return path
