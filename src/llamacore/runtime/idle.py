"""KV pages that no job is using, and the order in which they give way when memory is short."""

import weakref
from collections.abc import Callable, Collection

from llamacore.errors import OutOfMemoryError
from llamacore.runtime.engine import Engine
from llamacore.runtime.jobs import Job
from llamacore.runtime.prefixes import PrefixCache
from llamacore.runtime.sequence import SequenceState


class IdlePages:
    """The prefix cache's pages go first, then those of idle contexts, which keep their tokens.

    Every method needs the engine lock.
    """

    def __init__(self, engine: Engine, *, has_own_budget: bool) -> None:
        self.prefixes = PrefixCache(modest=not has_own_budget)
        self._engine = engine
        # Least recently used first. A weak set would run callbacks, in which Python discards an interrupt.
        self._contexts: dict[weakref.ref[SequenceState], None] = {}

    def add_context(self, state: SequenceState) -> None:
        key = weakref.ref(state)
        if key not in self._contexts and len(self._contexts).bit_count() == 1:
            self._contexts = {each: None for each in self._contexts if each() is not None}
        self._contexts.pop(key, None)
        self._contexts[key] = None

    def make_room(
        self, allocate: Callable[[], object], jobs: Collection[Job] | None = None
    ) -> OutOfMemoryError | None:
        """Call `allocate`, and evict while it fails. Returns the last error if nothing is left to evict.

        Without `jobs`, only prefixes give way. With them, so do all contexts but theirs.
        """
        while True:
            try:
                allocate()
                return None
            except OutOfMemoryError as error:
                if not (
                    self.prefixes.evict() if jobs is None else self._evict(jobs) or self.evict_elsewhere()
                ):
                    return error.with_traceback(None)

    def evict_elsewhere(self) -> bool:
        return False

    def _evict(self, jobs: Collection[Job]) -> bool:
        if self.prefixes.evict():
            return True
        busy = {job.state for job in jobs}
        for key in self._contexts:
            if (state := key()) is not None and state not in busy:
                state.evict()
                del self._contexts[key]
                return True
        return False
