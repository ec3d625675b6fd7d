"""A response whose work lasts only as long as its client stays."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeAlias

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamacore.server.body import CLIENT_LEFT, Json
from llamacore.server.errors import for_client

Emit: TypeAlias = Callable[[Json], Awaitable[None]]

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


class Exchange(Response):
    """`work(emit)` returns the answer, or emits server-sent events and returns None."""

    def __init__(self, work: Callable[[Emit], Awaitable[Json | None]], stall_seconds: float) -> None:
        super().__init__()
        self._work, self._stall_seconds = work, stall_seconds
        self._started = False
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            work = asyncio.ensure_future(self._answer(scope, receive))
            async with running(work, _disconnect(receive)) as tasks:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not work.cancelled():
                work.result()
            elif not self._started:
                await Response(status_code=CLIENT_LEFT)(scope, receive, send)
        except (_Stalled, OSError):  # some ASGI servers raise when the client has left
            pass

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        try:
            if (answer := await self._work(self._emit)) is None:
                await self._write("[DONE]", more=False)
                return
            response = Response(await asyncio.to_thread(_render, answer), media_type="application/json")
        except _Stalled:
            raise
        except Exception as error:
            if self._started:
                await self._write(_encode(for_client(error).body()), more=False)
                return
            response = for_client(error).response()
        self._started = True
        await response(scope, receive, self._send)

    async def _emit(self, event: Json) -> None:
        await self._write(_encode(event), more=True)

    async def _write(self, data: str, *, more: bool) -> None:
        message = {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more}
        try:
            async with self._sending:
                if not self._started:
                    self._started = True
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": [*_EVENT_HEADERS]}
                    )
                with anyio.fail_after(self._stall_seconds):
                    await self._send(message)
                await asyncio.sleep(0)  # or a burst of events would be written to a connection that is lost
        except OSError:  # which a timeout is too
            raise _Stalled from None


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


def _render(answer: Json) -> bytes:
    """The encoder holds the GIL, so lists go to it in slices, and other requests are served in between."""
    body = io.BytesIO()
    for index, (name, value) in enumerate(answer.items()):
        body.write(f"{',' if index else '{'}{_encode(name)}:".encode())
        if not (isinstance(value, list) and value):
            body.write(_encode(value).encode())
            continue
        step = len(value) // _SLICES + 1
        for start in range(0, len(value), step):
            body.write(f"{',' if start else '['}{_encode(value[start : start + step])[1:-1]}".encode())
        body.write(b"]")
    body.write(b"}")
    return body.getvalue()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
