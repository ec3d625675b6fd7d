"""What each kind of tokenizer provides."""

from collections.abc import Callable
from typing import Protocol

from llamacore.text.vocabulary import Vocabulary

Encode = Callable[[str], list[int]]


class Scheme(Protocol):
    """One value of `tokenizer.ggml.model`. Making one only checks the keys; `build` does the slow work."""

    vocabulary: Vocabulary
    adds_prefix_space: bool

    def build(self) -> Encode:
        """A thread-safe function that encodes the text between two special tokens."""

    def unescape(self, spelling: str, kind: int) -> bytes:
        """The bytes that a token of the type NORMAL or BYTE stands for."""
