"""Unigram vocabularies (`t5`), encoded by the sentencepiece library."""

import math
from collections.abc import Sequence

import numpy as np

from llamacore.text.tokenizers.pieces import byte_tokens, load_processor
from llamacore.text.tokenizers.scheme import Encode, Scheme
from llamacore.text.tokenizers.vocabulary import NORMAL, Keys, Vocabulary, damaged


class Unigram(Scheme):
    """Normalizes a text, then cuts it into the tokens whose scores have the highest sum."""

    is_literal = False
    # The library is quick and small here, and breaks ties by the rounding of all the scores so far.
    window = 1 << 18

    def __init__(self, keys: Keys) -> None:
        self.vocabulary = Vocabulary(keys, {"padding": 0, "eos": 1, "unknown": 2}, default_add_eos=True)
        if "unknown" not in self.vocabulary.ids:
            raise damaged("unknown_token_id", "is missing")
        byte_tokens(self.vocabulary)  # never made, but they must decode
        self._scores = keys.array("scores", float, int, length=len(self.vocabulary.tokens))
        if not self._scores or not math.isfinite(sum(self._scores)):
            raise damaged("scores", "is missing or not finite")
        self.adds_prefix_space = keys.scalar("add_space_prefix", False)
        self._squeeze_spaces = keys.scalar("remove_extra_whitespaces", False)
        self._charsmap = bytes(value & 0xFF for value in keys.array("precompiled_charsmap", int))  # or int8
        if self._charsmap and not is_sound_charsmap(self._charsmap):
            raise damaged("precompiled_charsmap", "is cut short or points outside itself")

    def build(self, texts: Sequence[str] | None = None) -> Encode:
        return load_processor(
            self.vocabulary.spellings(NORMAL),
            self._scores,
            self.vocabulary.ids["unknown"],
            charsmap=self._charsmap,
            add_prefix=self.adds_prefix_space,
            squeeze_spaces=self._squeeze_spaces,
        )


def is_sound_charsmap(charsmap: bytes) -> bool:
    """Whether every look-up stays inside the map. Some versions of sentencepiece crash if one does not.

    The map is a byte count, a double-array trie of that size, and replacements that each end in NUL.
    """
    size = int.from_bytes(charsmap[:4], "little")
    if not size or size % 1024 or 4 + size >= len(charsmap) or charsmap[-1]:
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    # A unit with bit 31 is a replacement's offset. Any other is a node: the byte that leads to it, bit 8
    # if a key ends there, and from bit 10 what to XOR its index with to reach the block of its children.
    is_node = units >> 31 == 0
    children = (np.arange(len(units)) ^ units >> 10 << (units >> 9 & 1) * 8)[is_node]
    if not is_node[0] or children.max() >= len(units):
        return False
    offsets = units[children[units[is_node] >> 8 & 1 == 1]] & 0x7FFFFFFF
    return bool((offsets < len(charsmap) - 4 - size).all())
