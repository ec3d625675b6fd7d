"""Gemma 4's vocabulary (`gemma4`): BPE on characters, encoded by the tokenizers library."""

import re
from collections.abc import Sequence

from llamacore.text.tokenizers.merges import MergingScheme
from llamacore.text.tokenizers.pieces import BYTE_SPELLINGS, byte_tokens
from llamacore.text.tokenizers.scheme import Encode, is_unicode, load_pipeline
from llamacore.text.tokenizers.vocabulary import Keys, Vocabulary, damaged

_RUNS = re.compile("[^\n]+|\n+")


class CharacterBpe(MergingScheme):
    """Merges the characters of each line. One that has no token falls back to byte tokens."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys, Vocabulary(keys, {}))
        # The model needs its BOS, and early files say that it has none.
        self.vocabulary.add_bos = "bos" in self.vocabulary.ids
        by_value = byte_tokens(self.vocabulary)
        if missing := [text for byte, text in enumerate(BYTE_SPELLINGS) if byte not in by_value]:
            raise damaged("tokens", f"lacks the byte token {missing[0]!r}")
        self._bytes = {BYTE_SPELLINGS[byte]: token for byte, token in by_value.items()}

    def _can_occur(self, spelling: str) -> bool:
        return " " not in spelling and is_unicode(spelling)

    def _load(self, ids: dict[str, int], merges: Sequence[str]) -> Encode:
        merge = load_pipeline(
            model={"type": "BPE", "byte_fallback": True, "vocab": ids | self._bytes, "merges": merges}
        )

        def encode(text: str) -> list[int]:
            tokens: list[int] = []
            for run in _RUNS.findall(self.spell(text)):
                tokens += (ids[run],) if run[0] == "\n" and run in ids else merge(run)
            return tokens

        return encode
