"""The LoRA adapters that a model has loaded."""

import os
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from llamacore import _core
from llamacore.lora import Lora
from llamacore.runtime.engine import Engine

_MOST_KEPT = 16


class LoadedLora(NamedTuple):
    serial: int  # from 1, and never used twice by a model
    scale: float
    core: _core.Adapter
    path: Path


class LoraCache:
    """Keeps the latest, so that calls with the same file share its weights and their prefixes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loaded: dict[tuple[Any, ...], tuple[int, _core.Adapter]] = {}
        self._serials = count(1)

    def get(self, lora: Any) -> LoadedLora | None:
        if lora is None:
            return None
        if not isinstance(lora, Lora):
            raise TypeError(f"lora must be a llamacore.Lora(path), not {lora!r}")
        status = lora.path.stat()
        key = lora.path, status.st_size, status.st_mtime_ns

        def load() -> tuple[int, _core.Adapter]:
            if key not in self._loaded:
                file = _core.Gguf(os.fsencode(lora.path))
                self._loaded[key] = next(self._serials), self._engine.core.load_adapter(file)
                if len(self._loaded) > _MOST_KEPT:
                    del self._loaded[next(iter(self._loaded))]
            return self._loaded[key]

        serial, core = self._loaded.get(key) or self._engine.lock.hold(load)
        return LoadedLora(serial, lora.scale, core, lora.path)

    def clear(self) -> None:
        self._loaded = {}
