"""Encodes text with one vocabulary: its special tokens, and its scheme for the text between them."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from llamacore.text.guard import guarded
from llamacore.text.tokenizers.scheme import Encode, Scheme
from llamacore.text.tokenizers.specials import Specials
from llamacore.text.tokenizers.windows import encode_in_windows

# The whole encoder takes longer to build than a small model takes to load. So the first texts each get one
# with only the tokens inside them, until that has cost about as much as the whole one would.
_PARTIAL_BUDGET = 8192  # in characters of text
_PARTIAL_OVERHEAD = 128  # what a build costs besides its text, in the same unit
_SHORT_TEXT = 1 << 16  # in characters; it is encoded sooner than a bound on its tokens is built
_STEP = 1 << 16  # characters that the bound takes at a time
_SLACK = 8  # tokens for each step, whose ends may be normalized differently within the whole text


class Encoder:
    """Builds what it needs on first use. With `controls`, the spellings of control tokens are tokens."""

    def __init__(self, scheme: Scheme, specials: Specials) -> None:
        self._scheme, self._specials = scheme, specials
        self._building = threading.Lock()
        self._whole: Encode | None = None
        self._partial_budget = _PARTIAL_BUDGET if scheme.is_literal else 0
        self._bound: TokenBound | None = None

    def encode(self, texts: Sequence[str], *, controls: bool) -> Iterator[Iterator[int]]:
        """The ids of each text, of which only as much is encoded as is read."""
        encode = partial(self._encode_window, self._whole or self.build(texts, controls), controls)
        return (chain.from_iterable(encode_in_windows(encode, text, self._scheme.window)) for text in texts)

    @guarded
    def exceeds(self, text: str, limit: int) -> bool:
        """True if a text is so long that it is sure to have more than `limit` tokens."""
        if len(text) <= max(limit, _SHORT_TEXT) or not self._scheme.is_literal:
            return False
        if self._bound is None:
            self._bound = TokenBound(self._scheme, self._specials)
        return self._bound.exceeds(text, limit)

    @guarded
    def build(self, texts: Sequence[str] | None = None, controls: bool = False) -> Encode:
        """A function that is right for the plain text in `texts`, or without them for any."""
        with self._building:
            if self._whole is None:
                if texts is not None:
                    self._partial_budget -= _PARTIAL_OVERHEAD + sum(map(len, texts))
                    if self._partial_budget >= 0:
                        parts = (part for text in texts for part in self._split(text, controls))
                        return self._scheme.build([part for part in parts if isinstance(part, str)])
                self._whole = self._scheme.build()
            return self._whole

    @guarded
    def _encode_window(self, plain: Encode, controls: bool, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._split(text, controls):
            ids += plain(part) if isinstance(part, str) else (part,)
        return ids

    def _split(self, text: str, controls: bool) -> Iterator[str | int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}. "
                "Decode its source with errors='replace'."
            ) from None
        scheme = self._scheme
        for index, part in enumerate(self._specials.split(text, controls=controls)):
            yield scheme.prefixed(scheme.composed(part), first=not index) if isinstance(part, str) else part


class TokenBound:
    """A lower bound on a text's number of tokens, which is about a hundred times quicker than encoding it.

    A character counts as 1/n of a token if the longest token that contains it has n characters. One that is
    not a token itself may be dropped, and a special token may swallow whitespace, so those count as nothing.
    """

    def __init__(self, scheme: Scheme, specials: Specials) -> None:
        tokens = [*scheme.index.ids, *map(scheme.spell, specials.ids)]
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        codes, lengths = _code_points("".join(tokens)), np.repeat(lengths, lengths)
        longest = np.zeros(codes.max(initial=0) + 2, np.int64)  # the last entry is for all later characters
        np.maximum.at(longest, codes, lengths)
        counted = np.setdiff1d(codes[lengths == 1], _code_points(scheme.spell(specials.swallowed)))
        self._shares = np.zeros(len(longest))
        self._shares[counted] = 1 / longest[counted]
        self._scheme = scheme

    def exceeds(self, text: str, limit: int) -> bool:
        """True only if the text is sure to have more than `limit` tokens."""
        least = 0.0
        for start in range(0, len(text), _STEP):
            codes = _code_points(self._scheme.spell(self._scheme.composed(text[start : start + _STEP])))
            least += self._shares.take(codes, mode="clip").sum() - _SLACK
            if least > limit:
                return True
        return False


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
