"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from llamacore.text.constraints.schema import enforceable

ANY = "/(?s:.*)/"
SOME_SPACE = r"/[ \t\r\n]{1,24}/?"  # given more, a model may never write anything else
SPACE = "space"  # the same as a rule, since a grammar may have only 65,000 symbols

Steps = Sequence[tuple[str, int]]  # each is a rule, and the index of the state that it leads to


class Lark:
    """Named rules, for expressions that must stand alone or are used more than once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._defined: dict[Hashable, str] = {}
        self._unbuilt: list[tuple[str, Callable[[], str]]] = []
        self._lines = [f"{SPACE}: {SOME_SPACE}"]

    def rule(self, expression: str, options: str = "", name: str = "") -> str:
        return self._names.setdefault((expression, options), name or f"r{len(self._names)}")

    def define(self, key: Hashable, build: Callable[[], str], kind: str = "d") -> str:
        """One rule for each key, or a lexeme if `kind` is upper case. It is built later, so it may recur."""
        if key not in self._defined:
            self._defined[key] = f"{kind}{len(self._defined)}"
            self._unbuilt.append((self._defined[key], build))
        return self._defined[key]

    def any_order(self, states: Sequence[tuple[Mapping[str, Steps], str]], required: Collection[str]) -> str:
        """Members in any order, each at most once, and an end once all the `required` ones are there.

        It starts in the first state. Each state has the ways to write each member, and its way to end.
        Members that get none of the 64 bits, as that with the key "" does, may be repeated.
        """
        keys = sorted(filter(None, states[0][0]), key=lambda key: key not in required)
        bits, count = {key: bit for bit, key in enumerate(keys[:64])}, len({*required} & {*keys})
        name, kept = f"p{len(self._lines)}_", "::_" if bits else ""
        for index, (members, end) in enumerate(states):
            ways = [f"{end} %if is_ones([0:{count}])" if count else end]
            for key, steps in members.items():
                update = f"::set_bit({bits[key]}) %if bit_clear({bits[key]})" if key in bits else kept
                ways += [f"{rule} {name}{following}{update}" for rule, following in steps]
            self._lines.append(f"{name}{index}{kept}: " + "\n  | ".join(ways))
        return f"{name}0{'::0x0' if bits else ''}"

    def lexeme(self, expression: str) -> str:
        """It is matched as one, and so may use `&` and `~`."""
        return self.rule(expression, name=f"T{len(self._names)}")

    def first_match(self, expression: str) -> str:
        """It ends as soon as it matches, and then overrules whatever else was possible."""
        return self.rule(expression, "[lazy]")

    def json(self, schema: Any) -> str:
        return self.rule(json_expression(schema))

    def text(self, start: str) -> str:
        while self._unbuilt:
            name, build = self._unbuilt.pop()
            self._lines.append(f"{name}: {build()}")
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        # To force the usual tokens of known text, llguidance would call back into Python.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules, *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_expression(schema: Any) -> str:
    return "%json " + json.dumps(enforceable(schema))


def without(text: str) -> str:
    """For a lexeme: any text that does not hold what this expression matches."""
    return f"({ANY} & ~({ANY} {text} {ANY}))"
