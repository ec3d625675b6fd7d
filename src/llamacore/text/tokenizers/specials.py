"""Finds special tokens in text, and keeps quoted ones from being found."""

import os
import re
import string
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from llamacore.text.tokenizers.vocabulary import CONTROL, UNKNOWN, USER_DEFINED, Vocabulary

# Put after the first character of a spelling, this marks it as quoted on its way through a template. It is
# all digits so that tojson, repr, upper and trim leave it alone, and random so that no text holds it.
_QUOTE = str(int.from_bytes(os.urandom(16), "big") | 1 << 127)

_SEARCH_STEP = 1 << 18  # characters, since a search holds the GIL
_SPACES = re.compile(r"\s*", re.ASCII)
# Phi-3's special tokens swallow the whitespace after them. Other engines know that only by the model's name.
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")


class Specials:
    """The tokens that are cut out of a text by their spelling, before the rest is encoded."""

    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        self._user_defined = vocabulary.spellings(USER_DEFINED)
        self._controls = vocabulary.spellings(CONTROL, UNKNOWN) | vocabulary.shown_controls
        self.ids = self._user_defined | self._controls
        self.ids.pop("", None)
        # One regex of all the spellings is slow to compile and to run for Gemma's thousands. So a small
        # one finds how they begin, and the few lengths that can follow are looked up.
        self._heads = re.compile("|".join(map(re.escape, {text[:2] for text in self.ids})) or "(?!)")
        self._lengths: dict[str, list[int]] = {}
        for length, first in sorted({(len(text), text[0]) for text in self.ids}, reverse=True):
            self._lengths.setdefault(first, []).append(length)
        self._strip_left, self._strip_right = vocabulary.strip_left, vocabulary.strip_right
        if not self._strip_right and PHI3_NAME.search(model_name):
            self._strip_right = frozenset(self.ids[text] for text in self.ids.keys() - PHI3_KEEPS_SPACES)
        self.swallowed = string.whitespace if self._strip_left or self._strip_right else ""

    def split(self, text: str, *, controls: bool) -> Iterator[str | int]:
        """The ids of the special tokens and, in order between them, the non-empty runs of plain text."""
        runs = text.split(_QUOTE)
        quoted = {end - 1 for end in accumulate(map(len, runs[:-1]))}
        text = "".join(runs)

        def counts(start: int, spelling: str) -> bool:
            if start in quoted:
                return spelling not in self._controls
            return controls or spelling in self._user_defined

        done = 0
        while match := self._search(text, done, counts):
            start, spelling = match
            token, before = self.ids[spelling], text[done:start]
            if before := before.rstrip(string.whitespace) if token in self._strip_left else before:
                yield before
            yield token
            done = start + len(spelling)
            if token in self._strip_right and (gap := _SPACES.match(text, done)):
                done = gap.end()
        if done < len(text):
            yield text[done:]

    def quote(self, value: Any) -> Any:
        """A copy of JSON-like data, whose control-token spellings `split` will take as plain text."""
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = map(self.quote, value)
            return list(items) if isinstance(value, list) else tuple(items)
        if not isinstance(value, str):
            return value
        runs, done = [], 0
        while match := self._search(value, done, lambda _, spelling: spelling in self._controls):
            runs.append(value[done : match[0] + 1])
            done = match[0] + 1
        return _QUOTE.join([*runs, value[done:]])

    def _search(self, text: str, start: int, counts: Callable[[int, str], bool]) -> tuple[int, str] | None:
        """The place and spelling of the leftmost, and there the longest, special token that counts."""
        while start < len(text):
            if not (head := self._heads.search(text, start, start + _SEARCH_STEP + 1)):
                start += _SEARCH_STEP
                continue
            start = head.start()
            for length in self._lengths[text[start]]:
                spelling = text[start : start + length]
                if spelling in self.ids and counts(start, spelling):
                    return start, spelling
            start += 1
        return None
