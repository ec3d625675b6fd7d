"""A conversation."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from llamacore.arguments import listed
from llamacore.completion import Completion
from llamacore.context import Context
from llamacore.errors import ContextOverflowError
from llamacore.runtime.chat_window import ChatWindow, system_messages
from llamacore.runtime.loaded import KEEP, LoadedModel, generator_of
from llamacore.runtime.reading import Reading
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.sequence import common_prefix
from llamacore.stream import AsyncStream, Stream
from llamacore.text.templates.messages import Message, normalize_messages
from llamacore.text.tools import Tools


class Chat:
    """Messages, and the context that holds them, from `Model.chat`.

    A turn computes only what is new. One that fails or is cancelled leaves `messages` as it was. When the
    context is full, the model forgets the oldest whole turns, but never the system message.
    """

    def __init__(
        self,
        model: LoadedModel,
        system: str | None = None,
        *,
        messages: Sequence[Message] = (),
        tools: Tools = (),
    ) -> None:
        if not isinstance(system, str | None):
            raise TypeError(f"system must be a str, not {type(system).__name__}; pass a history as messages=")
        self._runtime = generator_of("model", model)
        self.messages: list[Any] = [] if system is None else [{"role": "system", "content": system}]
        self.messages += _copied(messages) if messages else []
        self._tools = [] if tools is None else listed("tools", tools)
        self._window = ChatWindow(self._runtime.tokenizer)
        self.context = Context(model, keep=max(self._preamble_length(), KEEP))

    def send(self, message: str | Sequence[Message], **options: Any) -> Completion:
        """Add a user's text, or some messages, and return the reply. Takes `Model.generate`'s options.

        With `continue_final_message`, the reply extends the last of the messages, which may also be the
        chat's own last one: `chat.send([], continue_final_message=True)`.
        """
        with self.stream(message, **options) as stream:
            return stream.result

    def stream(self, message: str | Sequence[Message], **options: Any) -> Stream:
        """Like `send`, but yields the reply in pieces. The turn joins `messages` when the stream ends."""
        return Stream(self._begin(message, options))

    async def asend(self, message: str | Sequence[Message], **options: Any) -> Completion:
        """`send` for asyncio."""
        return await self.astream(message, **options).finish()

    def astream(self, message: str | Sequence[Message], **options: Any) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self._begin(message, options))

    def __repr__(self) -> str:
        return f"<Chat {len(self.messages)} messages, {len(self.context)} tokens>"

    def _begin(self, message: str | Sequence[Message], options: Mapping[str, Any]) -> Reading:
        continues, history = options.get("continue_final_message") is True, list(self.messages)
        if isinstance(message, str):
            new: list[Message] = [{"role": "user", "content": message}]
        elif continues and history and isinstance(message, list | tuple) and not message:
            new = [history.pop()]
        else:
            new = _copied(message)
        state, fit = self.context._state, partial(self._window.fit, history, new)
        request = CheckedRequest(self._runtime, new, {"tools": self._tools, **options}, state, fit)
        replaced = len(self.messages) - len(history)

        def record(reply: Completion) -> None:
            if reply.finish_reason != "cancelled":
                turn = [*new[:-1], _extended(new[-1], reply.message)] if continues else [*new, reply.message]
                self.messages[len(self.messages) - replaced :] = turn

        return Reading(self._runtime, request, state, record)

    def _preamble_length(self) -> int:
        """The tokens before the first user's text, which templates with and without a system role share."""
        system, size = system_messages(self.messages), self._runtime.context_size
        encode = partial(self._runtime.tokenizer.encode_chat, tools=self._tools, limit=size)
        try:
            return common_prefix(*(encode([*system, {"role": "user", "content": text}]) for text in "ab"))
        except ContextOverflowError:
            raise ContextOverflowError(
                f"the system message leaves no room for a turn, since the context holds {size} tokens. "
                "Shorten it, or raise context_size"
            ) from None


def _extended(start: Message, rest: Message) -> dict[str, Any]:
    [start] = normalize_messages([start])
    texts = {key: (start.get(key) or "") + (rest.get(key) or "") for key in ("content", "reasoning_content")}
    return {**start, **rest} | {key: text for key, text in texts.items() if text}


def _copied(messages: Sequence[Message]) -> list[Any]:
    normalize_messages(messages)  # raises if they are malformed
    return [copy.deepcopy(dict(message)) for message in messages]
