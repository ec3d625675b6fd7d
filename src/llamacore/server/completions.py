"""`/v1/completions`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, Field

from llamacore import ChatOptions, Completion, Text, Token
from llamacore.server.body import Json
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Emit
from llamacore.server.generation import Choice, check_count, generate
from llamacore.server.logprobs import TextLogprobs
from llamacore.server.options import MOST_ALTERNATIVES, Options
from llamacore.server.runner import Piece, Reply
from llamacore.server.service import Service

_DEFAULT_LENGTH = 16  # OpenAI's


def _prompts(value: Any) -> list[Any]:
    def is_prompt(each: Any) -> bool:
        return isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


Prompts: TypeAlias = Annotated[Any, AfterValidator(_prompts)]


def text_options(options: Json) -> Json:
    """Without those of the server's defaults that only a chat takes."""
    return {name: value for name, value in options.items() if name not in ChatOptions.__annotations__}


class TextBody(Options):
    prompt: Prompts
    suffix: str = ""
    logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None
    echo: bool = False

    def options(self, service: Service) -> Json:
        scores = self.logprobs if self.echo else None
        if scores is not None and self.suffix:
            raise ApiError("suffix cannot be combined with both echo and logprobs", "suffix")
        own = {"logprobs": self.logprobs, "prompt_logprobs": scores, "suffix": self.suffix or None}
        return {"max_tokens": _DEFAULT_LENGTH} | text_options(super().options(service)) | own


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, prompt: str | list[int], echo: str, logprobs: TextLogprobs | None) -> None:
        super().__init__(prompt)
        self._echo, self._logprobs = echo, logprobs

    def whole(self, completion: Completion) -> Json:
        return self.chunk(Text(self._echo + completion.text), completion.logprobs or [])

    def opening(self) -> Json | None:
        return self.chunk(Text(self._echo), []) if self._echo else None

    def chunk(self, piece: Piece | None, tokens: list[Token]) -> Json:
        text = piece.text if isinstance(piece, Text) else ""
        return {"text": text, "logprobs": self._logprobs and self._logprobs(tokens)}


class ScoredChoice(TextChoice):
    """`echo` with `logprobs`, which then cover the prompt too.

    They also have the token that ended the text: lm-eval asks for one token, and always drops the last entry.
    """

    _logprobs: TextLogprobs

    def whole(self, completion: Completion) -> Json:
        echo = self._echoed(completion.prompt_logprobs)
        reply = self.chunk(Text(completion.text), (completion.logprobs or []) + _ending(completion))
        logprobs = {name: values + reply["logprobs"][name] for name, values in echo["logprobs"].items()}
        return {"text": echo["text"] + reply["text"], "logprobs": logprobs}

    async def chunks(self, reply: Reply) -> AsyncIterator[tuple[Json, str | None]]:
        is_first = True
        async for piece, tokens in reply:
            if is_first:
                is_first = False
                yield await asyncio.to_thread(self._echoed, reply.prompt_logprobs), None
            if piece:
                yield self.chunk(piece, tokens), None
            else:
                yield self.chunk(None, tokens + _ending(reply.result)), reply.result.finish_reason

    def _echoed(self, tokens: list[Token] | None) -> Json:
        return {"text": self._echo, "logprobs": self._logprobs.of_prompt(tokens or [], self._echo)}


def _ending(completion: Completion) -> list[Token]:
    return [completion.end_token] if completion.end_token else []


async def answer(service: Service, body: TextBody, emit: Emit) -> Json | None:
    check_count(service, body, len(body.prompt))
    options, size = body.options(service), service.model.context_size
    tokenizer, wants_logprobs = service.model.tokenizer, body.logprobs is not None
    kind = ScoredChoice if body.echo and wants_logprobs else TextChoice
    choices = []
    for prompt in body.prompt:
        text = prompt if isinstance(prompt, str) else ""
        if not text and (body.echo or wants_logprobs) and len(prompt) <= size:  # a longer one is refused
            text = await asyncio.to_thread(tokenizer.decode, prompt or [])
        for _ in range(body.n):
            logprobs = TextLogprobs(tokenizer, len(text)) if wants_logprobs else None
            choices.append(kind(prompt, text if body.echo else "", logprobs))
    return await generate(service, body, options, choices, emit)
