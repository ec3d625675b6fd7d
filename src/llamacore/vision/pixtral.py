"""Pixtral and Mistral 3, which keep an image's size up to a limit, and mark the end of each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from llamacore import _core
from llamacore.vision.projector import LONGEST_SIDE, Floats, Projector, Run

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class _Whole:
    """The picture that all runs of an image come from, which is encoded once."""

    picture: Image
    rows: Floats | None = None


class Pixtral(Projector):
    markers = ("", "[IMG_END]")
    usual_merge = 1

    def describe(self) -> None:
        self._longest = self.count("preproc_image_size", LONGEST_SIDE, self.count("image_size", LONGEST_SIDE))

    def size(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(1, width / self._longest, height / self._longest)
        columns, rows = (max(1, math.ceil(int(side / shrink) / self.cell)) for side in (width, height))
        return columns * self.cell, rows * self.cell

    def layout(self, width: int, height: int) -> list[str | Run]:
        """Each row is a run. Not all files have the embedding of [IMG_BREAK], so that stays a token."""
        width, height = self.size(width, height)
        parts: list[str | Run] = ["[IMG_BREAK]", self.run(width, self.cell)] * (height // self.cell)
        return [self.markers[0], *parts[1:], self.markers[1]]

    def prepare(self, image: Image) -> list[Any]:
        whole = _Whole(super().prepare(image)[0])
        return [(whole, row) for row in range(whole.picture.height // self.cell)]

    def encode(self, encoder: _core.VisionEncoder, picture: Any, poll: Callable[[], object]) -> Floats:
        whole, row = picture
        if whole.rows is None:
            whole.rows = super().encode(encoder, whole.picture, poll)
        columns = whole.picture.width // self.cell
        return np.array(whole.rows[:, row * columns : (row + 1) * columns])
