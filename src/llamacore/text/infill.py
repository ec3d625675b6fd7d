"""The prompt with which a code model fills in the text between a prefix and a suffix."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llamacore.text.tokenizer import Tokenizer

# Of the prefix's, the suffix's and the middle's token. Older files have the second set of keys.
_KEYS = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))
_SUFFIX_FIRST = ("[PREFIX]", "[SUFFIX]", "[MIDDLE]")  # Codestral's, whose reply follows the prefix
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    _SUFFIX_FIRST,
)
_ENDS = ("▁<EOT>", "<|file_separator|>", "<file_sep>")
_LEAD = "\U0010fffd"  # no token holds it, so it takes the space that some vocabularies put before a text


class Infill(NamedTuple):
    tokens: list[int]
    end_tokens: frozenset[int]  # beside the vocabulary's own


def infill(
    tokenizer: Tokenizer,
    metadata: Mapping[str, Any],
    prefix: str,
    suffix: str,
    parse_special: bool,
    limit: int,
) -> Infill:
    """A text of more than `limit` tokens raises ContextOverflowError."""
    known = {text for texts in (*_SPELLINGS, _ENDS) for text in texts}
    ids = {text: tokenizer.special_tokens[text] for text in known if text in tokenizer.special_tokens}
    named = ([metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys] for keys in _KEYS)
    spelled = ([ids.get(text) for text in texts] for texts in _SPELLINGS)
    marks: list[Any] | None = next(
        (
            found
            for found in (*named, *spelled)
            if all(isinstance(i, int) and 0 <= i < len(tokenizer) for i in found)
        ),
        None,
    )
    if marks is None:
        raise ValueError("suffix cannot take effect: the model has no tokens for filling in the middle")

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False, parse_special=parse_special, limit=limit)

    lead = _LEAD if tokenizer.piece(encode("a")[0]).startswith(b" ") else ""
    before, after = [marks[0], *encode(prefix)], [marks[1], *encode(lead + suffix)[len(encode(lead)) :]]
    body = after + before if marks[0] == ids.get(_SUFFIX_FIRST[0]) else [*before, *after, marks[2]]
    opening = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos]
    return Infill(opening + body, frozenset({*marks, *(ids[text] for text in _ENDS if text in ids)}))
