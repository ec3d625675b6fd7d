"""Checks a JSON Schema, and restates what llguidance would enforce wrongly."""

import decimal
import json
import math
from collections.abc import Mapping
from typing import Any

from llamacore.text.schemas.parts import subschemas, values_in
from llamacore.text.schemas.restate import DATE, DATE_BOUNDS, add_pattern, restated

MOST_DEFINITIONS = 4096  # rules of a grammar, or targets of a schema's references
_MOST_EXACT = 2**53 - 1
_DIGITS = decimal.Context(prec=15)  # llguidance may misread a number with more

# A space, or a new line with its indent. Given any whitespace, a model may never write anything else.
SPACE = r"\x20|\x0A[\x20\x09]{0,24}"

# llguidance's own formats give every year a 29 February, every minute a leap second, and so on.
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_FORMATS = {
    "date": f"^{DATE}",
    "time": f"^{_TIME}",
    "date-time": f"^{DATE}[Tt]{_TIME}",
    "duration": "^P([0-9]{1,6}[A-Z]|T)+$",
    "email": r"^[^\"]+@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}$",
}


class UnenforceableError(ValueError):
    """Some part of a constraint cannot be enforced, which `naming_fields` can look for."""


def enforceable(schema: Any) -> dict[str, Any]:
    """A copy, for llguidance."""
    schema = {} if schema is True else schema
    if not isinstance(schema, Mapping):
        raise TypeError(f"a schema must be a dict or a pydantic class, not {schema!r}")
    targets = {str(each.get("$ref")) for each in values_in(schema) if isinstance(each, Mapping)}
    if len(targets) > MOST_DEFINITIONS:
        raise ValueError(f"the schema refers to more than {MOST_DEFINITIONS} definitions")
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"a schema that is a dict may hold only JSON's values: {error}") from None
    copy: dict[str, Any] = restated(json.loads(text))
    options = {"whitespace_pattern": SPACE, "lenient": False, "coerce_one_of": False}
    options["json_allow_general_unicode_escapes"] = True  # or \u could spell only a control character
    for part in list(subschemas(copy)):
        _narrow_bounds(part)
        _check(part)
        _exclude_bounds(part)
        if pattern := _FORMATS.get(str(part.get("format"))):
            add_pattern(part, pattern)
        names_keys = part.keys() & {"properties", "patternProperties", "required"}
        if names_keys and part.get("additionalProperties") is not False:
            # With \u, a further key could spell a named one, and so replace its value with any other.
            options["json_allowed_escapes"] = 'nrbtf\\"'
    return copy | {"x-guidance": options}


def _narrow_bounds(part: dict[str, Any]) -> None:
    """Schemas made from 64-bit types state bounds that would be rounded. The nearest exact ones serve."""
    for sign, keywords in ((-1, ("minimum", "exclusiveMinimum")), (1, ("maximum", "exclusiveMaximum"))):
        for keyword in keywords:
            if isinstance(bound := part.get(keyword), int | float) and sign * bound > _MOST_EXACT:
                part[keyword] = sign * _MOST_EXACT


def _check(part: dict[str, Any]) -> None:
    for keyword in DATE_BOUNDS:  # which llguidance would ignore
        if keyword in part:
            raise UnenforceableError(f"{keyword} cannot be enforced, except on a date")
    least, required = part.get("minProperties"), part.get("required")
    if isinstance(required, list) and not all(isinstance(key, str) for key in required):
        raise UnenforceableError(f"required must be a list of names, not {required!r:.200}")
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise UnenforceableError(
            "minProperties cannot be enforced, since a key may be repeated. Name them in required"
        )
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const", "enum"):
        for value in values_in(part.get(keyword)):
            if isinstance(value, int | float) and abs(value) > _MOST_EXACT:
                raise UnenforceableError(
                    f"{keyword} cannot be enforced with {value}, since numbers of 2**53 or more are rounded"
                )


def _exclude_bounds(part: dict[str, Any]) -> None:
    """llguidance can allow an exclusive bound, or digits that round to it, so the next number replaces it."""
    for sign, exclusive, inclusive in (
        (1, "exclusiveMinimum", "minimum"),
        (-1, "exclusiveMaximum", "maximum"),
    ):
        bound, other = part.get(exclusive), part.get(inclusive, -sign * math.inf)
        if isinstance(bound, bool):  # draft 4
            bound = part.get(inclusive) if bound else None
        if isinstance(bound, int | float) and isinstance(other, int | float):
            # The number after zero has more digits than a pattern can nest.
            after = float(_DIGITS.next_plus(decimal.Decimal(str(sign * bound)))) if bound else 1e-30
            part[inclusive] = sign * max(after, sign * other)
            del part[exclusive]
