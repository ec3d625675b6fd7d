"""The `llamacore` command. Results go to standard output, and all else to standard error."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from llamacore import LlamacoreError, __version__
from llamacore.cli import bench, describe, generate, prepare, quality, serve, stored, texts
from llamacore.cli.parser import Parser, UsageError

_MODULES = (generate, serve, stored, prepare, quality, bench, describe)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="llamacore", description="Run GGUF language models.", is_command=False)
    parser.add_argument("--version", action="version", version=f"llamacore {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for function, add_flags in (command for module in _MODULES for command in module.COMMANDS):
        name = function.__name__.rstrip("_")
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        add_flags(command)
        command.add_argument("-v", "--verbose", action="store_true", help="log what is happening")
        command.set_defaults(function=function)
    args = parser.parse_args(argv)

    logging.basicConfig(format="llamacore: %(message)s")
    logging.getLogger("llamacore").setLevel(logging.INFO if args.verbose else logging.WARNING)
    # Where no bar shows the running estimate, it comes as a line for each chunk.
    on_terminal = texts.is_terminal(sys.stderr)
    logging.getLogger("llamacore.progress").setLevel(logging.WARNING if on_terminal else logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            args.function(args)
        sys.stdout.flush()
    except UsageError as error:
        commands.choices[args.command].error(str(error))
    except BrokenPipeError:  # the reader has had enough, and the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (LlamacoreError, OSError, ValueError, MemoryError) as error:
        _tell("error", str(error) or "out of memory")
        return 1
    return 0


def _tell(kind: str, message: object) -> None:
    texts.say(f"llamacore: {kind}: {' '.join(str(message).splitlines())}")
