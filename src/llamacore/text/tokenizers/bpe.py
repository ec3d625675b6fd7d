"""BPE vocabularies, encoded by the tokenizers library: byte-level (`gpt2`), and on characters (`gemma4`)."""

import re
from abc import abstractmethod
from codecs import charmap_decode
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from llamacore.text.tokenizers.pretokenizers import find_pre_tokenizer
from llamacore.text.tokenizers.scheme import Encode, Scheme, TokenIndex, is_unicode, load_pipeline
from llamacore.text.tokenizers.spm import BYTE_SPELLINGS, byte_tokens
from llamacore.text.tokenizers.vocabulary import BYTE, NORMAL, USER_DEFINED, Keys, Vocabulary, damaged

# GPT-2 spells a visible Latin-1 byte as itself, and the other 68 as U+0100 onwards.
_HIDDEN_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF = {
    chr(0x100 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte): byte for byte in range(256)
}
_CHARACTERS = "".join(_BYTE_OF)  # by byte
_SPELLED = re.compile("[!-~\xa1-\xac\xae-\u0143]*")
_RUNS = re.compile("[^\n]+|\n+")


class MergingScheme(Scheme):
    """Joins neighbours in the order of a checked list of merges: all of it, or what some texts need."""

    def __init__(self, keys: Keys, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        if "tokenizer.ggml.merges" not in keys.metadata:
            raise damaged("merges", "is missing")
        self._merges: tuple[str, ...] = keys.array("merges", str)

    def build(self, texts: Sequence[str] | None = None) -> Encode:
        ids, merges = self.index.ids, self._merges
        if texts is not None:
            ids = self._needed_for(texts)
            pairs = {f"{token[:cut]} {token[cut:]}" for token in ids for cut in range(1, len(token))}
            merges = tuple(filter(pairs.__contains__, merges))
        # Sifting the merges adds a third to the time, so it waits until the library objects to one.
        # Only their results are checked first, since the library can panic on a missing one.
        if all(merge.replace(" ", "") in ids for merge in merges):
            with suppress(Exception):  # its errors have no narrower class
                return self._load(ids, merges)
        return self._load(ids, self._usable_merges(ids, merges))

    @abstractmethod
    def _can_occur(self, spelling: str) -> bool:
        """Whether a text, as this scheme spells it, can hold all of these characters."""

    def _needed_for(self, texts: Sequence[str]) -> dict[str, int]:
        """The tokens that these texts can be made of."""
        spelled = set(map(self.spell, texts))
        # Byte-level BPE drops a byte that has no token, and its neighbours can then merge.
        spelled |= {"".join(filter(self.index.ids.__contains__, text)) for text in spelled}
        return self.index.within(spelled)

    @abstractmethod
    def _load(self, ids: dict[str, int], merges: Sequence[str]) -> Encode: ...

    @cached_property
    def index(self) -> TokenIndex:
        # Control tokens are left out, so that no merge can make one out of plain text.
        ids = self.vocabulary.spellings(NORMAL, USER_DEFINED, BYTE)
        ids.pop("", None)
        if not self._can_occur("".join(ids)):
            ids = {text: token for text, token in ids.items() if self._can_occur(text)}
        return TokenIndex(ids)

    def _usable_merges(self, ids: dict[str, int], merges: Sequence[str]) -> list[str]:
        """Without the merges of control tokens or raw spaces, which can never apply."""
        tokens, usable = set(self.vocabulary.tokens), []
        for merge in merges:
            cut = merge.find(" ", 1)
            left, right = merge[:cut], merge[cut + 1 :]
            needed = {left, right, left + right}
            if cut < 0 or not needed <= tokens:
                raise damaged("merges", f"holds {merge!r}, which does not join two tokens into a third")
            if needed <= ids.keys() and merge.count(" ") == 1:
                usable.append(merge)
        return usable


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
