"""Runs replies for every route that generates. A route only reads its request, and spells what comes out."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

from llamacore import AsyncStream, Completion, Reasoning, Text, Token, ToolCallDelta
from llamacore.server.body import Json
from llamacore.server.exchange import running
from llamacore.server.service import Service, in_turn

Piece: TypeAlias = Text | Reasoning | ToolCallDelta


class Reply:
    """Iterates each piece with the tokens since the one before, and last None with the remaining tokens."""

    def __init__(self, service: Service, stream: AsyncStream, start: float) -> None:
        self._metrics, self._stream, self._start = service.metrics, stream, start

    @property
    def prompt_tokens(self) -> int:
        return self._stream.prompt_tokens

    @property
    def prompt_logprobs(self) -> list[Token] | None:
        """They are there by the first piece."""
        return self._stream.prompt_logprobs

    @property
    def result(self) -> Completion:
        """It is there once the piece is None."""
        return self._stream.result

    async def __aiter__(self) -> AsyncIterator[tuple[Piece | None, list[Token]]]:
        tokens: list[Token] = []
        is_first = True
        async for event in self._stream.events():
            if is_first:
                is_first = False
                self._metrics.first_token_seconds.observe(time.perf_counter() - self._start)
            if isinstance(event, Token):
                self._metrics.completion_tokens.inc()
                tokens.append(event)
            else:
                yield event, tokens
                tokens = []
        yield None, tokens

    def close(self) -> None:
        self._stream.close()
        result = self.result
        self._metrics.replies(result.finish_reason).inc()
        if result.tokens or result.prompt_logprobs or result.finish_reason == "stop":
            self._metrics.prompt_tokens.inc(result.usage.prompt_tokens)
            self._metrics.cached_tokens.inc(result.usage.cached_tokens)


Listen: TypeAlias = Callable[[int, Reply], Awaitable[None]]


async def run(
    service: Service, prompts: Sequence[Any], options: Json, *, n: int = 1, listen: Listen | None = None
) -> list[Completion]:
    """`n` replies in a row for each prompt. All are checked before any runs.

    `listen(index, reply)` is a task for each reply, which is cancelled if that leaves some of it unread.
    """
    start = time.perf_counter()
    seed = options.get("seed", getattr(options.get("sampler"), "seed", None))
    replies: list[Reply] = []
    with service.places(len(prompts) * n - 1), ExitStack() as cleanup:  # the request has one place already
        for prompt in prompts:
            for index in range(n):
                own = options if seed is None else options | {"seed": (seed + index) % 2**64}
                stream = await _stream(service, prompt, own)
                replies.append(Reply(service, stream, start))
                cleanup.callback(replies[-1].close)
        async with running(*map(listen or _drain, range(len(replies)), replies)) as tasks:
            await asyncio.gather(*tasks)
    return [reply.result for reply in replies]


async def count_tokens(service: Service, prompt: Any, options: Json) -> int:
    """The length of the prompt that `run` would make. It may be far longer than the context."""
    limiter = service.decoding_images if _has_images(prompt) else service.tokenizing
    return await in_turn(limiter, partial(service.model.count_tokens, prompt, **options))


async def _stream(service: Service, prompt: Any, options: Json) -> AsyncStream:
    begin = partial(service.model.astream, prompt, **options)
    if _has_images(prompt):
        return await in_turn(service.decoding_images, begin)
    return await asyncio.to_thread(begin)


async def _drain(index: int, reply: Reply) -> None:
    async for _ in reply:
        pass


def _has_images(prompt: Any) -> bool:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        return False
    parts = (part for each in prompt if isinstance(each.get("content"), list) for part in each["content"])
    return any(isinstance(part, dict) and part.get("type") == "image_url" for part in parts)
