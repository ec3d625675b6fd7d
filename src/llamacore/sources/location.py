"""What a model's source names: a path or a repository on the Hub, and which of its GGUF files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from llamacore.arguments import user_path
from llamacore.conversion.folder import is_checkpoint, names_in
from llamacore.errors import LlamacoreError
from llamacore.formats.split import part_names

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<mix>[\w.-]+)|/(?P<file>.+\.gguf)|(?<!\.gguf))",
    re.ASCII | re.IGNORECASE,
)
_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?", re.I
)
_HUB_PAGE = re.compile(
    r"(?P<repo>[^/]+/[^/]+)/(?P<view>tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<rest>.+))?"
)
_USUAL_MIX = "Q4_K_M"  # llama.cpp's choice too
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
    """Where a model is. A folder that holds one GGUF model, and no checkpoint, stands for that file."""
    place = parse(source, revision)
    if isinstance(place, Path) and place.is_dir():
        names = [name for name in names_in(place) if not name.startswith(".")]
        if len(found := models(names)) == 1 and not (is_checkpoint(names) or "adapter_config.json" in names):
            return place / found[0]
    return place


def parse(source: str | os.PathLike[str], revision: str | None) -> Path | HubSource:
    """An existing path, or a Hub id. Only a string can be an id, and not if it starts with a local folder."""
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be the name of a branch, tag or commit, not {revision!r}")
    if not os.fspath(source) or revision == "":
        raise ValueError("The model's source and revision cannot be empty")
    if found := hub_source(source, revision):
        return found

    path = user_path(source)
    if not path.exists():
        hint = "; a Hub id looks like org/repo, org/repo:Q4_K_M or org/repo/file.gguf"
        if re.match("https?:/", os.fspath(source), re.I):
            hint = "; only the URLs of huggingface.co are opened, so download the file and give its path"
        elif _HUB_ID.fullmatch(os.fspath(source)):
            hint = f"; it is not taken as a Hub id because the folder {path.parts[0]} exists here"
        raise FileNotFoundError(f"There is no file or folder {path}{hint if isinstance(source, str) else ''}")
    if revision is not None:
        raise ValueError(f"revision applies only to a Hub id, and {path} is a local path")
    if path.suffix == ".safetensors" and not path.is_dir():
        raise ValueError(f"{path} is only a part of a checkpoint; give its folder, {path.parent}")
    return path


def hub_source(source: str | os.PathLike[str], revision: str | None) -> HubSource | None:
    if not isinstance(source, str):
        return None
    if (url := _HUB_URL.fullmatch(source)) and not os.path.exists(source):  # noqa: PTH110 - of any length
        return _from_url(url, revision)
    hub = _HUB_ID.fullmatch(source)
    return _from_id(hub, revision) if hub and not Path(hub["repo"]).parent.is_dir() else None


def _from_id(hub: re.Match[str], revision: str | None) -> HubSource:
    mix = hub["mix"] and hub["mix"].upper()
    return HubSource(hub["repo"], None if mix == "LATEST" else mix, hub["file"], revision or "main")


def _from_url(url: re.Match[str], revision: str | None) -> HubSource:
    name = url["path"].rstrip("/")
    if page := _HUB_PAGE.fullmatch(name):
        if revision not in (None, shown := unquote(page["revision"])):
            raise ValueError(f"{url[0]} names the revision {shown!r}, and revision is {revision!r}; give one")
        name, revision = page["repo"], shown
        if page["rest"]:  # a split model's folder is named after its mix
            name += (":" if page["view"] == "tree" else "/") + page["rest"]
    name = unquote(name)
    if file := parse_qs(url["query"] or "").get("show_file_info"):  # a file chosen on the repository's page
        name = "/".join([*re.split("[/:]", name)[:2], file[0]])
    if not (hub := _HUB_ID.fullmatch(name)):
        raise ValueError(f"{url[0]} is not the address of a model's repository, or of a GGUF file in one")
    return _from_id(hub, revision)


def mix_of(file: str) -> str | None:
    """The mix in a GGUF file's name."""
    name = _NAME.fullmatch(file.lower())
    return name["mix"].upper() if name and name["mix"] else None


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
    if len(found) > 1 and not source.names_file:
        found = models(files, _USUAL_MIX) or found
    if len(found) != 1:
        choices = ", ".join(found or models(files)) or "none"
        problem = "several GGUF models" if found else "no GGUF model"
        wanted = f" named {source.file or source.mix}" if source.file or source.mix else ""
        raise LlamacoreError(
            f"{source.repo} has {problem}{wanted}; choose with {source.repo}:MIX or "
            f"{source.repo}/FILE.gguf among its GGUF files: {choices}"
        )
    return part_names(found[0])
