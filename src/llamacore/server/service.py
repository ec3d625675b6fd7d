"""What the requests to one app share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from llamacore import Model
from llamacore.server.errors import ApiError
from llamacore.server.limits import Limits
from llamacore.server.metrics import Metrics

_T = TypeVar("_T")


class Service:
    def __init__(self, model: Model, name: str, limits: Limits, defaults: Mapping[str, Any]) -> None:
        self.model, self.name, self.limits, self.defaults = model, name, limits, dict(defaults)
        self.metrics = Metrics()
        self._long_work = anyio.CapacityLimiter(1)
        self._queued = 0

    async def in_thread(self, work: Callable[[], _T], *, is_long: bool) -> _T:
        """Long work takes turns at one thread, so that it neither multiplies memory nor holds up short work.

        The threads end with the event loop.
        """
        return await anyio.to_thread.run_sync(work, limiter=self._long_work if is_long else None)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue. The model itself decides which of their holders run."""
        if self._queued + count > self.limits.queue:
            raise ApiError(
                f"the queue is full: its limit is {self.limits.queue} replies. Try again shortly",
                status=429,
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self._queued += count
        self.metrics.queue.inc(count)
        try:
            yield
        finally:
            self._queued -= count
            self.metrics.queue.dec(count)
