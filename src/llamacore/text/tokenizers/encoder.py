"""Encodes text with one vocabulary: its special tokens, and its scheme for the text between them."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from llamacore.text.guard import guarded
from llamacore.text.tokenizers.scheme import Encode, Scheme
from llamacore.text.tokenizers.specials import Specials
from llamacore.text.tokenizers.windows import encode_in_windows

if TYPE_CHECKING:
    from llamacore.text.tokenizers.bound import TokenBound

# The whole encoder takes longer to build than a small model takes to load. So the first texts each get one
# with only the tokens inside them, until that has cost about as much as the whole one would.
_PARTIAL_BUDGET = 8192  # in characters of text
_PARTIAL_OVERHEAD = 128  # what a build costs besides its text, in the same unit
_SHORT_TEXT = 1 << 16  # in characters; it is encoded sooner than a bound on its tokens is built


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
            from llamacore.text.tokenizers.bound import TokenBound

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
