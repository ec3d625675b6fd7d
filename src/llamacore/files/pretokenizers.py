"""The name under which GGUF knows a byte-level tokenizer's way of splitting text."""

import json

from llamacore.errors import UnsupportedModelError
from llamacore.files.folder import Json

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _or_spaces(*choices: str) -> tuple[str]:
    return ("|".join([*choices, r"\s*[\r\n]+|\s+(?!\S)|\s+"]),)


# Patterns as tokenizer.json spells them, in the order in which they split.
_NAMES: dict[tuple[str, ...], str] = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    _or_spaces(_SUFFIX, _LEAD + r"\p{L}+", _DIGITS, _SIGNS + r"[\r\n]*"): "llama-bpe",
    _or_spaces(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*"): "qwen2",
    _or_spaces(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): "qwen35",
    _or_spaces(*_CASED_WORDS, _DIGIT, _SIGNS + r"[\r\n/]*"): "tekken",
    _or_spaces(*(f"{word}{_SUFFIX}?" for word in _CASED_WORDS), _DIGITS, _SIGNS + r"[\r\n/]*"): "gpt-4o",
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT): (
        "deepseek-coder"
    ),
}
# The name also decides whether a piece that is itself a token skips the merges.
_IGNORE_MERGES = ("llama-bpe", "tekken")


def pretokenizer_name(steps: list[Json], ignore_merges: bool) -> str:
    name = _NAMES.get(tuple(pattern for step in steps for pattern in _patterns(step)))
    if name is None:
        raise UnsupportedModelError(
            f"tokenizer.json has a pre-tokenizer that is none of {', '.join(_NAMES.values())}, "
            f"so a GGUF file would split text wrongly: {json.dumps(steps)}"
        )
    if ignore_merges != (name in _IGNORE_MERGES):
        raise UnsupportedModelError(
            f"tokenizer.json sets ignore_merges to {ignore_merges}, "
            f"and GGUF implies the opposite for the {name} pre-tokenizer"
        )
    return name


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            # Keeping only the matches is the same as isolating them, for patterns that match all text.
            step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"])
        ):
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    return ["unknown"]
