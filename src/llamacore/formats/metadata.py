"""A file's GGUF keys."""

from typing import Any, NoReturn

_SCREEN_LINES, _SCREEN_COLUMNS = 48, 100


class Metadata(dict[str, Any]):
    """Read-only. Its `repr` abridges long values, such as the vocabulary, so that it fits a screen."""

    def __repr__(self) -> str:
        lines = [_abridged(f" {key!r}: {_brief(value)}") for key, value in self.items()]
        if len(lines) > _SCREEN_LINES:
            lines[_SCREEN_LINES - 1 :] = [f" <{len(lines) - _SCREEN_LINES + 1} more keys>"]
        return "{" + ",\n".join(lines)[1:] + "}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Metadata, (dict(self),)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("metadata is read-only; dict(metadata) gives a copy to change")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def _brief(value: Any) -> str:
    if isinstance(value, str) and len(value) > 40:
        return f"<{len(value):,} characters: {value[:24]!r}...>"
    if isinstance(value, tuple | list) and len(value) > 6:
        return f"<{len(value):,} items: {value[0]!r}, {value[1]!r}, ...>"
    return repr(value)


def _abridged(line: str) -> str:
    return line if len(line) < _SCREEN_COLUMNS else line[: _SCREEN_COLUMNS - 4] + "..."
