"""Reading a user's text: UTF-8, without its byte order mark and with plain newlines.

The string "-" is standard input.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from llamacore.arguments import user_path


def read_text(name: str | Path) -> str:
    with _opened(name) as file:
        return _checked(file.read(), name)


def read_lines(name: str | Path) -> Iterator[str]:
    """Each line as it arrives, without its end."""
    with _opened(name) as file:
        for line in file:
            yield _checked(line, name).removesuffix("\n")


def _checked(text: str, name: str | Path) -> str:
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text (it holds a NUL, as UTF-16 does); save it as UTF-8")
    return text


@contextmanager
def _opened(name: str | Path) -> Iterator[TextIO]:
    if name == "-" and sys.stdin is None:
        raise ValueError("standard input is closed; give the text in a file")
    source = sys.stdin.fileno() if name == "-" else user_path(name)
    try:
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            yield file
    except UnicodeDecodeError as error:
        what = "standard input" if name == "-" else name
        raise ValueError(f"{what} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
