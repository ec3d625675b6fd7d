"""The names of a split GGUF model's parts."""

import re

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def part_names(name: str) -> list[str]:
    """All parts of the model that the file `name` belongs to, in order. An unsplit model has one."""
    split = _PART.search(name)
    if not split or not int(split[1]):
        return [name]
    return [f"{name[: split.start()]}-{n:05}-of-{split[1]}.gguf" for n in range(1, int(split[1]) + 1)]
