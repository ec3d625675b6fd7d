"""A mark is text that a template writes around the parts of a reply, with holes for what varies.

The reader and the grammar both go by a mark's `pieces`, so no call that is read can escape its schema.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from llamacore.text.constraints.lark import SOME_SPACE, SPACE, Lark, literal

# A call's name, that of the call before the mark, an argument's name, and a call's id or number.
NAME, LAST, KEY, ID = "\ue000", "\ue001", "\ue002", "\ue003"
_APART = "\ue004"
HOLES = {KEY: r"[\w$.@-]+( [\w$.@-]+)*", ID: "[0-9A-Za-z_-]{1,40}"}
TAG = r"<[^<>\n]+>|\[/?[A-Z_ ]+\]"

GAP = " "  # as a piece: any whitespace, or none
ANY_SPACE = r"/[\s\x1c-\x1f]*/"  # all that a reader skips
# Whitespace counts only after a last word, and JSON may have some around any key.
_GAPS = re.compile(r'(?<![\w\s])\s+|\s+(?=\S)|(?<=[{\[])(?=["{])|(?<=")(?=[:,}])|(?<="[:,])')


@lru_cache(4096)
def pieces(mark: str) -> tuple[str, ...]:
    """Its literal texts, holes and gaps, without any gap at either end."""
    words = (re.split(f"([{KEY}{ID}])", word) for word in _GAPS.split(mark.replace(_APART, "")) if word)
    return tuple(piece for word in words for piece in (GAP, *word) if piece)[1:]


def atoms(text: str) -> list[str]:
    """The units in which texts are compared, so that two tags never share a part."""
    return re.findall(rf"{TAG}|\w+|.", text, re.DOTALL)


def apart(mark: str, name: str) -> str:
    """With the name as a lexeme of its own, so that many tools share the others."""
    return mark.replace(NAME, f"{_APART}{name}{_APART}")


def pattern(mark: str, gap: str = ANY_SPACE) -> str:
    """For a lexeme."""
    return " ".join(
        gap if each == GAP else f"/{HOLES[each]}/" if each in HOLES else literal(each)
        for each in pieces(mark)
    )


def mark_rule(lark: Lark, mark: str, unless: Iterable[str] = ()) -> str:
    """With the whitespace around it. `unless` are marks that its holes must not make."""
    mark, is_apart, rest = mark.partition(_APART)
    before, after = (SPACE if edge.isspace() else "" for edge in (mark[:1], mark[-1:]))
    body = " & ~".join(f"({pattern(each, SOME_SPACE)})" for each in (mark, *unless))
    if is_apart and after:  # or a longer mark would take the whitespace before the name
        body, after = f"{body} {SOME_SPACE}", ""
    rule = f"{before} {lark.lexeme(body)} {after}" if pieces(mark) else before or '""'
    return f"{rule} {mark_rule(lark, rest)}" if is_apart else rule


def ending_rule(lark: Lark, lead: str, mark: str) -> str:
    """What `lead` matches, and then the mark, which overrules all else as soon as it is whole."""
    outside, lead = (lead, "") if lead == SPACE else ("", lead)  # or no other mark could follow a space
    return f"{outside} {lark.first_match(f'{lead} {pattern(mark)}')} {SPACE * mark[-1:].isspace()}"
