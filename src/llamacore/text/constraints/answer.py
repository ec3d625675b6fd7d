"""The options `schema`, `regex` and `grammar`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from llamacore.text.constraints.gbnf import is_gbnf
from llamacore.text.constraints.lark import json_expression
from llamacore.text.constraints.lexemes import lark_from_gbnf
from llamacore.text.constraints.relax import naming_fields
from llamacore.text.constraints.schema import MOST_DEFINITIONS
from llamacore.text.guard import guarded
from llamacore.text.schemas.typed import json_schema

_MOST_CHARACTERS = 100_000


class Answer(NamedTuple):
    option: str
    given: Any  # a type stands as its JSON Schema
    lark: str


def answer_of(options: Mapping[str, Any]) -> Answer | None:
    names = [name for name in ("schema", "regex", "grammar") if options.get(name) is not None]
    if not names:
        return None
    if len(names) > 1:
        raise ValueError(f"{' and '.join(names)} cannot be enforced together; give one")
    name, given = names[0], options[names[0]]
    if name == "schema":
        schema = json_schema(given)
        with naming_fields({"the schema": schema}):
            return Answer(name, schema, f"start: {json_expression(schema)}")
    if not isinstance(given, str):
        raise TypeError(f"{name} must be a str, not {type(given).__name__}")
    if len(given) > _MOST_CHARACTERS:
        raise ValueError(f"the {name} has {len(given)} characters, and may have {_MOST_CHARACTERS}")
    if name == "regex":
        return Answer(name, given, f"start: /{_in_lark(given)}/" if given else 'start: ""')
    given = given.removeprefix("\ufeff")
    if is_gbnf(given):
        return Answer(name, given, lark_from_gbnf(given))
    if len(re.findall(r'[\w\]]\s*:|"\$ref"', given)) > MOST_DEFINITIONS:
        raise ValueError(f"the grammar has more than {MOST_DEFINITIONS} rules")
    return Answer(name, given, given)


@guarded
def _in_lark(regex: str) -> str:
    from llguidance import regex_to_lark

    return regex_to_lark(regex, "d")
