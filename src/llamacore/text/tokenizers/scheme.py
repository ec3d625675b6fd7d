"""What each kind of tokenizer provides."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from llamacore.text.tokenizers.vocabulary import BYTE, NORMAL, Vocabulary

Encode = Callable[[str], list[int]]

SPACE = "▁"  # how all but byte-level vocabularies spell a space
_SURROGATE = re.compile("[\ud800-\udfff]")


class Scheme(ABC):
    """One value of `tokenizer.ggml.model`. Making one only checks the keys; `build` does the slow work."""

    vocabulary: Vocabulary
    adds_prefix_space = False
    composes = False  # to NFC
    # Whether tokens are found in a text as `spell` writes it. A normalizer may drop or rewrite anything.
    is_literal = True
    window = 8192  # how many characters of a long text are encoded at a time

    @cached_property
    def index(self) -> "TokenIndex":
        """The tokens that plain text can become."""
        return TokenIndex(self.vocabulary.spellings(NORMAL))

    def composed(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.composes else text

    def prefixed(self, text: str, *, first: bool) -> str:
        """With the space that the library does not add by itself. `first` is false after a special token."""
        return text

    def spell(self, text: str) -> str:
        """A text in the characters that tokens are written in."""
        return text.replace(" ", SPACE)

    @abstractmethod
    def build(self, texts: Sequence[str] | None = None) -> Encode:
        """A thread-safe function that encodes the text between two special tokens.

        With `texts`, it is right for those alone. It then leaves out every token that is not a part of
        one, which no merge could have made, and is much quicker to build.
        """

    def unescape(self, spelling: str, kind: int) -> bytes:
        """The bytes that a token of the type NORMAL or BYTE stands for."""
        if kind == BYTE:
            return bytes.fromhex(spelling[3:5])
        return spelling.replace(SPACE, " ").encode(errors="surrogateescape")


def is_unicode(spelling: str) -> bool:
    """False for a token that is not UTF-8 in the file. No text contains it, and the libraries refuse it."""
    return not _SURROGATE.search(spelling)


def load_pipeline(**stages: Any) -> Encode:
    """Goes through JSON, the one way in that tokenizers 0.2x and 1.x have in common."""
    import tokenizers

    engine: Any = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", **stages}))
    if hasattr(engine, "compile"):
        engine = engine.compile()
    return lambda text: engine.encode(text, add_special_tokens=False).ids


class TokenIndex:
    """Token ids by their spelling, from which those inside a text are found without reading them all."""

    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = ids
        self._lengths = set(map(len, ids))

    def within(self, texts: Iterable[str]) -> dict[str, int]:
        runs = (
            text[start : start + length]
            for text in texts
            for length in self._lengths
            for start in range(len(text) - length + 1)
        )
        return {run: self.ids[run] for run in filter(self.ids.__contains__, runs)}
