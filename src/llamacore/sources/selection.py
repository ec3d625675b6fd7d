"""Which of a repository's GGUF files a Hub id means."""

import re

from llamacore.errors import LlamacoreError
from llamacore.sources.location import HubSource

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix\.gguf$", re.IGNORECASE)


def models(files: list[str], mix: str | None = None) -> list[str]:
    """The GGUF models among the files, each by its first part; with `mix`, those named after it."""
    ggufs = [file for file in files if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file)]
    found = sorted({_parts(file)[0] for file in ggufs})
    if mix is None:
        return found
    # Q4_K must not find Q4_K_M, nor F16 find BF16.
    pattern = re.compile(rf"(^|[/._-]){re.escape(mix)}[/.-]", re.IGNORECASE)
    return [file for file in found if pattern.search(file)]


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
    return _parts(found[0])


def _parts(file: str) -> list[str]:
    split = _PART.search(file)
    if not split or not int(split[1]):
        return [file]
    return [f"{file[: split.start()]}-{n:05}-of-{split[1]}.gguf" for n in range(1, int(split[1]) + 1)]
