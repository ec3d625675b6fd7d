"""Reading a user's text file."""

from pathlib import Path


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, without its byte order mark and with plain newlines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds a NUL, as UTF-16 does); save it as UTF-8")
    return text
