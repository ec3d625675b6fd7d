"""A conversation."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llamacore.completion import Completion
from llamacore.context import KEEP, Context
from llamacore.errors import ContextOverflowError
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.state import common_prefix
from llamacore.stream import AsyncStream, Stream
from llamacore.text.replies.tools import Tools, definitions
from llamacore.text.templates.messages import Message, normalize_messages

if TYPE_CHECKING:
    from llamacore.model import Model


class Chat:
    """Messages, and the context that holds them, from `Model.chat`.

    A turn computes only what is new. One that fails or is cancelled leaves `messages` as it was.
    When the context is full, the oldest turns are forgotten and the system message stays.
    """

    def __init__(
        self, model: Model, system: str | None = None, *, messages: Sequence[Message] = (), tools: Tools = ()
    ) -> None:
        if not isinstance(system, str | None):
            raise TypeError(f"system must be a str, not {type(system).__name__}; pass a history as messages=")
        model._check_generates()
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.messages += _copied(messages) if messages else []
        self._model, self._tools = model, definitions(tools)
        keep = self._preamble_length()
        if keep >= model.context_size:
            raise ContextOverflowError(
                f"the system message takes {keep} tokens, and the context holds {model.context_size}. "
                "Shorten it, or raise context_size"
            )
        self.context = Context(model, keep=max(keep, KEEP))

    def send(self, message: str | Sequence[Message], **options: Any) -> Completion:
        """Add a user's text, or some messages, and return the reply. Takes `Model.generate`'s options."""
        with self.stream(message, **options) as stream:
            return stream.result

    def stream(self, message: str | Sequence[Message], **options: Any) -> Stream:
        """Like `send`, but yields the reply in pieces. The turn joins `messages` when the stream ends."""
        new = [{"role": "user", "content": message}] if isinstance(message, str) else _copied(message)
        request = CheckedRequest(self._model, self.messages + new, {"tools": self._tools} | options)
        self._check_fits(len(request.prompt))

        def record(reply: Completion) -> None:
            if reply.finish_reason != "cancelled":
                self.messages += [*new, reply.message]

        return Stream(self._model, self.context._state, request, record)

    async def asend(self, message: str | Sequence[Message], **options: Any) -> Completion:
        """`send` for asyncio."""
        return await self.astream(message, **options).finish()

    def astream(self, message: str | Sequence[Message], **options: Any) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self.stream(message, **options))

    def __repr__(self) -> str:
        return f"<Chat {len(self.messages)} messages, {len(self.context)} tokens>"

    def _preamble_length(self) -> int:
        """The tokens before the first user's text, which templates with and without a system role share."""
        system = [message for message in self.messages[:1] if message["role"] in ("system", "developer")]
        encode = self._model.tokenizer.encode_chat
        return common_prefix(
            *(encode([*system, {"role": "user", "content": text}], tools=self._tools) for text in "ab")
        )

    def _check_fits(self, length: int) -> None:
        """Earlier turns may be forgotten, but not the start of this one."""
        size = self.context.size
        if length > size and any(message["role"] == "user" for message in self.messages):
            history = self._model.tokenizer.encode_chat(
                self.messages, tools=self._tools, add_generation_prompt=False
            )
            length -= len(history) - self.context._state.shape.keep
        if length > size:
            raise ContextOverflowError(
                f"this turn needs {length} tokens with the system message, and the context holds {size}. "
                "Shorten it, or raise context_size"
            )


def _copied(messages: Sequence[Message]) -> list[dict[str, Any]]:
    normalize_messages(messages)  # raises if they are malformed
    return [copy.deepcopy(dict(message)) for message in messages]
