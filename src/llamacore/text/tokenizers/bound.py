"""A lower bound on a text's number of tokens, which is about a hundred times quicker than encoding it."""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

_STEP = 1 << 16  # characters at a time
_SLACK = 8  # tokens for each step, whose ends may be normalized differently within the whole text


class TokenBound:
    """A character counts as 1/n of a token if the longest token that contains it has n characters.

    `spell` writes a text in the characters of `tokens`. Those in `droppable`, and those that are not tokens
    themselves, may vanish from a text, so they count as nothing.
    """

    def __init__(self, tokens: Collection[str], spell: Callable[[str], str], droppable: str) -> None:
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        codes, lengths = _code_points("".join(tokens)), np.repeat(lengths, lengths)
        longest = np.zeros(codes.max(initial=0) + 2, np.int64)  # the last entry is for all later characters
        np.maximum.at(longest, codes, lengths)
        counted = np.setdiff1d(codes[lengths == 1], _code_points(spell(droppable)))
        self._shares = np.zeros(len(longest))
        self._shares[counted] = 1 / longest[counted]
        self._spell = spell

    def exceeds(self, text: str, limit: int) -> bool:
        """True only if the text is sure to have more than `limit` tokens."""
        least = 0.0
        for start in range(0, len(text), _STEP):
            codes = _code_points(self._spell(text[start : start + _STEP]))
            least += self._shares.take(codes, mode="clip").sum() - _SLACK
            if least > limit:
                return True
        return False


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
