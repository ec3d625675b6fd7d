"""Byte-level BPE vocabularies (`gpt2`), encoded by the tokenizers library."""

import re
from codecs import charmap_decode
from collections.abc import Sequence
from typing import Any

from llamacore.text.tokenizers.merges import MergingScheme
from llamacore.text.tokenizers.pretokenizers import find_pre_tokenizer
from llamacore.text.tokenizers.scheme import Encode, load_pipeline
from llamacore.text.tokenizers.vocabulary import Keys, Vocabulary

# GPT-2 spells a visible Latin-1 byte as itself, and the other 68 as U+0100 onwards.
_HIDDEN_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF = {
    chr(0x100 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte): byte for byte in range(256)
}
_CHARACTERS = "".join(_BYTE_OF)  # by byte
_SPELLED = re.compile("[!-~\xa1-\xac\xae-\u0143]*")


class ByteLevelBpe(MergingScheme):
    """Cuts text into words, then merges each word's bytes."""

    def __init__(self, keys: Keys) -> None:
        self._pre = find_pre_tokenizer(keys.scalar("pre", "") or "default")
        self._whole_words = keys.scalar("ignore_merges", self._pre.whole_words)
        self.composes = self._pre.composes
        super().__init__(keys, Vocabulary(keys, {}, default_add_bos=self._pre.add_bos))

    def spell(self, text: str) -> str:
        return charmap_decode(text.encode(errors="surrogatepass"), "strict", _CHARACTERS)[0]

    def unescape(self, spelling: str, kind: int) -> bytes:
        try:
            return bytes([_BYTE_OF[character] for character in spelling])
        except KeyError:  # an added token that its converter marked as normal
            return spelling.encode(errors="surrogateescape")

    def _can_occur(self, spelling: str) -> bool:
        # No text is spelled with other characters, but tokenizers 1.0 would take a raw space for its byte.
        return _SPELLED.fullmatch(spelling) is not None

    def _load(self, ids: dict[str, int], merges: Sequence[str]) -> Encode:
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        byte_map = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return load_pipeline(
            pre_tokenizer={"type": "Sequence", "pretokenizers": [*steps, byte_map]},
            model={"type": "BPE", "ignore_merges": self._whole_words, "vocab": ids, "merges": merges},
        )
