"""Reads GBNF, llama.cpp's notation for grammars."""

from __future__ import annotations

import re
from typing import NamedTuple, NoReturn, TypeAlias

from llamacore.text.constraints.schema import MOST_DEFINITIONS


class Characters(NamedTuple):
    ranges: tuple[tuple[int, int], ...]
    negated: bool = False


class Series(NamedTuple):
    parts: tuple[Node, ...]


class Alternatives(NamedTuple):
    parts: tuple[Node, ...]


class Repeat(NamedTuple):
    part: Node
    least: int
    most: int | None


Node: TypeAlias = "Characters | Series | Alternatives | Repeat | str"  # a str names a rule

_RULE = re.compile(r"([\w-]+)[ \t]*::=")
_HEAD = re.compile(rf"^[ \t]*{_RULE.pattern}", re.MULTILINE)
_SPACE = re.compile(r"(?:\s|#.*)*")
_NAME = re.compile(r"[\w-]+(?![\w-]|[ \t]*::=)")
_COUNT = re.compile(r"[*+?]|\{\s*(\d+)\s*(?:(,)\s*(\d*)\s*)?\}")
_CHARACTER = re.compile(r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8})|\\([^xuU])|([^\\])")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(text: str) -> bool:
    return _HEAD.search(text) is not None


class Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._uses = {"root": 0}

    def rules(self) -> dict[str, Node]:
        rules = {}
        while self._skip() < len(self._text):
            name = self._match(_RULE) or self._fail("expected a rule, `name ::= ...`")
            rules[name[1]] = self._alternatives()
        for missing in self._uses.keys() - rules.keys():
            self._at = self._uses[missing]
            self._fail(f"there is no rule {missing!r}")
        if len(rules) > MOST_DEFINITIONS:
            self._fail(f"there are more than {MOST_DEFINITIONS} rules")
        if endless := _endless(rules):
            raise ValueError(f"the grammar's rule {endless[0]!r} never ends, so no text can complete it")
        return rules

    def _alternatives(self) -> Node:
        parts = [self._series()]
        while self._take("|"):
            parts.append(self._series())
        return parts[0] if len(parts) == 1 else Alternatives(tuple(parts))

    def _series(self) -> Node:
        parts = []
        while (part := self._atom()) is not None:
            while self._skip() and (count := self._match(_COUNT)):
                least, most = _COUNTS.get(count[0]) or _counted(count)
                if most is not None and most < least:
                    self._fail(f"{count[0]} counts backwards")
                part = Repeat(part, least, most) if most != 0 else Series(())
            parts.append(part)
        return parts[0] if len(parts) == 1 else Series(tuple(parts))

    def _atom(self) -> Node | None:
        self._skip()
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._code())
            return Series(tuple(Characters(((code, code),)) for code in codes))
        if self._take("["):
            return self._characters()
        if self._take("."):
            return Characters((), negated=True)
        if self._take("("):
            inner = self._alternatives()
            return inner if self._take(")") else self._fail("expected `)`")
        if self._text.startswith(("<", "!<"), self._at):
            self._fail("tokens cannot be named in GBNF. Spell them as text, or use Lark")
        if name := self._match(_NAME):
            self._uses.setdefault(name[0], name.start())
            return name[0]
        return None

    def _characters(self) -> Characters:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = self._code()
            high = self._code() if not self._text.startswith("-]", self._at) and self._take("-") else low
            ranges.append((low, high) if low <= high else self._fail("a range runs backwards"))
        return Characters(tuple(ranges), negated) if ranges else self._fail("a class has no characters")

    def _code(self) -> int:
        found = self._match(_CHARACTER) or self._fail("a string, a class or an escape is not finished")
        code = int(found[1][1:], 16) if found[1] else ord(found[3] or _ESCAPES.get(found[2], found[2]))
        return (
            code if code < 0xD800 or 0xDFFF < code <= 0x10FFFF else self._fail(f"{code:#x} is no character")
        )

    def _skip(self) -> int:
        self._match(_SPACE)
        return self._at

    def _take(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._at)
        self._at += len(mark) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _fail(self, fault: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        raise ValueError(f"the grammar is not valid GBNF: line {line}: {fault}")


def _endless(rules: dict[str, Node]) -> list[str]:
    def ends(node: Node) -> bool:
        if isinstance(node, str):
            return node not in left
        if isinstance(node, Repeat):
            return node.least == 0 or ends(node.part)
        return isinstance(node, Characters) or (any if isinstance(node, Alternatives) else all)(
            map(ends, node.parts)
        )

    left = dict(rules)
    while [left.pop(name) for name in reversed(list(left)) if ends(left[name])]:
        pass
    return list(left)


def _counted(count: re.Match[str]) -> tuple[int, int | None]:
    return int(count[1]), int(count[1]) if not count[2] else int(count[3]) if count[3] else None
