"""An argument parser that never guesses at a flag, and never drops a value."""

import re
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from typing import Any, NoReturn

_DASH_HINT = "a value that starts with - goes after =, as in --file=-a.txt"


class UsageError(Exception):
    """A command found that its flags do not go together."""


class Parser(ArgumentParser):
    def __init__(self, *, is_command: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        self._is_command = is_command
        self.given: dict[str, tuple[str, Any]] = {}  # for each setting, its flag and value
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        if message.endswith("expected one argument"):
            message += f"; {_DASH_HINT}"
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """argparse's guesses at a word that is not a flag, of which we allow none.

        Even with `allow_abbrev=False`, it reads -n as -ngl, -hf as -h -f, and -rea as -r ea.
        """
        if self._is_command and re.fullmatch(r"--?[A-Za-z]\S*", option_string):
            self.error(f"there is no flag {option_string.partition('=')[0]}; {_DASH_HINT}")
        return []


class _StoreOnce(Action):
    """The default action. It refuses a second value for a setting, where argparse would drop the first."""

    def __init__(self, **settings: Any) -> None:
        if settings.get("type") in (int, float):
            settings.setdefault("metavar", "N")
        super().__init__(**settings)

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: str | None = None
    ) -> None:
        assert isinstance(parser, Parser)
        value = self.const if self.nargs == 0 else values
        flag, earlier = parser.given.setdefault(self.dest, (option_string or "the first argument", value))
        if earlier is not value and earlier != value:
            raise ArgumentError(self, f"takes one value, and {flag} has already given another")
        setattr(namespace, self.dest, value)
