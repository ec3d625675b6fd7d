"""Turns tokens into text as they arrive, holding back half characters and what may become a stop string."""

from codecs import utf_8_decode
from collections.abc import Collection, Sequence

from llamacore.text.tokenizer import Tokenizer


class Detokenizer:
    """The text of one reply. What `push` and `finish` return joins to the whole text, up to the first stop.

    `strip_prefix_space` drops the space that a SentencePiece vocabulary puts at the start of a text, and
    `strip_space` one in any vocabulary. The `shown` control tokens add their spellings.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        strip_prefix_space: bool = False,
        strip_space: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self.stops = Stops(stop)
        self._piece, self._shown = tokenizer.piece, shown
        self._first, self._strip_space = strip_prefix_space or strip_space, strip_space
        self._bytes = b""  # the start of a character

    @property
    def within_character(self) -> bool:
        return bool(self._bytes)

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now certain. After a stop, that is nothing."""
        piece = self._piece(token, special=token in self._shown, first=self._first and not self._strip_space)
        if self._first and self._strip_space:
            piece = piece.removeprefix(b" ")
        if self._first and (piece or self._piece(token)):
            self._first = False
        data = self._bytes + piece
        text, used = utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        return self.stops.push(text)

    def finish(self) -> str:
        """Return what was held back. A character that was cut short becomes U+FFFD."""
        rest, self._bytes = self._bytes.decode(errors="replace"), b""
        return self.stops.push(rest) + self.stops.finish()


class Stops:
    """Passes a text on, up to the first of some strings."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._text = ""  # the start of a stop string, perhaps
        self._stops: dict[str, list[str]] = {}  # by first character
        for text in stops:
            if not isinstance(text, str):
                raise TypeError(f"a stop string must be a str, not {type(text).__name__}")
            if not text:
                raise ValueError("a stop string is empty, and would end every reply before it starts")
            self._stops.setdefault(text[0], []).append(text)

    def push(self, new: str) -> str:
        if not self._stops:
            return new
        text = "" if self.found else self._text + new
        certain = len(text)
        for start, character in enumerate(text):
            for stop in self._stops.get(character, ()):
                if text.startswith(stop, start):
                    self.found, self._text = stop, ""
                    return text[:start]
                if start < certain and stop.startswith(text[start:]):
                    certain = start
        self._text = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        text, self._text = self._text, ""
        return text
