"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, which keep an image's size within bounds on its area."""

import math

import numpy as np
from numpy.typing import NDArray

from llamacore.vision.projector import LONGEST_SIDE, Floats, Places, Projector


class _Qwen(Projector):
    markers = ("<|vision_start|>", "<|vision_end|>")
    usual_merge = 2

    def describe(self) -> None:
        self._most = self.count("image_max_pixels", LONGEST_SIDE**2, 4096 * self.cell**2)
        self._least = self.count("image_min_pixels", LONGEST_SIDE**2, 8 * self.cell**2)

    def size(self, width: int, height: int) -> tuple[int, int]:
        cell, sides = self.cell, (width, height)
        if max(sides) > 200 * min(sides):
            raise ValueError(f"an image of {width}x{height} is too thin: Qwen takes at most 200:1")
        cells = [round(side / cell) for side in sides]
        area = math.prod(cells) * cell**2
        if area > self._most:
            cells = [max(1, int(side / math.sqrt(width * height / self._most) / cell)) for side in sides]
        elif area < self._least:
            cells = [math.ceil(side * math.sqrt(self._least / (width * height)) / cell) for side in sides]
        return cells[0] * cell, cells[1] * cell


class Qwen25(_Qwen):
    def describe(self) -> None:
        super().describe()
        self._window = max(1, self.count("window_size", LONGEST_SIDE, 112) // self.cell)

    def windows(self, rows: int, columns: int) -> tuple[NDArray[np.intp], list[int]]:
        y, x = np.indices((rows, columns)) // self._window
        window = (y * columns + x).ravel()
        sizes = np.unique(window, return_counts=True)[1] * self.merge**2
        return np.argsort(window, kind="stable"), sizes.tolist()


class Qwen3(_Qwen):
    def positions(self, places: Places) -> Floats:
        """A square table is stretched bilinearly, so that its corners lie on the picture's."""
        table = self.table("v.position_embd.weight", self.inner)
        side = math.isqrt(len(table))
        if side**2 != len(table):
            raise self.invalid("its position embeddings do not form a square")
        grid = table.reshape(side, side, -1)
        for axis, last in enumerate(places.max(axis=0)):
            at = np.linspace(0, side - 1, last + 1)
            before = at.astype(np.intp)
            weight = np.expand_dims(at - before, (1 - axis, 2)).astype(np.float32)
            grid = grid.take(before, axis) * (1 - weight) + grid.take(before + 1, axis, mode="clip") * weight
        return grid[places[:, 0], places[:, 1]]
