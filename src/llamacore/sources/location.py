"""What a model's source names: a path or a repository on the Hub, and which of its GGUF files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from llamacore.arguments import user_path
from llamacore.errors import LlamacoreError
from llamacore.formats.split import part_names

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<mix>[\w.-]+)|/(?P<file>.+\.gguf)|(?<!\.gguf))",
    re.ASCII | re.IGNORECASE,
)
# Vision projectors, imatrices and draft heads are published beside the models, under the same mixes.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)[-_][^/]*$", re.I)
# Words that mark a variant of a mix, such as Unsloth's UD-Q4_K_M, or a model with a draft head inside.
_VARIANT = re.compile(r"(?<![a-z0-9])(ud|i1|mtp|eagle3|dflash|dspark)(?![a-z0-9])", re.I)
# A file's name is the model's, then maybe its mix, and then maybe the number of its part.
_NAME = re.compile(
    r"(?:.*/)?(?P<head>mtp[-_])?(?P<model>.+?)(?:[._-](?:ud|i1))?"
    r"(?:[._-](?P<mix>[it]?q\d\w*|b?f16|f32|mxfp4\w*))?(?:-\d{5}-of-\d{5})?\.gguf"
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


def is_model(file: str) -> bool:
    return file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file)


def models(files: list[str], mix: str | None = None) -> list[str]:
    """The GGUF models among the files, each by its first part; with `mix`, those that it names best."""
    found = sorted({part_names(file)[0] for file in files if is_model(file)})
    if mix is None:
        return found
    # Q4_K must not find Q4_K_M, nor F16 find BF16.
    pattern = re.compile(rf"(^|[/._-]){re.escape(mix)}[/.-]", re.I)
    marks = {file: len(_VARIANT.findall(file)) for file in found if pattern.search(file)}
    return [file for file, count in marks.items() if count == min(marks.values())]


def draft_head_of(model: str, files: Iterable[str]) -> str | None:
    """The file `mtp-NAME` for the model `NAME`: in the same mix if possible, or else in a quantized one."""
    ours = _NAME.fullmatch(model.lower())
    heads = {
        file: name["mix"] or ""
        for file in sorted(files)
        if ours
        and (name := _NAME.fullmatch(file.lower()))
        and name["head"]
        and name["model"] == ours["model"]
    }
    same = ours and (ours["mix"] or "")
    return min(heads, key=lambda file: (heads[file] != same, "q" not in heads[file]), default=None)


def mmproj_of(model: str, files: list[str], *, published: bool = False) -> str | None:
    """The image encoder's file for `model`: `mmproj-` and its own name, or else in F16 if there is one.

    Another model's encoder would give nonsense, so its name must be the model's. Only if all the models are
    mixes of one may it have no name, or any name if they were `published` together.
    """

    def name_of(file: str) -> str:
        name = _NAME.fullmatch(re.sub(r"(^|[._-])mmproj", "", "-" + file.lower().rpartition("/")[2]))
        return name["model"].strip("._-") if name else ""

    def unnamed(name: str) -> bool:
        return re.fullmatch(r"(model)?|q\d\w*|b?f16|f32", name) is not None

    found = {file: name_of(file) for file in sorted(files) if re.search(r"mmproj.*\.gguf$", file, re.I)}
    own = [file for file in found if found[file] == name_of(model)]
    if not own and len({name_of(file) for file in models(files)}) == 1:
        own = [file for file in found if published or unnamed(found[file])]
    order = {file: (file != f"mmproj-{model}", not re.search(r"(?<!b)f16", file, re.I)) for file in own}
    return min(own, key=order.__getitem__, default=None)


def choose(source: HubSource, files: list[str]) -> list[str]:
    """All parts of the one model that `source` names."""
    found = [source.file] if source.file in files else [] if source.file else models(files, source.mix)
    if len(found) != 1:
        choices = ", ".join(found or models(files)) or "none"
        problem = "several GGUF models" if found else "no GGUF model"
        wanted = f" named {source.file or source.mix}" if source.file or source.mix else ""
        raise LlamacoreError(
            f"{source.repo} has {problem}{wanted}; choose with {source.repo}:MIX or "
            f"{source.repo}/FILE.gguf among its GGUF files: {choices}"
        )
    return part_names(found[0])
