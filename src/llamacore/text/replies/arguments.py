"""A call's arguments where they are not one JSON object, but each key and each value stands between marks."""

from collections.abc import Collection, Iterator
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from llamacore.text.constraints import shapes
from llamacore.text.constraints.lark import ANY, Lark, either, literal, without
from llamacore.text.constraints.matcher import matches_schema
from llamacore.text.constraints.strings import text_lexeme
from llamacore.text.replies.marks import KEY, ending_rule, mark_rule, pattern
from llamacore.text.replies.reader import Parsing
from llamacore.text.replies.reply import Reply, loads
from llamacore.text.replies.values import MOST_DEPTH, Notation, dumps
from llamacore.text.schemas.parts import rooted

Exits: TypeAlias = tuple[tuple[str, str], ...]  # the marks that may follow, each with the rule after it
_QUOTES = ('"', "'")  # these end a string only where the call goes on after them, since none is escaped


class Form(NamedTuple):
    """What stands around a value of some types. A string is bare in it, and all else is in the notation."""

    before: str
    after: str
    kinds: frozenset[str]


class Tagged(NamedTuple):
    opener: str  # of an argument, with its key
    forms: tuple[Form, ...]  # those with the longest `before` first
    between: str
    notation: Notation
    item: str | None  # the key of a list's items, if lists and objects are written as arguments are

    def read(self, reply: Reply, schema: Any, root: Any, ends: Collection[str]) -> Parsing[None]:
        """Up to one of the `ends`."""
        is_list, comma = schema.get("type") == "array", ""
        listed, places = schema.get("properties") or {}, iter(schema.get("prefixItems") or ())
        unlisted = schema.get("items" if is_list else "additionalProperties", not listed)
        openers = {self.opener.replace(KEY, key): key for key in listed} | {self.opener: KEY}
        reply.add_arguments("[" if is_list else "{")
        while not (yield from reply.match(*ends, peek=True)):
            yield from reply.match(self.between)
            if not (opener := (yield from reply.match(*openers))):
                return
            key = reply.hole if opener == self.opener else openers.pop(opener)
            reply.add_arguments(comma if is_list else f"{comma}{dumps(key)}: ")
            cases = shapes.alternatives(listed.get(key, next(places, unlisted or {})), root)
            following = [*(self.between + each for each in openers if unlisted or KEY not in each), *ends]
            yield from self._read_value(reply, key, cases, root, following)
            comma = ", "
        reply.add_arguments("]" if is_list else "}")

    def _read_value(self, reply: Reply, key: str, cases: Any, root: Any, marks: list[str]) -> Parsing[None]:
        texts = [each for each in cases if _is_text(each)]
        others = [each for each in cases if each not in texts or shapes.says_only(each, None)]
        forms = {form.before: form for form in self.forms if texts or form.after not in _QUOTES}
        _, after, kinds = forms.get((yield from reply.take(*forms)) or "", self.forms[-1])
        start, after = reply.at, after.replace(KEY, key)
        if self.item and (nested := (yield from self._nested(reply, after, others, bool(texts)))):
            yield from self.read(reply, nested, root, [after])
            yield from reply.match(after)
            return
        if "string" not in kinds or (others and len(kinds) > 1):
            spelled = yield from self.notation.read(reply)
            closed = yield from reply.match(after)
            if "string" not in kinds or (closed and _is_value(loads(spelled), texts, others, root)):
                reply.add_arguments(spelled)
                return
        reply.at, ends = start, (after, after.lstrip())
        reply.add_arguments('"')
        if after in _QUOTES:
            yield from reply.seek([after + each for each in marks], reply.add_characters)
        else:
            yield from reply.until(*ends, emit=reply.add_characters)
        if (yield from reply.take(*ends)):
            reply.add_arguments('"')

    def _nested(self, reply: Reply, after: str, cases: list[Any], may_be_text: bool) -> Parsing[Any]:
        """The schema of the list or the object that comes next, if one does."""
        item = self.opener.replace(KEY, self.item or "")
        mark = yield from reply.match(item, self.opener, *[after] * (not may_be_text), peek=True)
        kinds = ("object",) if mark == self.opener else ("array", "object") if mark else ()
        shaped = [shapes.spelled_out(each) for each in cases if each is not False]
        typed = ({"type": kind} | each for kind in kinds for each in shaped if "const" not in each)
        return next((each for each in typed if each["type"] in kinds), None)

    def rule(self, lark: Lark, record: shapes.Record, root: Any, exits: Exits, depth: int = 0) -> str:
        """Its states are the start, after a value, and within a string that a plain quote ends."""
        members = {**record.properties, **({} if record.others is False else {"": record.others})}
        values = {key: [*self._values(lark, key or KEY, each, root, depth)] for key, each in members.items()}
        listed = [self.opener.replace(KEY, key) for key in record.properties]
        states = []
        for quote, between in [("", ""), ("", self.between), (self.quote, self.between)][
            : 2 + bool(self.quote)
        ]:
            lead, steps = quote + between, {}
            for key in members:
                mark, taken = lead + self.opener.replace(KEY, key or KEY), [] if key else listed
                unless = [lead + each for each in taken]
                opener = _after_string(lark, mark, unless, exits) if quote else mark_rule(lark, mark, unless)
                steps[key] = [(f"{opener} {rule}", state) for rule, state in values[key]]
            states.append((steps, exits_rule(lark, exits, quote)))
        return lark.any_order(states, record.required)

    def _values(self, lark: Lark, key: str, schema: Any, root: Any, depth: int) -> Iterator[tuple[str, int]]:
        """Each way to write a value, with the state that it leads to."""
        has_texts = any("string" in form.kinds for form in self.forms)
        for case, (before, after, kinds) in product(shapes.alternatives(schema, root), self.forms):
            start, after = lark.first_match(literal(before)) if before else "", after.replace(KEY, key)
            kind, is_text = shapes.kind_of(case), has_texts and _is_text(case)
            if self.item and shapes.says_only(case, None):  # only tags tell a list or an object from text
                text = lark.lexeme(f"{without(pattern(self.opener))} {pattern(after)}")
                nested = (
                    self._nested_rule(lark, {"type": each}, root, after, 0) for each in ("array", "object")
                )
                yield either([lark.first_match(text), *filter(None, nested)]), 1
                continue
            if is_text and "string" in kinds:
                is_open = after in _QUOTES and shapes.takes_any_text(case)
                yield (start, 2) if is_open else (f"{start} {_text_rule(lark, case, after)}", 1)
            has_own_form = kind != "string" and any(kind in form.kinds for form in self.forms)
            if not (is_text and kind) and (kind in kinds if has_own_form else kinds != {"string"}):
                value = f"{self.notation.rule(lark, case, root)} {mark_rule(lark, after)}"
                yield f"{start} {self._nested_rule(lark, case, root, after, depth) or value}", 1

    def _nested_rule(self, lark: Lark, schema: Any, root: Any, after: str, depth: int) -> str | None:
        if not (name := self.item) or depth > MOST_DEPTH:
            return None

        def item(each: Any) -> str:
            values = (rule for rule, _ in self._values(lark, name, each, root, depth + 1))
            value = lark.define((name, dumps(each), id(root), depth), lambda: either(values))
            return f"{mark_rule(lark, self.opener.replace(KEY, name))} {value}"

        if record := shapes.record_of(schema := shapes.spelled_out(schema)):
            key = (after, dumps(schema), id(root), depth)
            return lark.define(key, lambda: self.rule(lark, record, root, ((after, ""),), depth + 1))
        items = shapes.items_rule(schema, item, mark_rule(lark, self.between))
        return items and f"{items} {mark_rule(lark, after)}"

    @property
    def quote(self) -> str:
        """The plain quote around its strings, if they have one."""
        return next((form.after for form in self.forms if form.after in _QUOTES), "")


def exits_rule(lark: Lark, exits: Exits, quote: str = "") -> str:
    """With a `quote`, they also end the string that is open."""

    def rule(mark: str) -> str:
        return ending_rule(lark, ANY, quote + mark) if quote else mark_rule(lark, mark)

    return lark.define((exits, quote), lambda: either(f"{rule(mark)} {then}" for mark, then in exits))


def _after_string(lark: Lark, mark: str, unless: list[str], exits: Exits) -> str:
    """A string and the mark after it. It holds no exit, which may be barred for want of an argument."""
    ends = lark.define((exits, "ends"), lambda: either(pattern(mark[0] + each) for each, _ in exits), "E")
    text = " & ~".join(f"({ANY} {pattern(each)})" for each in (mark, *unless))
    return lark.first_match(lark.lexeme(f"{text} & {without(ends)}"))


def _text_rule(lark: Lark, schema: Any, after: str) -> str:
    end = f" {pattern(KEY)} ".join(map(literal, after.lstrip().split(KEY)))
    if shapes.takes_any_text(schema):
        return lark.first_match(f"{ANY} {end}")
    text = (
        literal(schema["const"])
        if shapes.is_constant(schema)
        else f"({text_lexeme(schema)} & {without(end)})"
    )
    return lark.first_match(lark.lexeme(f"{text} {literal(after.removesuffix(after.lstrip()))} {end}"))


def _is_text(schema: Any) -> bool:
    is_word = shapes.is_constant(schema) and isinstance(schema["const"], str)
    return is_word or shapes.says_only(schema, None) or text_lexeme(schema) is not None


def _is_value(value: Any, texts: list[Any], others: list[Any], root: Any) -> bool:
    """Whether what could also be a bare string stands for the value that it spells."""
    if value is ... or not texts:
        return value is not ...
    is_word = any(each.get("const") in (dumps(value), str(value)) for each in texts)
    if is_word or all(map(shapes.is_constant, texts)):
        return not is_word
    try:
        return not isinstance(value, str) and matches_schema(rooted({"anyOf": others}, root), dumps(value))
    except ValueError:  # the schema cannot be enforced, and the text is sure to fit as a string
        return False
