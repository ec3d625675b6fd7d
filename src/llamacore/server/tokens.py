"""`/tokenize` and `/detokenize`, with llama.cpp's fields and defaults."""

import asyncio
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pydantic import field_validator

from llamacore.server.body import Fields, Json
from llamacore.server.exchange import Emit
from llamacore.server.service import Service, in_turn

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

    return {"tokens": await _run(service, work, len(body.content))}


async def detokenize(service: Service, body: DetokenizeBody, emit: Emit) -> Json:
    work = partial(service.model.tokenizer.decode, body.tokens, special=body.special)
    return {"content": await _run(service, work, len(body.tokens))}


async def _run(service: Service, work: Callable[[], Any], length: int) -> Any:
    return await (in_turn(service.tokenizing, work) if length > _LONG else asyncio.to_thread(work))
