"""Reading a user's text."""

import sys
from pathlib import Path


def read_text(name: str | Path) -> str:
    """A UTF-8 file, without its byte order mark and with plain newlines. The string "-" is standard input."""
    try:
        with open(
            sys.stdin.fileno() if name == "-" else Path(name), encoding="utf-8-sig", closefd=name != "-"
        ) as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
