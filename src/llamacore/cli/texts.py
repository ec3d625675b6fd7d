"""Texts from flags, files and standard input."""

import io
import os
import re
import select
import stat
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from llamacore.cli.parser import UsageError

FILE_HELP = "a UTF-8 file that holds the text, or - for standard input"

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_PIPE_SECONDS = 3
_SYMBOLS = (
    {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\t\n"}
    | dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}")
    | {ord("\r"): ""}
)


def add_prompt(parser: ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", help=r"the text, in which \n, \t and \\ are escapes")
    parser.add_argument("-f", "--file", help=f"{FILE_HELP}; it follows the text of -p")
    parser.add_argument(
        "--no-escape", action="store_true", help="leave backslashes in flags' texts as they are"
    )


def read_prompt(args: Namespace) -> str:
    if args.prompt is None and args.file is None:
        raise UsageError("one of the arguments -p/--prompt -f/--file is required")
    return _joined(unescaped(args, args.prompt or ""), "" if args.file is None else read_text(args.file))


@contextmanager
def with_piped_text(prompt: str) -> Iterator[str]:
    """The prompt, followed by any text that is piped in.

    A shell's pipeline is waited for. Any other pipe may be one that nobody ever writes to or closes, so the
    wait for its first byte is limited, and text that comes later fails the command.
    """
    if not _is_piped():
        yield prompt
    elif _is_readable(_PIPE_SECONDS):
        yield _joined(prompt, read_text("-"))
    elif _is_pipeline():
        print("llamacore: waiting for standard input. To leave it out, add </dev/null", file=sys.stderr)
        yield _joined(prompt, read_text("-"))
    else:
        warnings.warn("standard input is silent, and is left out. To wait for it, add -f -", stacklevel=1)
        yield prompt
        if _is_readable(0) and os.read(sys.stdin.fileno(), 1):
            raise ValueError("the piped text came too late to be in the prompt. To wait for it, add -f -")


def unescaped(args: Namespace, text: str) -> str:
    if getattr(args, "no_escape", False):  # not every command has the flag
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


def harmless(text: str) -> str:
    """With a symbol for each control character, which a terminal would obey. Tabs and newlines stay."""
    return text.translate(_SYMBOLS)


def say(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def read_text(name: str) -> str:
    return "".join(read_lines(name))


def read_lines(name: str) -> Iterator[str]:
    """Each line as it arrives, from a file or, for "-", from standard input. CRLF reads as LF."""
    if name == "-" and sys.stdin is None:
        raise ValueError("standard input is closed; give the text in a file")
    source = sys.stdin.fileno() if name == "-" else path(name)
    try:
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeDecodeError("utf-8", b"", 0, 1, "it holds a NUL, as UTF-16 does")
                yield line
    except UnicodeDecodeError as error:
        what = "standard input" if name == "-" else name
        raise ValueError(f"{what} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def path(name: str) -> Path:
    """With `~` expanded. A name such as `~$draft.txt` stays, where `Path.expanduser` would raise."""
    if not name:
        raise ValueError("a path is empty; give the name of a file")
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _joined(prompt: str, document: str) -> str:
    return "\n\n".join(filter(None, [prompt, document.removesuffix("\n")]))


def _is_piped() -> bool:
    """Not a terminal or /dev/null, nor a file that a shell's `while read` loop is partway through."""
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, io.UnsupportedOperation):  # it is closed, or replaced
        return False
    mode = os.fstat(descriptor).st_mode
    return os.lseek(descriptor, 0, os.SEEK_CUR) == 0 if stat.S_ISREG(mode) else not stat.S_ISCHR(mode)


def _is_pipeline() -> bool:
    """A shell keeps neither end of a pipeline's pipe, unlike a program that hands down its own input.

    Only Linux shows another process's files. Elsewhere, a person at a terminal is taken to have typed one.
    """
    own = os.fstat(sys.stdin.fileno())
    try:
        held = {file.readlink().name for file in Path(f"/proc/{os.getppid()}/fd").iterdir()}
    except OSError:
        return is_terminal(sys.stderr)
    return stat.S_ISFIFO(own.st_mode) and f"pipe:[{own.st_ino}]" not in held


def _is_readable(seconds: float) -> bool:
    return sys.platform == "win32" or bool(select.select([sys.stdin], [], [], seconds)[0])  # it cannot poll
