"""A position in a sequence is a token, or a row of an image's embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Poll = Callable[[], object]

_INDEX_BITS = 32


@dataclass(eq=False)
class Tile:
    """Consecutive rows that the encoder makes together: those of a whole image, or of a part of it.

    `digest` stands for their content. Unless `attention` is "causal", they attend to one another, so a
    forward pass must have all of them or none.
    """

    digest: int
    count: int
    columns: int
    attention: str
    model: str  # the fingerprint of the model that they are for
    embeddings: NDArray[np.float32] | None = None  # [planes, count, width], once they are computed
    source: Callable[[Poll], NDArray[np.float32]] | None = None  # until then, what computes them

    def encode(self, poll: Poll = lambda: None) -> NDArray[np.float32]:
        """The embeddings, which are computed once. This needs the engine lock."""
        if self.embeddings is None:
            assert self.source is not None
            self.embeddings = self.source(poll)
        self.source = None
        return self.embeddings

    def rows(self) -> list[int]:
        return [ImageRow(self, index) for index in range(self.count)]


class ImageRow(int):
    """Stands among token ids as a negative number, a hash of its content.

    So whatever compares lists of tokens also tells images apart. A tile's embeddings live as long as some
    list has its rows.
    """

    tile: Tile
    index: int

    def __new__(cls, tile: Tile, index: int) -> ImageRow:
        row = super().__new__(cls, ~(tile.digest << _INDEX_BITS | index))
        row.tile, row.index = tile, index
        return row

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __deepcopy__(self, _: object) -> ImageRow:
        return self


@runtime_checkable
class Layout(Protocol):
    """An image as one model reads it."""

    def row_count(self) -> int:
        """A lower bound, which needs no decoding."""

    def pieces(self) -> Sequence[str | Tile]:
        """Its tiles, and the text with control tokens around them."""


def tiles_in(tokens: Sequence[int]) -> list[tuple[int, Tile]]:
    """Each tile with the position of its first row."""
    if min(tokens, default=0) >= 0:
        return []
    return [(at, row.tile) for at, row in enumerate(tokens) if isinstance(row, ImageRow) and row.index == 0]


def without_rows(tokens: list[int]) -> list[int]:
    return tokens if min(tokens, default=0) >= 0 else [token for token in tokens if token >= 0]


def uncuttable(tokens: Sequence[int], at: int) -> range:
    """The rows that attend to one another across a cut before `tokens[at]`. If none do, `range(at, at)`."""
    row = tokens[at] if at < len(tokens) else None
    if isinstance(row, ImageRow) and row.index and row.tile.attention != "causal":
        return range(at - row.index, at - row.index + row.tile.count)
    return range(at, at)
