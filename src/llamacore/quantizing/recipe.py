"""What a user asks of a model file: a mix or a size, exceptions to it, and an imatrix or a calibration."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llamacore import _core
from llamacore.arguments import integer, user_path
from llamacore.formats.writer import Tensor
from llamacore.hardware.resources import instruction_set, thread_count
from llamacore.quantizing import mixes
from llamacore.quantizing.imatrix import ImportanceFile
from llamacore.quantizing.text import Text


class Recipe:
    """Checks all that it can without the model, so that a mistake costs no download."""

    def __init__(
        self,
        mix: str | None,
        imatrix: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, str] | None = None,
        threads: int | None = None,
        calibration: str | os.PathLike[str] | None = None,
        size: int | None = None,
    ) -> None:
        if mix is not None and size is not None:
            raise ValueError(f"size chooses the mix, so it cannot be combined with {mix!r}; leave one out")
        if mix is None and size is None:
            raise TypeError("A mix such as 'Q4_K_M' is needed, or a size in its place")
        if imatrix is not None and calibration is not None:
            raise ValueError("A calibration measures all that an imatrix holds; leave the imatrix out")
        self.mix = None if mix is None else mixes.find_mix(mix)
        self.size = None if size is None else integer("size", size, 0, 2**63 - 1)
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TypeError(f"overrides must be a mapping such as {{'attn_v': 'Q8_0'}}, not {overrides!r}")
        self._overrides = [_override(*item) for item in (overrides or {}).items()]
        self._threads = thread_count(threads)
        self.imatrix = None if imatrix is None else ImportanceFile(user_path(imatrix))
        self.calibration = None if calibration is None else Text("calibration", calibration)
        self.files = (
            [self.imatrix.path] if self.imatrix else [self.calibration.file] if self.calibration else []
        )

    def cpu(self) -> _core.Cpu:
        return _core.Cpu(instruction_set(), self._threads, rounded=True)

    def stepper(self, path: Path) -> _core.Stepper:
        return _core.Stepper(_core.Gguf(os.fsencode(path)), instruction_set(), self._threads)

    def formats(self, keys: Mapping[str, Any], matrices: Sequence[Tensor]) -> dict[str, str]:
        """The format of each matrix, by name. With a size, only of those that have an override."""
        if self.mix is None:
            return self._overridden(matrices)
        aid = "An imatrix" if self.imatrix else "A calibration" if self.calibration else None
        formats = mixes.choose_formats(self.mix, keys, matrices, calibrated=aid is not None)
        formats |= self._overridden(matrices)
        if aid and set(formats.values()) <= set(mixes.FLOATS):
            raise ValueError(f"{aid} has no effect here, since {self.mix} quantizes no tensor; leave it out")
        return formats

    def _overridden(self, matrices: Sequence[Tensor]) -> dict[str, str]:
        head = mixes.head_of(matrices)
        formats: dict[str, str] = {}
        for pattern, format in self._overrides:
            matched = [
                t
                for t in matrices
                if pattern.search(t.name) or (t.name == head and pattern.search(mixes.HEAD))
            ]
            free = [tensor for tensor in matched if tensor.name not in formats]
            if not free:
                fault = "only matrices that earlier overrides took" if matched else "no weight matrix"
                raise ValueError(
                    f"The override '{pattern.pattern}' matches {fault}; "
                    "`llamacore inspect --tensors` lists a file's names"
                )
            for tensor in free:
                if not mixes.fits(tensor, format):
                    raise ValueError(
                        f"The override '{pattern.pattern}' asks for {format}, but the rows of {tensor.name}, "
                        f"of {tensor.shape[-1]} values, are not whole blocks of it; choose another type"
                    )
                formats[tensor.name] = format
        return formats


def _override(pattern: str, format: str) -> tuple[re.Pattern[str], str]:
    if not isinstance(pattern, str) or not isinstance(format, str):
        raise TypeError(f"An override is a pattern and a type, both strings, not {pattern!r}: {format!r}")
    if format.upper() not in mixes.FORMATS:
        raise ValueError(
            f"The override '{pattern}' has the type {format!r}; choose one of {', '.join(mixes.FORMATS)}"
        )
    try:
        return re.compile(pattern), format.upper()
    except re.error as error:
        raise ValueError(f"The override '{pattern}' is not a regular expression: {error}") from None
