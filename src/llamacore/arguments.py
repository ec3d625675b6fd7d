"""Checks of users' arguments, with messages that name the argument and the fault."""

import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

INT_MAX = 2**31 - 1

_T = TypeVar("_T")


# Defaults that can be told from the same values given on purpose.
class DefaultFloat(float): ...


class DefaultInt(int): ...


def integer(name: str, value: Any, low: int, high: int = INT_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        limit = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    if not low <= float(value) <= high:
        limit = f"at least {low:g}" if float(value) < low else f"at most {high:g}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return float(value)


def switch(name: str, value: Any) -> bool | None:
    """A text such as "false" would count as true."""
    if value is not None and value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return None if value is None else bool(value)


def one_of(name: str, value: _T, choices: tuple[str, ...]) -> _T:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A name such as `~$draft.txt` stays, where `Path.expanduser` would raise."""
    if not os.fspath(path):
        raise ValueError("a path is empty; give the name of a file")
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111
    # Path drops the dot of `./~`, which a second call would then take for the home folder.
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def listed(name: str, items: Any) -> list[Any]:
    _refuse_table(name, items)
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list of them, not one {type(items).__name__}")
    to_list: Any = getattr(type(items), "to_pylist", list)  # a column of Arrow iterates over wrapped values
    return list(to_list(items))


def unboxed(value: Any) -> Any:
    """With lists for arrays of objects, which is how pandas holds the lists of a Parquet file."""

    def plain(item: Any) -> Any:
        return {key: unboxed(each) for key, each in item.items()} if isinstance(item, dict) else item

    is_boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return list(map(plain, value)) if is_boxed else value


def _refuse_table(name: str, items: Any) -> None:
    """Iterating over a table gives its columns or their names, which could pass for its contents."""
    if any(hasattr(type(items), each) for each in ("columns", "column_names")):
        raise TypeError(f"{name} is a whole {type(items).__name__}; pass the column, as in table['text']")


def token_ids(name: str, tokens: Any, vocab_size: int = INT_MAX) -> list[int]:
    if not isinstance(tokens, list):
        _refuse_table(name, tokens)
        if isinstance(tokens, str | bytes | Mapping | Set) or not isinstance(tokens, Iterable):
            raise TypeError(f"{name} must be a sequence of token ids, not {type(tokens).__name__}")
    try:
        ids = list(map(operator.index, tokens))
    except TypeError as error:
        raise TypeError(f"{name} must be a flat sequence of integer token ids: {error}") from None
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"{name} has the token id {token}, outside the vocabulary's 0 to {vocab_size - 1}"
            )
    return ids
