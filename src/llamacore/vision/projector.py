"""What all projector types have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.errors import ModelFileError

if TYPE_CHECKING:
    from PIL.Image import Image

Floats: TypeAlias = NDArray[np.float32]
Places: TypeAlias = NDArray[np.int32]  # the row and the column of each patch

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters
LONGEST_SIDE = 1 << 14  # that a file may ask for, in pixels
_LARGEST = 1e30
_THINNEST = 100  # an image that is over this many times as tall as wide is a strip


def resized(image: Image, size: tuple[int, int], resampling: int) -> Image:
    """Scales the width and then the height, as Pillow did up to version 12.

    Each pass rounds and clips, so the order shows in the pixels, and later versions choose it by the
    sizes. A strip is shortened first, since widening it could take gigabytes.
    """
    is_strip = image.height > max(_THINNEST * image.width, size[1])
    halfway = (image.width, size[1]) if is_strip else (size[0], image.height)
    return image.resize(halfway, resampling).resize(size, resampling)


class Run(NamedTuple):
    """Consecutive positions that hold rows of embeddings. They form a grid with so many columns."""

    count: int  # type: ignore[assignment]  # it hides tuple.count
    columns: int


class Projector(ABC):
    """Prepares images for one encoder, as its publisher's processor does.

    A subclass says what size an image gets, and may cut it into several pictures. Each picture is encoded
    on its own and becomes one `Run`.
    """

    markers: ClassVar[tuple[str, str]]  # before and after an image
    usual_merge: ClassVar[int]
    resampling: ClassVar[int] = BICUBIC
    attention = "causal"  # or the layers in which a run is bidirectional: "sliding" or "all"

    def __init__(self, file: _core.Gguf, name: object) -> None:
        self._keys, self._name = file.metadata, name
        self._tensors = {tensor.name: tensor for tensor in file.tensors}
        self.width = self.count("projection_dim", 1 << 20)  # the text model's
        self.inner = self.count("embedding_length", 1 << 20)
        self.patch = self.count("patch_size", 256)
        # A square of `merge` patches a side, which is `cell` pixels, becomes one row.
        self.merge = self.count(
            "spatial_merge_size", 16, self.count("projector.scale_factor", 16, self.usual_merge)
        )
        self.cell = self.patch * self.merge
        mean, deviation = self._channels("image_mean"), self._channels("image_std")
        with np.errstate(all="ignore"):
            levels = (np.arange(256) / 255 - mean[:, None]) / deviation[:, None]
        self.levels = self._bounded(levels, "a pixel, after 'clip.vision.image_mean' and 'image_std',")
        self.describe()

    @abstractmethod
    def describe(self) -> None:
        """Read the type's own keys."""

    @abstractmethod
    def size(self, width: int, height: int) -> tuple[int, int]:
        """What an image of this size is resized to."""

    def layout(self, width: int, height: int) -> list[str | Run]:
        """What stands in the prompt for an image of this size: marker text, and a run for each picture."""
        return [self.markers[0], self.run(*self.size(width, height)), self.markers[1]]

    def prepare(self, image: Image) -> list[Any]:
        """For each run of an 8-bit RGB image, what `encode` takes. Usually that is a picture."""
        return [resized(image, self.size(*image.size), self.resampling)]

    def encode(self, encoder: _core.VisionEncoder, picture: Image, poll: Callable[[], object]) -> Floats:
        """The rows of a picture's run, as `[planes, count, width]`. `poll` is called every 50 ms or so."""
        rows, columns = picture.height // self.cell, picture.width // self.cell
        cells, windows = self.windows(rows, columns)
        grid = np.indices((rows * self.merge, columns * self.merge), np.int32)
        by_cell = grid.reshape(2, rows, self.merge, columns, self.merge).transpose(1, 3, 2, 4, 0)
        places = by_cell.reshape(len(cells), -1, 2)[cells].reshape(-1, 2)

        squares = np.asarray(picture).reshape(-1, self.patch, grid.shape[2], self.patch, 3)
        patches = squares[places[:, 0], :, places[:, 1]]
        pixels = np.stack([self.levels[channel][patches[..., channel]] for channel in range(3)], axis=1)
        out = encoder.encode(pixels, self.positions(places), places, windows, poll)
        if out.shape[2] != self.width or out.shape[1] != len(cells):
            raise self.invalid("its keys do not fit its projector")
        if not np.isfinite(out).all():
            raise self.invalid("its encoder gives a NaN or an infinity")
        return out.take(np.argsort(cells), axis=1)

    def run(self, width: int, height: int) -> Run:
        return Run(width * height // self.cell**2, width // self.cell)

    def windows(self, rows: int, columns: int) -> tuple[NDArray[np.intp], list[int]]:
        """The order in which the encoder takes the cells, and the patches of each window of attention."""
        return np.arange(rows * columns), []

    def positions(self, places: Places) -> Floats | None:
        """The learned position embedding of each patch, if the encoder has them."""
        return None

    def count(self, key: str, limit: int, default: int | None = None) -> int:
        value = self._keys.get(f"clip.vision.{key}", default)
        if not isinstance(value, int) or not 0 < value <= limit:
            raise self.invalid(f"'clip.vision.{key}' is {'missing' if value is None else value}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._keys.get(f"clip.vision.{key}", default))

    def square_side(self) -> int:
        """Of an encoder that takes only pictures of one size."""
        side = self.count("image_size", LONGEST_SIDE)
        if side % self.cell:
            raise self.invalid(f"its pictures of {side} pixels do not divide into cells of {self.cell}")
        return side

    def table(self, name: str, width: int, rows: int | None = None) -> Floats:
        """A tensor of floats, as rows of this width."""
        import gguf

        tensor = self._tensors.get(name)
        found = math.prod(tensor.shape[:-1]) if tensor and tensor.shape[-1:] == (width,) else 0
        if (
            not tensor
            or not found
            or rows not in (None, found)
            or tensor.format not in ("F32", "F16", "BF16")
        ):
            raise self.invalid(f"the tensor '{name}' is missing, or has the wrong shape or type")
        values = gguf.dequantize(tensor.read(0, found), gguf.GGMLQuantizationType[tensor.format])
        return self._bounded(values, f"a number in the tensor '{name}'")

    def invalid(self, cause: str) -> ModelFileError:
        return ModelFileError(
            f"{self._name} is not a valid image encoder: {cause}. Download or convert it again"
        )

    def _bounded(self, values: NDArray[Any], what: str) -> Floats:
        """No sum of a few of these overflows."""
        if not -_LARGEST < values.min() <= values.max() < _LARGEST:
            raise self.invalid(f"{what} is NaN or too large")
        return np.asarray(values, np.float32)

    def _channels(self, key: str) -> NDArray[np.float64]:
        values: Any = self._keys.get(f"clip.vision.{key}")
        numbers = isinstance(values, tuple) and all(type(each) in (int, float) for each in values)
        if not numbers or len(values) != 3 or not np.isfinite(values).all():
            raise self.invalid(f"'clip.vision.{key}' is not three numbers")
        return np.array(values, np.float64)


class Siglip(Projector):
    """SigLIP takes squares of one size, and has an embedding for each place in them."""

    def describe(self) -> None:
        self.side = self.square_side()

    def positions(self, places: Places) -> Floats:
        columns = self.side // self.patch
        table = self.table("v.position_embd.weight", self.inner, columns**2)
        return table.take(places[:, 0] * columns + places[:, 1], axis=0)
