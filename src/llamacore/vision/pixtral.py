"""Pixtral and Mistral 3, which keep an image's size up to a limit, and mark the end of each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from llamacore import _core
from llamacore.vision.projector import LONGEST_SIDE, Floats, Projector, Run

if TYPE_CHECKING:
    from PIL.Image import Image


class Pixtral(Projector):
    markers = ("", "[IMG_END]")
    usual_merge = 1

    def describe(self) -> None:
        self._longest = self.count("preproc_image_size", LONGEST_SIDE, self.count("image_size", LONGEST_SIDE))

    def size(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(1, width / self._longest, height / self._longest)
        columns, rows = (max(1, math.ceil(int(side / shrink) / self.cell)) for side in (width, height))
        return columns * self.cell, rows * self.cell

    def run(self, width: int, height: int) -> Run:
        """The embedding of [IMG_BREAK] follows each row but the last, and is part of the run."""
        count = (width // self.cell + 1) * (height // self.cell) - 1
        return Run(count, count)

    def encode(self, encoder: _core.VisionEncoder, picture: Image, poll: Callable[[], object]) -> Floats:
        row_end = self.table("v.token_embd.img_break", self.width, 1)
        rows, columns = super().encode(encoder, picture, poll), picture.width // self.cell
        return np.insert(rows, np.arange(columns, rows.shape[1], columns), row_end, axis=1)
