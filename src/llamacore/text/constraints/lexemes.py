"""Turns GBNF into Lark with the same language.

llguidance is fast within a lexeme, but takes the longest that it can and never goes back: after `[a-z]+`, an
`"a"` would never begin. So a grammar without recursion becomes one lexeme. In any other, each character is
one, but for those loops whose start and end are plain from the next character.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_

from llamacore.text.constraints.gbnf import Alternatives, Characters, Node, Parser, Repeat, Series
from llamacore.text.constraints.lark import either, literal

# A set of characters has a bit for each of ASCII, one for all the others, and one for the empty text.
_BEYOND_ASCII, _EMPTY = 1 << 128, 1 << 129
# Among what may follow a part: another reading of the same text may be under way beside it.
_CONTESTED = 1 << 130


def lark_from_gbnf(text: str) -> str:
    try:
        return _Writer(Parser(text).rules()).text()
    except RecursionError:
        raise ValueError("the grammar's brackets or rules are nested too deeply") from None


class _Writer:
    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules = rules
        self._numbers = {name: index for index, name in enumerate(rules)}
        self._terminals: dict[str, str] = {}
        self._regular: dict[str, bool] = {}
        self._terminal = cache(self._define)  # of a rule
        self._rule_ends_itself = cache(lambda name: self._ends_itself(rules[name]))
        self._firsts, self._follows = dict.fromkeys(rules, 0), dict.fromkeys(rules, 0)

    def text(self) -> str:
        if self._is_regular("root"):
            lines = [f"start: {self._terminal('root')}"]
        else:
            _settle(self._firsts, self._update_firsts)
            _settle(self._follows, self._productions)
            lines = [f"start: r{self._numbers['root']}", *self._productions()]
        return "\n".join(lines + [f"{name}: {body}" for body, name in self._terminals.items()])

    def _update_firsts(self) -> None:
        for name, node in reversed(self._rules.items()):
            self._firsts[name] = self._first(node)

    def _first(self, node: Node) -> int:
        if isinstance(node, str):
            return self._firsts[node]
        if isinstance(node, Characters):
            bits = reduce(or_, ((2 << min(high, 128)) - (1 << min(low, 128)) for low, high in node.ranges), 0)
            return ~bits & (_BEYOND_ASCII - 1) | _BEYOND_ASCII if node.negated else bits
        if isinstance(node, Repeat):
            return self._first(node.part) | (_EMPTY if node.least == 0 else 0)
        if isinstance(node, Alternatives):
            return reduce(or_, map(self._first, node.parts))
        return reduce(lambda after, part: self._before(part, after), reversed(node.parts), _EMPTY)

    def _before(self, node: Node, after: int) -> int:
        first = self._first(node)
        return first & ~_EMPTY | after if first & _EMPTY else first | after & _CONTESTED

    def _is_regular(self, node: Node) -> bool:
        if isinstance(node, str):
            if node not in self._regular:
                self._regular[node] = False  # to whatever leads back here
                self._regular[node] = self._is_regular(self._rules[node])
            return self._regular[node]
        if isinstance(node, Repeat):
            return self._is_regular(node.part)
        return isinstance(node, Characters) or all(map(self._is_regular, node.parts))

    def _ends_itself(self, node: Node) -> bool:
        """Whether surely none of its texts begins another."""
        if isinstance(node, str):
            return self._rule_ends_itself(node)
        if isinstance(node, Characters):
            return True
        if isinstance(node, Repeat):
            return node.least == node.most and self._ends_itself(node.part)
        firsts = [self._first(part) for part in node.parts] if isinstance(node, Alternatives) else [0]
        distinct = sum(firsts) == reduce(or_, firsts) < _EMPTY
        return distinct and all(map(self._ends_itself, node.parts))

    def _productions(self) -> list[str]:
        """This also adds to what may follow each rule."""
        rules = self._rules.items()
        return [
            f"r{self._numbers[name]}: {self._production(node, self._follows[name])}" for name, node in rules
        ]

    def _production(self, node: Node, after: int) -> str:
        if isinstance(node, str):
            self._follows[node] |= after
            return f"r{self._numbers[node]}"
        if isinstance(node, Characters):
            return _regex(node)
        if isinstance(node, Alternatives):
            starts = [self._before(part, after) & ~_CONTESTED for part in node.parts]
            after |= _CONTESTED if sum(starts) != reduce(or_, starts) else 0
            return either(self._production(part, after) for part in node.parts)
        if isinstance(node, Series):
            parts = []
            for part in reversed(node.parts):
                parts.append(self._production(part, after))
                after = self._before(part, after)
            return " ".join(reversed(parts)) or '""'
        first = self._first(node.part)
        after |= _CONTESTED if first & (after | _EMPTY) and node.least != node.most else 0
        plain = node.most != 1 and not after & _CONTESTED and self._is_regular(node)
        if plain and self._ends_itself(node.part):
            return self._define(node._replace(least=node.least or 1)) + "?" * (node.least == 0)
        return _repeated(
            self._production(node.part, after | (first & ~_EMPTY if node.most != 1 else 0)), node
        )

    def _define(self, node: Node) -> str:
        body = self._lexeme(self._rules[node] if isinstance(node, str) else node)
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def _lexeme(self, node: Node) -> str:
        if isinstance(node, str):
            return self._terminal(node)
        if isinstance(node, Characters):
            return _regex(node)
        if isinstance(node, Repeat):
            return _repeated(self._lexeme(node.part), node)
        if isinstance(node, Alternatives):
            return either(map(self._lexeme, node.parts))
        letters = [_letter(part) for part in node.parts]
        return literal("".join(letters)) if all(letters) else " ".join(map(self._lexeme, node.parts))


def _settle(sets: dict[str, int], update: Callable[[], object]) -> None:
    before = None
    while before != sets:
        before = dict(sets)
        update()


def _letter(node: Node) -> str:
    if not isinstance(node, Characters) or node.negated:
        return ""
    codes = {code for ends in node.ranges for code in ends}
    return chr(*codes) if len(codes) == 1 else ""


def _regex(node: Characters) -> str:
    ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in node.ranges)
    return f"/[{'^' * node.negated}{ranges}]/" if ranges else "/(?s:.)/"


def _repeated(expression: str, node: Repeat) -> str:
    return f"({expression}){{{node.least},{'' if node.most is None else node.most}}}"
