"""What a model's file says about itself."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamacore import _core
from llamacore.formats.metadata import Metadata
from llamacore.progress import Progress
from llamacore.sources.resolve import resolve


@dataclass(frozen=True)
class TensorInfo:
    """`format` is a name such as "Q4_K". `shape` is in numpy's order, with the length of a row last."""

    name: str
    format: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class ModelInfo:
    """A GGUF file's header. `version` is GGUF's own, and `tensors` covers all parts of a split model."""

    path: Path
    version: int
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: tuple[TensorInfo, ...] = field(repr=False)


def model_info(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    progress: Progress = None,
) -> ModelInfo:
    """Read the header of the file that `Model` would open, without loading its weights.

    The architecture need not be a supported one. A Hub id is downloaded, and a checkpoint is converted.
    """
    path = resolve(source, quantize=quantize, revision=revision, progress=progress)
    file = _core.Gguf(os.fsencode(path))
    tensors = tuple(TensorInfo(each.name, each.format, each.shape, each.nbytes) for each in file.tensors)
    return ModelInfo(path, file.version, Metadata(file.metadata), tensors)
