"""Loading a file's weights into the engine."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from llamacore import _core
from llamacore.errors import OutOfMemoryError
from llamacore.hardware import memory
from llamacore.hardware.devices import DeviceChoice
from llamacore.progress import Progress, report, report_count
from llamacore.runtime.sequence import CacheTypes
from llamacore.sources.draft_heads import DraftFile, warn_without_head

_STREAMING_SHARE = 0.5  # of the free memory, for the weights with a second copy of streamed experts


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
    draft_head: DraftFile | None = None
    _on_host = _packed = 0  # bytes of weights, once `run` has placed them

    @property
    def form(self) -> str:
        """What became of `weights`."""
        if self.weights != "mapped" and self._packed >= self._on_host:
            return "packed"
        return f"({self._packed / 1e6:,.0f} MB packed, the rest mapped)" if self._packed else "mapped"

    def run(self, file: _core.Gguf) -> _core.Engine:
        size, head = sum(tensor.nbytes for tensor in file.tensors), self.draft_head
        with (
            report(self.progress, size, "loading", "B") as advance,
            report_count(self.progress, "compiling kernels", self.choice.kernel_count) as show_kernels,
            memory.HOST.reservation() as reserve,
        ):
            shown = resident = 0

            def packs(on_host: int, always_read: int) -> tuple[int, bool]:
                nonlocal resident
                free = memory.HOST.free()
                self._on_host, self._packed = on_host, self._bytes_to_pack(on_host, always_read, free)
                reserve(resident := on_host if self.mlock else self._packed)
                return self._packed, on_host > free

            def show(done: int) -> None:
                nonlocal shown
                done = min(done, size)  # a tied embedding may be loaded for two back ends
                show_kernels()
                advance(done - shown)
                reserve(min(resident, size - done))
                shown = done

            core = _core.Engine(
                file,
                isa=self.isa,
                threads=self.threads,
                lock=self.mlock,
                cache_bytes=self.cache_bytes or 0,
                packs=packs,
                progress=show,
                gpu=self.choice.gpu,
                gpu_layers=self.choice.layers,
                types=self.cache_types,
                context_size=self.context_size and min(self.context_size, 1 << 30),
                cpu_moe=self.choice.cpu_moe,
                host_bytes=0 if self.weights == "mapped" else int(_STREAMING_SHARE * memory.HOST.free()),
                draft_file=head.file if head else None,
                needs_draft_head=head is not None and head.required,
            )
            show(size)
        if head and head.built_in and core.draft_fault:  # the user can do nothing about it
            logging.getLogger("llamacore").info("the draft head is left out: %s", core.draft_fault)
        elif core.draft_fault:
            warn_without_head(core.draft_fault)
        return core

    def image_encoder(self, file: _core.Gguf) -> _core.VisionEncoder:
        size, shown = sum(tensor.nbytes for tensor in file.tensors), 0
        with report(self.progress, size, "loading the image encoder", "B") as advance:

            def show(done: int) -> None:
                nonlocal shown
                advance(min(done, size) - shown)
                shown = min(done, size)

            encoder = _core.VisionEncoder(
                file, isa=self.isa, threads=self.threads, gpu=self.choice.gpu, progress=show
            )
            show(size)
        return encoder

    def _bytes_to_pack(self, size: int, always_read: int, free: int) -> int:
        """Of the `size` bytes of weights on the host, every token reads `always_read`."""
        if size > free and (self.weights == "packed" or self.mlock):
            raise OutOfMemoryError(
                f"the weights take {size} bytes, and {free} are free. "
                "Use weights='auto' without mlock, or a smaller quantization"
            )
        if self.weights == "mapped":
            return 0
        if self.weights == "packed" or self.mlock:  # locked, they take as much memory either way
            return size
        # Where the experts cannot all stay in memory, the system's cache keeps those that are in use.
        return min(size if size <= free else always_read, int(memory.SHARE * free))
