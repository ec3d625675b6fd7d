"""Loading a file's weights into the engine."""

from dataclasses import dataclass

from llamacore import _core
from llamacore.errors import OutOfMemoryError
from llamacore.hardware.devices import DeviceChoice
from llamacore.hardware.resources import available_memory
from llamacore.progress import Progress, report
from llamacore.runtime.sequence import CacheTypes

_MEMORY_SHARE = 0.8  # of what is free, for the weights and then for the cache


@dataclass
class Loading:
    """`Model`'s arguments, checked. `run` may be called for several devices in turn."""

    choice: DeviceChoice
    isa: str
    threads: int
    weights: str
    mlock: bool
    cache_types: CacheTypes
    cache_bytes: int | None
    context_size: int | None
    progress: Progress
    packed = False  # what became of `weights`

    def run(self, file: _core.Gguf) -> _core.Engine:
        size = sum(tensor.nbytes for tensor in file.tensors)
        with report(self.progress, size, "loading", "B") as advance:
            shown = 0

            def show(done: int) -> None:
                nonlocal shown
                done = min(done, size)  # a tied embedding may be loaded for two back ends
                advance(done - shown)
                shown = done

            core = _core.Engine(
                file,
                isa=self.isa,
                threads=self.threads,
                lock=self.mlock,
                cache_bytes=self.cache_bytes or 0,
                packs=self._packs,
                progress=show,
                gpu=self.choice.gpu,
                gpu_layers=self.choice.layers,
                types=self.cache_types,
                context_size=min(self.context_size or 1 << 30, 1 << 30),
            )
            show(size)
        core.limit_host_cache(self._host_cache)
        return core

    def _packs(self, size: int) -> bool:
        """For the weights that stay on the host: whether to pack them, and what the cache may take."""
        free = available_memory()
        self.packed = self.weights == "packed" or (self.weights == "auto" and size <= _MEMORY_SHARE * free)
        resident = size if self.packed or self.mlock else 0
        if resident > free:
            raise OutOfMemoryError(
                f"the weights take {size} bytes, and {free} are free. "
                "Use weights='mapped' without mlock, or a smaller quantization"
            )
        self._host_cache = int(_MEMORY_SHARE * (free - resident))
        return self.packed
