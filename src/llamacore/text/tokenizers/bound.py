"""A lower bound on a text's number of tokens, which is about a hundred times quicker than encoding it."""

import numpy as np
from numpy.typing import NDArray

from llamacore.text.tokenizers.scheme import Scheme
from llamacore.text.tokenizers.specials import Specials

_STEP = 1 << 16  # characters at a time
_SLACK = 8  # tokens for each step, whose ends may be normalized differently within the whole text


class TokenBound:
    """A character counts as 1/n of a token if the longest token that contains it has n characters.

    One that is not a token itself may be dropped, and whitespace may be swallowed by a special token, so
    those count as nothing.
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
