"""Prometheus metrics. Each app has its own registry, and no label holds anything that a client wrote."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fastapi.routing import APIRoute
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class ModelMetrics(NamedTuple):
    """Those that have one model's label."""

    replies: Callable[[str], Counter]  # by finish reason
    prompt_tokens: Counter
    cached_tokens: Counter
    completion_tokens: Counter
    first_token_seconds: Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"llamacore_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"llamacore_{name}", meaning, labels, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests answered", "route", "status")
        self.request_seconds = histogram("request_seconds", "Time to a response's end", "route")
        self.queue = Gauge("llamacore_queue", "Replies that run or wait", registry=registry)
        self.loaded = Gauge("llamacore_loaded", "Whether a model is in memory", ["model"], registry=registry)
        self.loads = counter("loads", "Times that a model was loaded", "model")
        self._replies = counter("replies", "Choices that ended", "model", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens of finished prompts and embedded texts", "model")
        self._cached = counter("cached_tokens", "Those of them that needed no computing", "model")
        self._completion = counter("completion_tokens", "Tokens generated", "model")
        self._first_token = histogram("first_token_seconds", "Time to a choice's first token", "model")

    def of(self, model: str) -> ModelMetrics:
        return ModelMetrics(
            partial(self._replies.labels, model),
            self._prompt.labels(model),
            self._cached.labels(model),
            self._completion.labels(model),
            self._first_token.labels(model),
        )


class CountRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            route = scope["route"].path if isinstance(scope.get("route"), APIRoute) else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start)
