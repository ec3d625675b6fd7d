"""The strings that a schema allows, for a grammar that writes them without JSON's quotes and escapes."""

import re
from typing import Any

from llamacore.text.constraints.lark import ANY
from llamacore.text.constraints.shapes import says_only
from llamacore.text.schemas.restate import DATE

_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    None: ANY,
    "date": f"/{DATE}/",
    "time": f"/{_TIME}/",
    "date-time": f"/{DATE}T{_TIME}/",
    "email": r"/[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}/",
    "uuid": "/[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}/",
}
_INNER_MARKS = re.compile(r"(?<![\[\\])\^|(?<!\\)\$|\(\?[^:]|\\[bB1-9]")  # anchors, flags and look-around


def text_lexeme(schema: Any) -> str | None:
    """None unless it is a string whose demands a lexeme can state."""
    if not says_only(schema, "string", "minLength", "maxLength", "pattern", "format"):
        return None
    least, most, pattern = schema.get("minLength", 0), schema.get("maxLength"), str(schema.get("pattern", ""))
    core = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
    if (
        schema.get("format") not in [*_FORMATS]
        or _INNER_MARKS.search(core)
        or (most is not None and least > most)
    ):
        return None
    demands = [_FORMATS[schema.get("format")]]
    if least or most is not None:
        demands.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    if pattern:
        from llguidance import regex_to_lark

        before, after = ("" if pattern[0] == "^" else ANY), ("" if pattern.endswith(f"{core}$") else ANY)
        demands.append(f"{before} /({regex_to_lark(core, 'dw')})/ {after}")
    return " & ".join(f"({each})" for each in demands)
