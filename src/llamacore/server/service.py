"""What the requests to one app share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio

from llamacore import Model
from llamacore.server.errors import ApiError
from llamacore.server.limits import Limits
from llamacore.server.metrics import Metrics


class Service:
    def __init__(self, model: Model, name: str, limits: Limits, defaults: Mapping[str, Any]) -> None:
        self.model, self.name, self.limits, self.defaults = model, name, limits, dict(defaults)
        self.body_bytes = limits.body_bytes or (64 << 20 if model.takes_images else 4 << 20)
        self.metrics = Metrics()
        self._queued = 0
        # Each kind of long work takes turns at one thread, so that it does not multiply memory.
        self.tokenizing, self.embedding = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)
        self.decoding_images = anyio.CapacityLimiter(1)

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
