"""A user's text for calibrating or scoring, and its chunks, cut as llama.cpp cuts them."""

import os

from llamacore.arguments import user_path
from llamacore.formats.text_file import read_text
from llamacore.text.tokenizer import Tokenizer


class Text:
    """The argument `name`: a `str` is the text, and a `Path` is a file."""

    def __init__(self, name: str, text: str | os.PathLike[str]) -> None:
        if not isinstance(text, str | os.PathLike):
            raise TypeError(f"{name} must be a str, or the Path of a file, not {type(text).__name__}")
        self.file = None if isinstance(text, str) else user_path(text)
        self._name, self._content = name, read_text(self.file) if self.file else str(text)

    def chunks(self, tokenizer: Tokenizer, length: int, remedy: str) -> list[list[int]]:
        tokens = tokenizer.encode(self._content.removesuffix("\n"), parse_special=False)
        if len(tokens) < length:
            hint = "" if self.file else ". A str is the text itself, and a file needs a Path"
            raise ValueError(
                f"the {self._name} has {len(tokens)} tokens, and one chunk takes {length}. {remedy}{hint}"
            )
        return cut(tokenizer, tokens, length)


def cut(tokenizer: Tokenizer, tokens: list[int], length: int) -> list[list[int]]:
    """The whole chunks of `length` tokens. Each starts with BOS if the model uses one."""
    bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos]
    starts = range(0, len(tokens) - length + 1, length)
    return [bos + tokens[start + len(bos) : start + length] for start in starts]
