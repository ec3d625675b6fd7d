"""One account of the host's memory, for all the models in the process."""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from llamacore.hardware.resources import available_memory

SHARE = 0.8  # of what is free, for a model's weights, and then for all KV caches together
_READING_SECONDS = 1  # how long a reading of the free memory is used, since one takes about 2 ms


class Cache(Protocol):
    """One model's KV cache."""

    def host_bytes(self) -> int: ...

    def give_way(self) -> bool:
        """Free some idle pages for another model, without waiting. Returns whether there were any."""


class HostMemory:
    """Nothing is set aside in advance: a cache may grow into whatever the others leave at that time."""

    def __init__(self) -> None:
        self._caches: list[weakref.ref[Cache]] = []
        self._loading: dict[tuple[int, object], int] = {}  # by process: the weights that are still to come
        self._for_caches, self._read_at = 0, -math.inf

    def free(self) -> int:
        coming = sum(size for (process, _), size in self._loading.copy().items() if process == os.getpid())
        return max(0, available_memory() - coming)

    @contextmanager
    def reservation(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that says how many bytes a model that is loading has yet to take."""
        key = os.getpid(), object()
        try:
            yield lambda size: self._loading.__setitem__(key, size)
        finally:
            self._loading.pop(key, None)
            self._read_at = -math.inf

    def join(self, cache: Cache) -> None:
        for gone in [each for each in self._caches if each() is None]:
            with suppress(ValueError):
                self._caches.remove(gone)
        self._caches.append(weakref.ref(cache))

    def cache_bytes(self, but: Cache | None = None) -> int:
        return sum(cache.host_bytes() for cache in self._others(but))

    def allowance(self, cache: Cache) -> int:
        """The most that this cache may hold now."""
        if (now := time.monotonic()) - self._read_at > _READING_SECONDS:
            self._for_caches, self._read_at = int(SHARE * (self.free() + self.cache_bytes())), now
        return max(0, self._for_caches - self.cache_bytes(but=cache))

    def make_room(self, cache: Cache) -> bool:
        """Returns whether another cache gave up some idle pages. The free memory is then read again."""
        self._read_at = -math.inf
        return any(other.give_way() for other in self._others(cache))

    def _others(self, but: Cache | None) -> list[Cache]:
        return [cache for each in self._caches.copy() if (cache := each()) is not None and cache is not but]


HOST = HostMemory()
