"""Which of a repository's GGUF files a Hub id means."""

import re

from llamacore.errors import LlamacoreError
from llamacore.formats.split import part_names
from llamacore.sources.location import HubSource

# Vision projectors, imatrices and draft heads are published beside the models, under the same mixes.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)[-_][^/]*$", re.I)
# Words that mark a variant of a mix, such as Unsloth's UD-Q4_K_M, or a model with a draft head inside.
_VARIANT = re.compile(r"(?<![a-z0-9])(ud|i1|mtp|eagle3|dflash|dspark)(?![a-z0-9])", re.I)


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
