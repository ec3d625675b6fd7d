"""Byte-level BPE vocabularies (`gpt2`), encoded by the tokenizers library."""

import json
from collections.abc import Container
from typing import Any

from llamacore.text.pretokenizers import find_pre_tokenizer
from llamacore.text.scheme import Encode
from llamacore.text.vocabulary import BYTE, NORMAL, USER_DEFINED, Keys, Vocabulary, damaged

# GPT-2 spells a visible Latin-1 byte as itself, and the other 68 as U+0100 onwards.
_HIDDEN_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF = {
    chr(0x100 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte): byte for byte in range(256)
}


class ByteLevelBpe:
    """Cuts text into words, then joins each word's bytes in the order of the merge list."""

    adds_prefix_space = False

    def __init__(self, keys: Keys) -> None:
        self._pre = find_pre_tokenizer(keys.scalar("pre", "") or "default")
        self.vocabulary = Vocabulary(keys, {}, default_add_bos=self._pre.add_bos)
        if "tokenizer.ggml.merges" not in keys.metadata:
            raise damaged("merges", "is missing")
        self._merges: tuple[str, ...] = keys.array("merges", str)

    def build(self) -> Encode:
        import tokenizers

        # JSON is the one way in that tokenizers 0.2x and 1.x have in common.
        engine: Any = tokenizers.Tokenizer.from_str(self._describe())
        if hasattr(engine, "compile"):
            engine = engine.compile()
        return lambda text: engine.encode(text, add_special_tokens=False).ids

    def unescape(self, spelling: str, kind: int) -> bytes:
        try:
            return bytes([_BYTE_OF[character] for character in spelling])
        except KeyError:  # an added token that its converter marked as normal
            return spelling.encode(errors="surrogateescape")

    def _describe(self) -> str:
        # Control tokens are left out, so that no merge can make one out of plain text.
        ids = self.vocabulary.spellings(NORMAL, USER_DEFINED, BYTE)
        if not _is_unicode("".join(ids)):
            ids = {text: token for text, token in ids.items() if _is_unicode(text)}
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        steps.append(
            {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        )
        model = {
            "type": "BPE",
            "ignore_merges": self._pre.whole_words,
            "vocab": ids,
            "merges": self._usable_merges(ids),
        }
        pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
        return json.dumps({"version": "1.0", "pre_tokenizer": pre_tokenizer, "model": model})

    def _usable_merges(self, usable: Container[str]) -> list[str]:
        """The merges that can apply to byte-mapped text. The library fails on any other."""
        kept, dropped = [], []
        for merge in self._merges:
            left, _, right = merge.partition(" ")
            if (
                left
                and right
                and " " not in right
                and left in usable
                and right in usable
                and left + right in usable
            ):
                kept.append(merge)
            else:
                dropped.append(merge)
        tokens = set(self.vocabulary.tokens if dropped else ())
        for merge in dropped:
            cut = merge.find(" ", 1)
            left, right = merge[:cut], merge[cut + 1 :]
            if cut < 0 or not tokens >= {left, right, left + right}:
                raise damaged("merges", f"holds {merge!r}, which does not join two tokens into a third")
        return kept


def _is_unicode(text: str) -> bool:
    """False for a spelling whose bytes in the file were not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
