"""SmolVLM and Idefics3, which see an image as square tiles and then as a whole."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from llamacore.vision.projector import LANCZOS, Run, Siglip, resized

if TYPE_CHECKING:
    from PIL.Image import Image

_MARK = "<fake_token_around_image>"
_LONGEST_SIDE = 4096  # the processor's own limit


class Idefics3(Siglip):
    markers = (f"{_MARK}<global-img>", _MARK)
    usual_merge = 2
    resampling = LANCZOS

    def describe(self) -> None:
        super().describe()
        self._longest = self.count("preproc_image_size", _LONGEST_SIDE, 4 * self.side)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The size after the first of two resizings, in which the shorter side becomes even."""
        short = _shorter_side(width, height, self._longest)
        short = max(1, short + short % 2)
        return (self._longest, short) if width >= height else (short, self._longest)

    def size(self, width: int, height: int) -> tuple[int, int]:
        width, height = self._scaled(width, height)
        long = math.ceil(max(width, height) / self.side) * self.side
        short = max(1, math.ceil(_shorter_side(width, height, long) / self.side)) * self.side
        return (long, short) if width >= height else (short, long)

    def _tiles(self, width: int, height: int) -> tuple[range, range]:
        """The rows and the columns of tiles. An image of one tile has only its overview."""
        columns, rows = (length // self.side for length in self.size(width, height))
        return range(rows if rows * columns > 1 else 0), range(columns)

    def layout(self, width: int, height: int) -> list[str | Run]:
        rows, columns = self._tiles(width, height)
        run = self.run(self.side, self.side)
        parts: list[str | Run] = []
        for row in rows:
            for column in columns:
                start = "\n" if row and not column else ""
                parts += [f"{start}{_MARK}<row_{row + 1}_col_{column + 1}>", run]
        return [*parts, ("\n\n" if rows else "") + self.markers[0], run, self.markers[1]]

    def prepare(self, image: Image) -> list[Image]:
        (rows, columns), side = self._tiles(*image.size), self.side
        whole = resized(resized(image, self._scaled(*image.size), LANCZOS), self.size(*image.size), LANCZOS)
        tiles = [
            whole.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)) for y in rows for x in columns
        ]
        return [*tiles, resized(whole, (side, side), LANCZOS)]


def _shorter_side(width: int, height: int, longer: int) -> int:
    return int(longer / (width / height) if width >= height else longer * (width / height))
