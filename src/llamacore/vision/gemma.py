"""Gemma 3, which stretches an image to a square, and Gemma 4, which scales it to a number of tokens."""

import math

from llamacore.vision.projector import BILINEAR, LONGEST_SIDE, Floats, Places, Projector, Siglip

_CAUSAL_WIDTHS = (1536, 2560)  # of E2B and E4B. Only `convert` writes a key for this.


class Gemma3(Siglip):
    markers = ("\n\n<start_of_image>", "<end_of_image>\n\n")
    usual_merge = 4
    resampling = BILINEAR
    attention = "all"

    def size(self, width: int, height: int) -> tuple[int, int]:
        return self.side, self.side


class Gemma4(Projector):
    markers = ("<|image>", "<image|>")
    usual_merge = 3

    def describe(self) -> None:
        self._area = self.count("image_max_pixels", LONGEST_SIDE**2, 280 * self.cell**2)
        if self._area < self.cell**2:
            raise self.invalid("its largest image is smaller than one token")
        self.levels = 2 * self.levels - 1
        if self.flag("image_bidirectional", self.width not in _CAUSAL_WIDTHS):
            self.attention = "sliding"

    def size(self, width: int, height: int) -> tuple[int, int]:
        scale, most = math.sqrt(self._area / (width * height)), self._area // self.cell**2
        columns, rows = int(scale * width / self.cell), int(scale * height / self.cell)
        if not rows or not columns:  # a strip one cell thick
            columns, rows = (min(max(1, a // b), most) for a, b in [(width, height), (height, width)])
        return columns * self.cell, rows * self.cell

    def positions(self, places: Places) -> Floats:
        table = self.table("v.position_embd.weight", self.inner)
        each = len(table) // 2  # the columns' embeddings come first, and then the rows'
        if places.max() >= each:
            raise ValueError(f"the image is too long and thin: its encoder has {each} patches a side")
        return table[places[:, 1]] + table[each + places[:, 0]]


class Gemma4Unified(Gemma4):
    """Each cell is a single patch, which goes to the text model without any attention."""

    def describe(self) -> None:
        levels = self.levels
        super().describe()
        self.levels, self.patch, self.merge = levels, self.cell, 1
