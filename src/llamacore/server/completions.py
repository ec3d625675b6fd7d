"""`/v1/completions`."""

import asyncio
from typing import Annotated, Any

from pydantic import Field, field_validator

from llamacore import Completion, Text, Token
from llamacore.server.body import Json
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Emit
from llamacore.server.generation import Choice, check_count, generate
from llamacore.server.logprobs import TextLogprobs
from llamacore.server.options import MOST_ALTERNATIVES, Options
from llamacore.server.runner import Piece
from llamacore.server.service import Service

_DEFAULT_LENGTH = 16  # OpenAI's
# The server's defaults that mean nothing for a text.
_FOR_CHATS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "thinking",
    "reasoning_budget",
    "template_variables",
)


class TextBody(Options):
    prompt: Any
    suffix: str = ""
    logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None
    echo: bool = False

    @field_validator("prompt")
    @classmethod
    def _as_list(cls, prompt: Any) -> list[Any]:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")

    def options(self, service: Service) -> Json:
        if self.echo and self.logprobs is not None:
            raise ApiError(
                "echo is not supported together with logprobs", "echo", code="unsupported_parameter"
            )
        own = {"logprobs": self.logprobs, "suffix": self.suffix or None}
        shared = {name: value for name, value in super().options(service).items() if name not in _FOR_CHATS}
        return {"max_tokens": _DEFAULT_LENGTH} | shared | own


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


async def answer(service: Service, body: TextBody, emit: Emit) -> Json | None:
    check_count(service, body, len(body.prompt))
    options, size = body.options(service), service.model.context_size
    tokenizer, wants_logprobs = service.model.tokenizer, body.logprobs is not None
    choices = []
    for prompt in body.prompt:
        text = prompt if isinstance(prompt, str) else ""
        if not text and (body.echo or wants_logprobs) and len(prompt) <= size:  # a longer one is refused
            text = await asyncio.to_thread(tokenizer.decode, prompt or [])
        for _ in range(body.n):
            logprobs = TextLogprobs(tokenizer, len(text)) if wants_logprobs else None
            choices.append(TextChoice(prompt, text if body.echo else "", logprobs))
    return await generate(service, body, options, choices, emit)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})
