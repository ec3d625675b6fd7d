"""What OpenAI's chat and text completions share: a list of choices, whole or in chunks."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from llamacore import Completion, Token
from llamacore.server.body import Json
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Emit
from llamacore.server.options import Options
from llamacore.server.runner import Piece, Reply, run
from llamacore.server.service import Service


class Choice(ABC):
    """One reply to one prompt, and how its route spells it."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, prompt: Any) -> None:
        self.prompt = prompt

    @abstractmethod
    def whole(self, completion: Completion) -> Json: ...

    @abstractmethod
    def opening(self) -> Json | None:
        """The chunk that comes before any token."""

    @abstractmethod
    def chunk(self, piece: Piece | None, tokens: list[Token]) -> Json:
        """With the tokens since the chunk before. The last chunk has no piece."""

    async def chunks(self, reply: Reply) -> AsyncIterator[tuple[Json, str | None]]:
        """Each with its finish reason."""
        if opening := self.opening():
            yield opening, None
        async for piece, tokens in reply:
            yield self.chunk(piece, tokens), None if piece else reply.result.finish_reason


def check_count(service: Service, body: Options, prompts: int) -> None:
    limits = service.limits
    if body.n > limits.n:
        raise ApiError(f"n is {body.n}, and the limit is {limits.n}", "n")
    if (count := prompts * body.n) > limits.queue:
        param = "n" if prompts == 1 else "prompt"
        raise ApiError(f"{param} asks for {count} replies, and the queue's limit is {limits.queue}", param)


async def generate(
    service: Service, body: Options, options: Json, choices: Sequence[Choice], emit: Emit
) -> Json | None:
    """`choices` has `body.n` in a row for each prompt."""
    kind = choices[0]
    head = {
        "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
        "object": kind.chunk_object if body.stream else kind.whole_object,
        "created": int(time.time()),
        "model": service.name,
    }
    chunk_head = head | ({"usage": None} if body.stream_options.include_usage else {})

    async def listen(index: int, reply: Reply) -> None:
        async for chunk, reason in choices[index].chunks(reply):
            await emit(chunk_head | {"choices": [{"index": index, **chunk, "finish_reason": reason}]})

    prompts = [choice.prompt for choice in choices[:: body.n]]
    results = await run(service, prompts, options, n=body.n, listen=listen if body.stream else None)
    if not body.stream:
        wholes = await asyncio.to_thread(_wholes, choices, results)
        return head | {"choices": wholes} | _totals(results, body.n)
    if body.stream_options.include_usage:
        await emit(head | {"choices": []} | _totals(results, body.n))
    await emit("[DONE]")
    return None


def _wholes(choices: Sequence[Choice], results: list[Completion]) -> list[Json]:
    return [
        {"index": index, **choice.whole(result), "finish_reason": result.finish_reason}
        for index, (choice, result) in enumerate(zip(choices, results, strict=True))
    ]


def _totals(results: list[Completion], n: int) -> Json:
    """A prompt counts once, whatever `n`. The timings are the first choice's, under llama.cpp's names."""
    prompt = sum(result.usage.prompt_tokens for result in results[::n])
    completion = sum(result.usage.completion_tokens for result in results)
    cached = sum(
        min(each.usage.cached_tokens for each in results[i : i + n]) for i in range(0, len(results), n)
    )
    timings = results[0].timings
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "dropped_tokens": sum(result.usage.dropped_tokens for result in results),
        },
        "timings": {
            "prompt_ms": 1000 * timings.prompt_seconds,
            "prompt_per_second": timings.prompt_tokens_per_second,
            "predicted_ms": 1000 * timings.generation_seconds,
            "predicted_per_second": timings.generation_tokens_per_second,
        },
    }
