"""A response whose work lasts only as long as its client stays."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamacore.server.body import CLIENT_LEFT, Json
from llamacore.server.errors import ApiError, for_client

Answer: TypeAlias = Json | list[Json] | None

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
# ASCII only, since some clients take U+2028 and its like for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_SLICES = 256


class _Stalled(Exception):
    """The client takes no more."""


class Emit:
    """Sends server-sent events. One that has a `type` gets that as its name, and a text is sent as it is."""

    def __init__(self, scope: Scope, send: Send, stall_seconds: float) -> None:
        self.started = False
        self.failure: Callable[[ApiError], Iterable[Json]] = lambda error: [error.body(scope)]
        """The events that end a stream which fails. A route may replace it."""
        self._send, self._stall_seconds = send, stall_seconds
        self._sending = asyncio.Lock()

    async def __call__(self, *events: Json | str) -> None:
        if events:
            await self._write(events, more=True)

    async def end(self, error: ApiError | None = None) -> None:
        await self._write(self.failure(error) if error else (), more=False)

    async def _write(self, events: Iterable[Json | str], *, more: bool) -> None:
        body = "".join(map(_framed, events)).encode()
        try:
            async with self._sending:
                if not self.started:
                    self.started = True
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": [*_EVENT_HEADERS]}
                    )
                with anyio.fail_after(self._stall_seconds):
                    await self._send({"type": "http.response.body", "body": body, "more_body": more})
                await asyncio.sleep(0)  # or a burst of events would be written to a connection that is lost
        except OSError:  # which a timeout is too
            raise _Stalled from None


class Exchange(Response):
    """`work(emit)` returns the answer, or emits server-sent events and returns None."""

    def __init__(self, work: Callable[[Emit], Awaitable[Answer]], stall_seconds: float) -> None:
        super().__init__()
        self._work, self._stall_seconds = work, stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        emit = Emit(scope, send, self._stall_seconds)

        async def answer() -> None:
            if response := await self._response(scope, emit):
                emit.started = True
                await response(scope, receive, send)

        try:
            work = asyncio.ensure_future(answer())
            async with running(work, _disconnect(receive)) as tasks:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not work.cancelled():
                work.result()
            elif not emit.started:
                await Response(status_code=CLIENT_LEFT)(scope, receive, send)
        except (_Stalled, OSError):  # some ASGI servers raise when the client has left
            pass

    async def _response(self, scope: Scope, emit: Emit) -> Response | None:
        """None if it was a stream."""
        try:
            if (answer := await self._work(emit)) is not None:
                return await asyncio.to_thread(rendered, answer)
            await emit.end()
        except _Stalled:
            raise
        except Exception as error:
            if not emit.started:
                return for_client(error).response(scope)
            await emit.end(for_client(error))
        return None


@asynccontextmanager
async def running(*works: Awaitable[None]) -> AsyncIterator[Sequence[asyncio.Future[None]]]:
    """Tasks that end with the block."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _framed(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_encode(event)}\n\n"


def rendered(answer: Answer) -> Response:
    """Call it in a thread, since an answer may be large."""
    body = io.BytesIO()
    for part in _parts(answer):
        body.write(part.encode())
    return Response(body.getvalue(), media_type="application/json")


def _parts(value: Any) -> Iterator[str]:
    """The encoder holds the GIL, so lists go to it in slices, and other requests are served in between."""
    if isinstance(value, dict) and value:
        for index, (name, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_encode(name)}:"
            yield from _parts(item) if isinstance(item, list) else [_encode(item)]
        yield "}"
    elif isinstance(value, list) and value:
        step = len(value) // _SLICES + 1
        for start in range(0, len(value), step):
            yield f"{',' if start else '['}{_encode(value[start : start + step])[1:-1]}"
        yield "]"
    else:
        yield _encode(value)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
