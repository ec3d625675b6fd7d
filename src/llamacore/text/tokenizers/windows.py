"""Encodes a long text in overlapping windows.

The tokenizer libraries need over 100 bytes for each character, hold the GIL while they work, and abort the
process when memory runs out. So they only ever see a window of the text.

A window starts with the last characters of the one before, and the two are joined at a token on which they
agree. For BPE that is exact, because a sequence of tokens is the encoding of its text whenever each pair of
neighbours is. A window ends with a word where it can, so that a pre-tokenizer sees whole words too.
"""

import re
from collections.abc import Iterator

from llamacore.text.tokenizers.scheme import Encode

_OVERLAP = 512  # in characters: two of the longest tokens
_LONGEST_WORD = 1 << 15
_LARGEST_WINDOW = 1 << 20
_WORD_END = re.compile(r"\S(?=\s)")


def encode_in_windows(encode: Encode, text: str, size: int) -> Iterator[list[int]]:
    """Lists of ids that join to `encode(text)`. Each is computed only when it is asked for."""
    read = _window_end(text, size)
    window = text[:read]
    ids, done = encode(window), 0  # the first `done` of the window's ids belong to the window before
    while read < len(text):
        tail = window[-_OVERLAP:]
        tail_ids = encode(tail)
        # More of the same adds nothing to dropped characters, to squeezed spaces or to one unknown word.
        saturated = len(tail_ids) <= 2 and encode(tail * 2) == tail_ids
        start = _run_end(text, read, set(tail)) if saturated else read
        read = _window_end(text, start + max(size, len(window) // 2))
        more = text[start:read]
        if joint := _join(encode, window, ids[done:], tail_ids, more):
            certain, window, ids, done = joint
            yield certain
        elif len(window) < _LARGEST_WINDOW:
            if saturated:
                characters = "".join(dict.fromkeys(tail))
                window = window.rstrip(characters) + characters
            window += more
            ids = encode(window)
        else:
            yield ids[done:]
            window, ids, done = more, encode(more), 0
    yield ids[done:]


def _join(
    encode: Encode, window: str, ids: list[int], tail_ids: list[int], more: str
) -> tuple[list[int], str, list[int], int] | None:
    """The `ids` that are certain, the next window, its ids, and how many of those to skip."""
    # In a run of one character, only an overlap that starts on a token's boundary gives the same tokens.
    for length in (*range(_OVERLAP, _OVERLAP + _OVERLAP // 2), len(window) // 2) if tail_ids else ():
        overlap = window[-length:]
        own = tail_ids if length == _OVERLAP else encode(overlap)
        pairs = enumerate(zip(reversed(ids), reversed(own), strict=False))
        shared = next((count for count, (a, b) in pairs if a != b), min(len(ids), len(own)))
        if shared and 2 * shared >= len(own):
            # What follows may change the overlap's last tokens, but must leave the first half.
            following, stable = encode(overlap + more), len(own) - shared // 2
            if following[:stable] != own[:stable]:
                return None
            return ids[:-shared], overlap + more, following, len(own) - shared
    return None


def _window_end(text: str, least: int) -> int:
    found = _WORD_END.search(text, least, least + _LONGEST_WORD)
    return found.end() if found else least


def _run_end(text: str, start: int, characters: set[str]) -> int:
    """Where a run of these characters ends. It searches in steps, since a search holds the GIL."""
    other = re.compile(f"[^{re.escape(''.join(characters))}]")
    steps = range(start, len(text), _LARGEST_WINDOW)
    searches = (other.search(text, step, step + _LARGEST_WINDOW) for step in steps)
    return next((found.start() for found in searches if found), len(text))
