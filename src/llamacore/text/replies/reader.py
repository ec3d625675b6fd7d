"""Reads a text that is still arriving."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

from llamacore.text.replies.marks import GAP, HOLES, TAG, atoms, pieces

_T = TypeVar("_T")
Parsing: TypeAlias = Generator[None, None, _T]  # it yields for more text, and returns what it has read
Emit: TypeAlias = Callable[[str], object]

# Outside a string, and in one.
_JSON_MARKS = re.compile(r'["{}\[\],\s<]'), re.compile(r'"|\\')


class Reader:
    """Each method is a generator, which yields when it needs more text."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False
        self.cut = False  # something else than the model ended it
        self.hole = ""  # what filled the last hole of a mark
        self.starved = False  # it was cut within a mark that `match` last tried

    def take(self, *texts: str) -> Parsing[str | None]:
        """The first of the texts that comes next."""
        for text in texts:
            while len(rest := self.text[self.at : self.at + len(text)]) < len(text) and text.startswith(rest):
                if self.ended:
                    self.starved = self.cut
                    break
                yield
            if rest == text:
                self.at += len(text)
                return text
        return None

    def run(self, pattern: str) -> Parsing[str]:
        """As much as the pattern matches. It must also match every start of that."""
        while True:
            found = re.compile(pattern).match(self.text, self.at)
            start, end = self.at, found.end() if found else self.at
            if self.ended or len(self.text) > end + (self.text[end : end + 1] == " "):
                self.at = end
                return self.text[start:end]
            yield

    def match(self, *marks: str, peek: bool = False) -> Parsing[str | None]:
        """The first of the marks that comes next, after any whitespace."""
        start, self.starved = self.at, False
        for mark in filter(pieces, marks):
            for piece in (GAP, *pieces(mark)):
                if piece == GAP:
                    yield from self.run(r"\s*")
                elif piece in HOLES:
                    self.hole = yield from self.run(HOLES[piece])
                    if not self.hole:
                        self.starved |= self.cut and self.at == len(self.text)
                        break
                elif not (yield from self.take(piece)):
                    break
            else:
                self.at = start if peek else self.at
                return mark
            self.at = start
        return None

    def at_space(self) -> Parsing[bool]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1].isspace()

    def at_end(self) -> Parsing[bool]:
        """Whether only whitespace is left."""
        start = self.at
        yield from self.run(r"\s*")
        ends, self.at = self.at == len(self.text), start
        return ends

    def until(self, *texts: str, emit: Emit = len, trim: bool = False) -> Parsing[str]:
        """Up to the first of the texts, or the end. With `trim`, it stops before any space ahead of one."""
        start, pattern = self.at, re.compile("|".join(map(re.escape, texts)) or "(?!)")
        while True:
            found = pattern.search(self.text, self.at)
            end = found.start() if found else len(self.text) if self.ended else self._first_unsure(texts)
            piece = self.text[self.at : end]
            if piece := piece.rstrip() if trim and (found or not self.ended) else piece:
                self.at += len(piece)
                emit(piece)
            if found or self.ended:
                return self.text[start : self.at]
            yield

    def seek(self, marks: Collection[str], emit: Emit, *, trim: bool = False) -> Parsing[str | None]:
        """Up to the first of the marks, which it returns. A tag that was cut short is left out."""
        starts = {atoms(pieces(mark)[0])[0] for mark in marks}
        while True:
            yield from self.until(*starts, emit=emit, trim=trim)
            if self.at == len(self.text):
                return None
            if mark := (yield from self.match(*marks, peek=True)):
                return mark
            space = yield from self.run(r"\s*")
            if self.starved and re.match(TAG, self.text[self.at :]):
                self.at = len(self.text)
                return None
            emit(space + self.text[self.at])
            self.at += 1

    def json(self, emit: Emit = len) -> Parsing[str]:
        """The text of one JSON value, as far as its quotes and brackets tell."""
        yield from self.run(r"\s*")
        start = scanned = self.at
        depth, quoted, done = 0, False, False
        while True:
            while not done and (found := _JSON_MARKS[quoted].search(self.text, scanned)):
                mark, scanned = found[0], found.end()
                if mark == "\\":
                    scanned += 1
                elif mark == "<" or (depth == 0 and mark not in '"{['):
                    scanned, done = found.start(), True
                else:
                    quoted ^= mark == '"'
                    depth += (mark in "{[") - (mark in "}]")
                    done = depth == 0 and not quoted
            end = scanned if done else len(self.text)
            if end > self.at:
                emit(self.text[self.at : end])
            self.at, scanned = end, max(scanned, end)
            if done or self.ended:
                return self.text[start:end]
            yield

    def _first_unsure(self, texts: tuple[str, ...]) -> int:
        """Where the text's end may be the start of one of them."""
        first = max(self.at, len(self.text) - max(map(len, texts), default=0))
        starts = (i for i in range(first, len(self.text)) for text in texts if text.startswith(self.text[i:]))
        return next(starts, len(self.text))
