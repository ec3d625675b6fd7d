"""What a route is given: the model that its request has leased, and what all requests share."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from llamacore import Model
from llamacore.server.errors import ApiError
from llamacore.server.limits import Limits
from llamacore.server.metrics import Metrics

_Result = TypeVar("_Result")


class Shared:
    """One for each app, whatever its models."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.metrics, self._queued = limits, Metrics(), 0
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


class Service:
    """A loaded model. A route must not keep it, since the model may be closed once the lease has ended."""

    def __init__(self, model: Model, name: str, defaults: Mapping[str, Any], shared: Shared) -> None:
        model.tokenizer.prepare()
        if defaults:  # a wrong one is the owner's error, and not each client's
            model.stream([{"role": "user", "content": "a"}], **defaults).close()
        self.model, self.name, self.defaults = model, name, dict(defaults)
        self.limits, self.places, self.metrics = shared.limits, shared.places, shared.metrics.of(name)
        self.tokenizing, self.embedding = shared.tokenizing, shared.embedding
        self.decoding_images = shared.decoding_images


async def in_turn(turns: anyio.CapacityLimiter, work: Callable[[], _Result]) -> _Result:
    """Run `work` in a thread. It cannot be cancelled, so it keeps its turn and its lease until it ends."""
    async with turns:
        task = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return await asyncio.shield(task)
        finally:
            await asyncio.gather(task, return_exceptions=True)
