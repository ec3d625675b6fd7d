"""What the kinds of BPE share: a checked list of merges, whole or only the part that some texts need."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from llamacore.text.tokenizers.scheme import Encode, Scheme, TokenIndex
from llamacore.text.tokenizers.vocabulary import BYTE, NORMAL, USER_DEFINED, Keys, Vocabulary, damaged


class MergingScheme(Scheme):
    """Joins neighbours in the order of the merge list."""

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
