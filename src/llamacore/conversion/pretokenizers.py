"""The name under which GGUF knows a byte-level tokenizer's way of splitting text."""

import json

from llamacore.conversion.folder import Json
from llamacore.errors import UnsupportedModelError
from llamacore.text.tokenizers.pretokenizers import PRE_TOKENIZERS

_CONVERTIBLE = ("gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "deepseek-coder")
_PUNCTUATION = PRE_TOKENIZERS["falcon"].patterns[0]
# By their patterns in tokenizer.json, which most spell just as we do.
_NAMES = {PRE_TOKENIZERS[name].patterns: name for name in _CONVERTIBLE} | {
    # No token of Falcon's joins a digit to anything else, so it can do without the third step.
    (_PUNCTUATION, *PRE_TOKENIZERS["gpt-2"].patterns, r"\p{N}+", "[0-9][0-9][0-9]"): "falcon",
    (r" ?[^(\s|[.,!?…。，、।۔،])]+",): "bloom",
}


def pretokenizer_name(steps: list[Json], ignore_merges: bool) -> str:
    name = _NAMES.get(tuple(pattern for step in steps for pattern in _patterns(step)))
    if name is None:
        raise UnsupportedModelError(
            f"tokenizer.json has a pre-tokenizer that is none of {', '.join(_NAMES.values())}, "
            f"so a GGUF file would split text wrongly: {json.dumps(steps)}"
        )
    if name == "llama-bpe" and not ignore_merges:
        return "dbrx"
    # GPT-4o's vocabulary is published with either setting, under the one name.
    if ignore_merges != PRE_TOKENIZERS[name].whole_words and name != "gpt-4o":
        raise UnsupportedModelError(
            f"tokenizer.json sets ignore_merges to {ignore_merges}, "
            f"and GGUF implies the opposite for the {name} pre-tokenizer"
        )
    return name


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return list(PRE_TOKENIZERS["gpt-2"].patterns) if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [r"\p{N}" if step.get("individual_digits") else r"\p{N}+"]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_PUNCTUATION]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            # Keeping only the matches is the same as isolating them, for patterns that match all text.
            step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"])
        ):
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    return ["unknown"]
