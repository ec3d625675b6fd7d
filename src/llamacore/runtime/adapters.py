"""The LoRA adapters that a model has loaded."""

import os
import weakref
from collections import deque
from collections.abc import Container, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from llamacore import _core
from llamacore.conversion.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from llamacore.lora import Lora
from llamacore.runtime.engine import Engine

_MOST_KEPT = 16


class LoadedLora(NamedTuple):
    serial: int  # from 1, and never used twice by a model
    scale: float
    core: _core.Adapter
    files: tuple[Path, ...]


class LoraCache:
    """Calls with the same file share its weights and their prefixes. The latest outlast their calls."""

    def __init__(self, engine: Engine, metadata: Mapping[str, Any], tensors: Container[str]) -> None:
        self._engine, self._metadata, self._tensors = engine, metadata, tensors
        self._loaded: dict[tuple[Any, ...], tuple[int, weakref.ref[_core.Adapter]]] = {}
        self._latest = deque[_core.Adapter](maxlen=_MOST_KEPT)
        self._serials = count(1)

    def get(self, lora: Any) -> LoadedLora | None:
        if lora is None:
            return None
        if not isinstance(lora, Lora):
            raise TypeError(f"lora must be a llamacore.Lora(path), not {lora!r}")
        is_peft = lora.path.is_dir()
        files = (lora.path / ADAPTER_CONFIG, lora.path / ADAPTER_WEIGHTS) if is_peft else (lora.path,)
        key = lora.path, *((status.st_size, status.st_mtime_ns) for status in map(Path.stat, files))
        serial, core = self._recall(key) or (self._load_peft if is_peft else self._load)(key, lora.path)
        return LoadedLora(serial, lora.scale, core, files)

    def clear(self) -> None:
        self._loaded = {}
        self._latest.clear()

    def _recall(self, key: tuple[Any, ...]) -> tuple[int, _core.Adapter] | None:
        known = self._loaded.get(key)
        return (known[0], core) if known and (core := known[1]()) else None

    def _load(self, key: tuple[Any, ...], path: Path) -> tuple[int, _core.Adapter]:
        def load() -> tuple[int, _core.Adapter]:
            if known := self._recall(key):
                return known
            serial, core = next(self._serials), self._engine.core.load_adapter(_core.Gguf(os.fsencode(path)))
            self._latest.append(core)
            alive = {other: each for other, each in self._loaded.items() if each[1]()}
            self._loaded = alive | {key: (serial, weakref.ref(core))}
            return serial, core

        return self._engine.lock.hold(load)

    def _load_peft(self, key: tuple[Any, ...], folder: Path) -> tuple[int, _core.Adapter]:
        """Converting takes no longer than copying, and the engine keeps no use for the file."""
        from tempfile import TemporaryDirectory

        from llamacore.conversion.implied_config import families_of
        from llamacore.conversion.peft import convert_adapter

        with TemporaryDirectory(prefix="llamacore-", ignore_cleanup_errors=True) as temporary:
            path = Path(temporary, f"{folder.name}.gguf")
            families = families_of(self._metadata, self._tensors, self._engine.core.vocab_size)
            convert_adapter(folder, families, self._tensors, path)
            return self._load(key, path)
