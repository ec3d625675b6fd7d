"""Python's values as JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

from llamacore.text.guard import guarded


def as_json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: Any) -> Any:
    """In JSON's own types. A number that JSON lacks, such as NaN, is null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, str) else json.dumps(key) for key in map(_plain, value))
        return dict(zip(keys, map(_plain, value.values()), strict=True))
    return list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(_converted(value))


@guarded
def _converted(value: Any) -> Any:
    """Arrays and tables by their own methods, what pydantic knows by pydantic, and the rest as text."""
    from pydantic_core import to_jsonable_python

    kind = type(value)
    if kind.__name__ in ("NAType", "NaTType"):  # the missing values of pandas
        return None
    if hasattr(kind, "iloc"):
        return value.to_dict("records") if value.ndim == 2 else value.to_dict()
    if getattr(getattr(value, "dtype", None), "char", None) in ("M", "m", "g", "G"):
        return value.astype(str).tolist()  # NumPy would list times as integers, and long doubles as they are
    for method in ("tolist", "to_pylist", "to_dicts", "to_list"):
        if hasattr(kind, method):
            return getattr(value, method)()
    try:
        return to_jsonable_python(
            value, fallback=lambda inner: str(inner) if inner is value else _plain(inner)
        )
    except (TypeError, ValueError):  # such as bytes that are not UTF-8
        return str(value)
