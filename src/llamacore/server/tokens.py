"""`/tokenize` and `/detokenize`, with llama.cpp's fields and defaults."""

from functools import cache, partial
from typing import Any

from anyio import to_thread
from pydantic import field_validator

from llamacore.server.body import Fields, Json
from llamacore.server.exchange import Emit
from llamacore.server.service import Service

_LONG = 1 << 16  # characters or tokens


class TokenizeBody(Fields):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    tokens: list[Any]
    special: bool = True

    @field_validator("tokens")
    @classmethod
    def _integers(cls, tokens: list[Any]) -> list[Any]:
        """As `list[int]`, a million wrong items would make a million errors."""
        if not all(type(token) is int for token in tokens):
            raise ValueError("must be a list of integers")
        return tokens


async def tokenize(service: Service, body: TokenizeBody, emit: Emit) -> Json:
    tokenizer = service.model.tokenizer

    @cache
    def with_piece(token: int) -> Json:
        data = tokenizer.piece(token, special=True)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    def work() -> list[Any]:
        ids = tokenizer.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
        return [with_piece(token) for token in ids] if body.with_pieces else ids

    limiter = service.tokenizing if len(body.content) > _LONG else None
    return {"tokens": await to_thread.run_sync(work, limiter=limiter)}


async def detokenize(service: Service, body: DetokenizeBody, emit: Emit) -> Json:
    work = partial(service.model.tokenizer.decode, body.tokens, special=body.special)
    limiter = service.tokenizing if len(body.tokens) > _LONG else None
    return {"content": await to_thread.run_sync(work, limiter=limiter)}
