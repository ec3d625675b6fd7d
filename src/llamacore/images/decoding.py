"""From a path, bytes, an array, a PIL image or a `data:` URL to the RGB pixels that a person would see."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacore.arguments import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "Image | str | os.PathLike[str] | bytes | NDArray[Any]"

MOST_PIXELS = 1 << 26  # a 64-megapixel photo fits
_MOST_FILE_BYTES = 8 * MOST_PIXELS  # four channels of 16 bits
# Pillow has many more decoders, which are rarely needed, and one of which runs an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")  # the last with pillow-heif
_PHOTOMETRIC = 262  # a TIFF's tag, which Pillow applies only up to 8 bits
_ORIENTATION = 0x0112  # EXIF's tag
_UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_UPRIGHT |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


class Still:
    """A copy of one image, which later changes to its source do not reach. A file stays compressed.

    `name` says in errors which image is meant. `size` takes no decoding, and may be that before a rotation.
    """

    def __init__(self, source: ImageSource, name: str) -> None:
        self.name = name
        self.file = _file_of(source, name)
        self._pixels = None if self.file is not None else _from_memory(source, name)
        self.size = (self._pixels or self._open()).size

    def pixels(self) -> Image:
        if self._pixels:
            return self._pixels
        image = self._open()
        with _decoding(self.name):
            return _as_seen(image)

    def data_url(self) -> str:
        from base64 import b64encode

        if self.file is not None:
            kind, data = f"image/{self._open().format}".lower().replace("mpo", "jpeg"), self.file
        else:
            self.pixels().save(buffer := io.BytesIO(), "PNG", compress_level=1)
            kind, data = "image/png", buffer.getvalue()
        return f"data:{kind};base64,{b64encode(data).decode()}"

    def _open(self) -> Image:
        from PIL import Image

        Image.init()
        with _decoding(self.name):
            image = Image.open(io.BytesIO(self.file or b""), formats=[f for f in _FORMATS if f in Image.OPEN])
        _check_size(image.size, self.name)
        return image


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith("data:")


def _file_of(source: Any, name: str) -> bytes | None:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if is_data_url(source):
        from base64 import b64decode

        header, _, text = source.partition(",")
        try:
            if header.endswith(";base64"):
                return b64decode("".join(text.split()), validate=True)
        except ValueError:
            pass
        raise ValueError(f"{name} is not a URL of the form 'data:image/png;base64,...' with valid base64")
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        raise ValueError(f"{name} is an address, and llamacore fetches none. Download it, and pass its bytes")
    if not isinstance(source, str | os.PathLike):
        return None
    with user_path(source).open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > _MOST_FILE_BYTES:
            raise ValueError(f"{name} is a file of {size:,} bytes, and the limit is {_MOST_FILE_BYTES:,}")
        return file.read(size or _MOST_FILE_BYTES)  # a pipe has no size


def _from_memory(source: Any, name: str) -> Image:
    from PIL import Image

    if isinstance(source, Image.Image):
        _check_size(source.size, name)
    elif hasattr(source, "__array__"):
        source = Image.fromarray(_checked_array(np.asarray(source), name))
    else:
        raise TypeError(
            f"{name} must be a PIL image, a path, bytes, an array or a data: URL, not {type(source).__name__}"
        )
    with _decoding(name):
        seen = _as_seen(source)
    seen = seen.copy() if seen is source else seen
    seen.info = {}
    return seen


def _checked_array(array: NDArray[Any], name: str) -> NDArray[np.uint8]:
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise ValueError(
            f"{name} has the shape {array.shape}, and an image's is [height, width] or "
            "[height, width, channels] with up to 4 channels"
        )
    _check_size((array.shape[1], array.shape[0]), name)
    return _eight_bits(array[..., 0] if array.shape[2:] == (1,) else array, name)


def _eight_bits(array: NDArray[Any], name: str) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, not of {array.dtype}")
    white = 1 if array.dtype.kind in "bf" else 65535 if array.dtype.str[1:] == "u2" else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise ValueError(
            f"{name} has values from {array.min()} to {array.max()}, and those of {array.dtype} "
            f"must be from 0 to {white}"
        )
    return np.asarray(np.rint(array.astype(np.float32) * (255 / white)), np.uint8)


def _check_size(size: tuple[int, int], name: str) -> None:
    if not 0 < size[0] * size[1] <= MOST_PIXELS:
        raise ValueError(
            f"{name} has {size[0]} x {size[1]} pixels, and the limits are 1 and {MOST_PIXELS:,} in all"
        )


def _as_seen(image: Image) -> Image:
    """Upright, on white, and in RGB with 8 bits. An animation gives its current frame."""
    from PIL import Image

    image.load()  # which rotates a TIFF upright by itself
    rotation, white_is_zero = None, getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    with suppress(Exception):  # viewers ignore damaged EXIF data, at which ImageOps.exif_transpose raises
        rotation = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    image = image.transpose(Image.Transpose[rotation]) if rotation else image
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these to 255
        values, clear = np.asarray(image), image.info.get("transparency")
        if image.mode == "F":
            values = (values / 255 if values.max() > 2 else values).clip(0, 1)  # filters overshoot 1
        elif image.mode == "I":
            values = values.clip(0, 65535).astype(np.uint16 if values.max() > 255 else np.uint8)
        grey = 255 - _eight_bits(values, "it") if white_is_zero else _eight_bits(values, "it")
        image = Image.fromarray(grey if clear is None else np.where(values == clear, np.uint8(255), grey))
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Pillow's decoders raise errors of many types."""
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except MemoryError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{name} has more pixels than the limit of {MOST_PIXELS:,}") from None
    except UnidentifiedImageError:
        formats = ", ".join(each for each in _FORMATS if each in Image.OPEN)
        raise ValueError(f"{name} is damaged, or is not an image in one of the formats {formats}") from None
    except Exception as error:
        raise ValueError(f"{name} cannot be decoded: {error}") from None
