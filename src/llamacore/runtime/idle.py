"""KV pages that no job is using, and the order in which they give way when memory is short."""

import weakref
from collections.abc import Callable, Collection
from contextlib import suppress

from llamacore.errors import OutOfMemoryError
from llamacore.hardware import memory
from llamacore.runtime.engine import Engine
from llamacore.runtime.jobs import Job
from llamacore.runtime.prefixes import PrefixCache
from llamacore.runtime.sequence import SequenceState


class IdlePages:
    """The prefix cache's pages go first, then those of idle contexts, and then those of other models.

    `jobs` is the scheduler's own collection. Evicting needs the engine lock, which `give_way` takes.
    """

    def __init__(self, engine: Engine, jobs: Collection[Job], *, has_own_budget: bool) -> None:
        self.prefixes = PrefixCache(modest=not has_own_budget)
        self._engine, self._jobs, self._has_own_budget = engine, jobs, has_own_budget
        # Least recently used first. A weak set would run callbacks, in which Python discards an interrupt.
        self._contexts: dict[weakref.ref[SequenceState], None] = {}
        memory.HOST.join(self)

    def add_context(self, state: SequenceState) -> None:
        key = weakref.ref(state)
        if key not in self._contexts and len(self._contexts).bit_count() == 1:
            self._contexts = {each: None for each in self._contexts if each() is not None}
        self._contexts.pop(key, None)
        self._contexts[key] = None

    def update_budget(self) -> None:
        if not self._has_own_budget:
            self._engine.core.limit_host_cache(memory.HOST.allowance(self))

    def make_room(self, allocate: Callable[[], object], *, urgent: bool = True) -> OutOfMemoryError | None:
        """Call `allocate`, and evict while it fails. Returns the last error if nothing is left to evict.

        Only prefixes give way to what is not `urgent`.
        """
        while True:
            try:
                allocate()
                return None
            except OutOfMemoryError as error:
                if not (self._evict() or self.raise_budget() if urgent else self.prefixes.evict()):
                    return error.with_traceback(None)

    def raise_budget(self) -> bool:
        """Look at the free memory again, and have another model give way. Returns whether that helped."""
        if self._has_own_budget:
            return False
        before, evicted = self._engine.core.cache_bytes, memory.HOST.make_room(self)
        self.update_budget()
        return evicted or self._engine.core.cache_bytes > before

    def host_bytes(self) -> int:
        with suppress(ValueError):  # the model is closed
            return self._engine.core.host_cache_bytes_used
        return 0

    def give_way(self) -> bool:
        evicted: list[bool] = []
        if self.host_bytes() and not (self._has_own_budget or self._engine.lock.reentered):
            self._engine.lock.attempt(lambda: evicted.append(self._evict()))
        return any(evicted)

    def _evict(self) -> bool:
        if self.prefixes.evict():
            return True
        busy = {job.state for job in list(self._jobs)}
        for key in self._contexts:
            if (state := key()) is not None and state not in busy:
                state.evict()
                del self._contexts[key]
                return True
        return False
