"""Moving tensors from a module of the checkpoint to its place in the GGUF file."""

import re
from dataclasses import dataclass, replace

import numpy as np

from llamacore.conversion.weights import Weight, Weights
from llamacore.formats.writer import Rows, Tensor


@dataclass(frozen=True)
class Scope:
    """Names are read below the prefix `old`, and written to `tensors` below `new`."""

    weights: Weights
    tensors: list[Tensor]
    old: str = ""
    new: str = ""

    def __contains__(self, old: str) -> bool:
        return self.old + old in self.weights

    def within(self, old: str, new: str = "") -> "Scope":
        return replace(self, old=self.old + old, new=self.new + new)

    def ignore(self, pattern: str) -> None:
        """Leave out the tensors whose names start with a match of the regular expression."""
        match = re.compile(f"{re.escape(self.old)}(?:{pattern})").match
        self.weights.unused -= {name for name in self.weights.unused if match(name)}

    def take(self, old: str, *shape: int, packed: bool = False, reshape: tuple[int, ...] = ()) -> Weight:
        return self.weights.take(self.old + old, shape, packed=packed, reshape=reshape)

    def rows(self, old: str, height: int, width: int) -> Rows:
        """The row numbers of a matrix, to make an order from. Its shape is checked before they are made."""
        self.take(f"{old}.weight", height, width)
        return np.arange(height)

    def put(self, new: str, weight: Weight) -> None:
        self.tensors.append(weight.named(self.new + new))

    def copy(self, old: str, new: str, *shape: int, bias: bool = False, order: Rows | None = None) -> None:
        """The weight of a linear layer, a table or a norm, and maybe its bias, with their rows in `order`."""
        for part, dims in [("weight", shape), ("bias", shape[:1])][: 1 + bias]:
            weight = self.take(f"{old}.{part}", *dims)
            self.put(f"{new}.{part}", weight if order is None else weight.select(order))
