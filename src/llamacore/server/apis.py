"""The routes that take a conversation, in each of the three APIs."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import Request, Response

from llamacore.server import chat, messages, responses
from llamacore.server.body import Fields, Json
from llamacore.server.errors import ApiError
from llamacore.server.exchange import rendered
from llamacore.server.limits import Limits
from llamacore.server.messages_request import MessagesBody
from llamacore.server.responses_request import ResponsesBody
from llamacore.server.store import Store


class Apis:
    """`posts` need a model that generates, and the `others` need none."""

    def __init__(self, limits: Limits) -> None:
        store = self._store = Store(limits.stored_bytes)
        self.posts: dict[str, tuple[type[Fields], Callable[..., Awaitable[Json | None]]]] = {
            "/v1/chat/completions": (chat.ChatBody, chat.answer),
            "/v1/responses": (ResponsesBody, partial(responses.answer, store)),
            "/v1/responses/input_tokens": (ResponsesBody, partial(responses.count_tokens, store)),
            "/v1/messages": (MessagesBody, messages.answer),
            "/v1/messages/count_tokens": (MessagesBody, messages.count_tokens),
        }
        self.others: dict[tuple[str, str], Callable[..., Awaitable[Json | Response]]] = {
            ("GET", "/v1/responses/{id}"): self._retrieve,
            ("DELETE", "/v1/responses/{id}"): self._delete,
        }

    async def _retrieve(self, id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise ApiError(
                "a stored response cannot be streamed again", "stream", code="unsupported_parameter"
            )
        return await asyncio.to_thread(lambda: rendered(self._store.get(id)))

    async def _delete(self, id: str) -> Json:
        self._store.delete(id)
        return {"id": id, "object": "response", "deleted": True}
