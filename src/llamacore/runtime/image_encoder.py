"""A model's image encoder, and the way from the images in messages to rows of embeddings."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.errors import UnsupportedModelError
from llamacore.formats.fingerprint import fingerprints
from llamacore.images.decoding import ImageSource, Still
from llamacore.images.rows import Tile
from llamacore.runtime.engine import Engine
from llamacore.text.guard import guarded
from llamacore.text.templates.messages import Message, replace_images

if TYPE_CHECKING:
    from llamacore.vision import Projector

MOST_IMAGES = 64
_KNOWN_FILES = 1024

_Key = tuple[str | None, int]  # a call's salt, and a digest
_Content = tuple[int, tuple[int, int]]  # the digest of an image's pixels, and its size


@dataclass
class _Loaded:
    path: Path
    projector: Projector
    core: _core.VisionEncoder
    fingerprint: str


class ImageEncoder:
    """Nothing is fetched or loaded before the first image.

    `fetch` gives the encoder's file, and `load` its weights. `model` is the text model's fingerprint.
    """

    def __init__(
        self,
        engine: Engine,
        model: str,
        fetch: Callable[[], Path],
        load: Callable[[_core.Gguf], _core.VisionEncoder],
    ) -> None:
        self._engine, self._model, self._fetch, self._load = engine, model, fetch, load
        self._loaded: _Loaded | None = None
        self._tiles: weakref.WeakValueDictionary[_Key, Tile] = weakref.WeakValueDictionary()
        self._contents: dict[_Key, _Content] = {}  # by the digest of a file

    @property
    def files(self) -> list[Path]:
        return [self._loaded.path.absolute()] if self._loaded else []

    def attach(
        self, messages: Sequence[Message], salt: str | None = None, *, limited: bool = True
    ) -> list[Message]:
        """The messages, with each image as a `Layout`. None is read before a prompt needs it."""
        pictures: list[_Picture] = []

        def picture(source: ImageSource, name: str) -> _Picture:
            pictures.append(_Picture(self, source, name, salt))
            return pictures[-1]

        attached = replace_images(messages, picture)
        if limited:
            check_count(len(pictures))
        return attached

    def close(self) -> None:
        self._loaded = None

    def loaded(self) -> _Loaded:
        while (loaded := self._loaded) is None:
            self._engine.core  # noqa: B018 (raises if the model is closed)
            self._engine.lock.hold(partial(self._open, self._fetch()))
        return loaded

    def pieces(self, still: Still, salt: str | None) -> list[str | Tile]:
        """Equal images share their tiles, and so their embeddings, for as long as anything has their rows.

        With another salt they do not, since the time saved would show what someone else has sent.
        """
        projector, (content, size) = self.loaded().projector, self._content(still, salt)
        layout, inputs = projector.layout(*size), _Inputs(self, still)
        pieces: list[str | Tile] = []
        index = 0
        for each in layout:
            if isinstance(each, str):
                pieces.append(each)
                continue
            digest, source = _digest(f"{content} {index}".encode()), partial(inputs.encode, index)
            tile = Tile(digest, each.count, each.columns, projector.attention, self._model, None, source)
            pieces.append(self._tiles.setdefault((salt, digest), tile))
            index += 1
        return pieces

    def _content(self, still: Still, salt: str | None) -> _Content:
        """A client sends its images again in each turn, and they are not decoded again."""
        key = None if still.file is None else (salt, _digest(still.file))
        if key is None or (content := self._contents.get(key)) is None:
            pixels = guarded(still.pixels)()
            about = f"{self.loaded().fingerprint} {pixels.size}".encode()
            content = _digest(about, pixels.tobytes()), pixels.size
            if len(self._contents) >= _KNOWN_FILES:
                self._contents.clear()
            if key is not None:
                self._contents[key] = content
        return content

    def _open(self, path: Path) -> None:
        from llamacore.vision import open_projector

        if self._loaded:
            return
        file, traits = _core.Gguf(os.fsencode(path)), self._engine.traits
        projector = open_projector(file, path)
        if projector.width != traits.width or traits.learned_positions:
            raise UnsupportedModelError(
                f"{path.name} is the image encoder of another model, of width {projector.width} with RoPE, "
                f"and this one's width is {traits.width}. Give the model's own as mmproj"
            )
        fingerprint = fingerprints(file.metadata, file.tensors)[0]
        self._loaded = _Loaded(path, projector, self._load(file), fingerprint)


def check_count(images: int) -> None:
    if images > MOST_IMAGES:
        raise ValueError(f"there are {images} images, and the limit is {MOST_IMAGES}")


class _Picture:
    """An image in a message."""

    def __init__(self, encoder: ImageEncoder, source: ImageSource, name: str, salt: str | None) -> None:
        self._encoder, self._source, self._name, self._salt = encoder, source, name, salt
        self._still: Still | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Picture) and self._source is other._source

    def row_count(self) -> int:
        size, projector = self._read().size, self._encoder.loaded().projector
        layouts = projector.layout(*size), projector.layout(*size[::-1])
        return min(sum(each.count for each in layout if not isinstance(each, str)) for layout in layouts)

    def pieces(self) -> list[str | Tile]:
        return self._encoder.pieces(self._read(), self._salt)

    def _read(self) -> Still:
        if self._still is None:
            self._still = guarded(Still)(self._source, self._name)
        return self._still


class _Inputs:
    """One image's resized tiles. They are made when the first is needed, and freed with the last."""

    def __init__(self, encoder: ImageEncoder, still: Still) -> None:
        self._encoder, self._still = encoder, still
        self._inputs: list[Any] = []

    def encode(self, index: int, poll: Callable[[], object]) -> NDArray[np.float32]:
        loaded = self._encoder.loaded()
        if not self._inputs:
            self._inputs = guarded(loaded.projector.prepare)(guarded(self._still.pixels)())
        return loaded.projector.encode(loaded.core, self._inputs[index], poll)


def _digest(*parts: bytes) -> int:
    import hashlib  # loading OpenSSL would add a tenth to `import llamacore`

    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:16], "little")
