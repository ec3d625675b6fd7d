"""A conversation."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

from llamacore.arguments import listed, switch, unboxed, user_path
from llamacore.completion import Completion
from llamacore.context import Context
from llamacore.errors import ContextOverflowError
from llamacore.formats.atomic import check_target, replacing
from llamacore.images.decoding import ImageSource, Still, is_data_url
from llamacore.runtime.chat_window import ChatWindow, system_messages
from llamacore.runtime.image_encoder import check_count
from llamacore.runtime.loaded import KEEP, LoadedModel, generator_of
from llamacore.runtime.options import GenerateOptions, Unpack
from llamacore.runtime.reading import Reading
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.sequence import common_prefix
from llamacore.stream import AsyncStream, Stream
from llamacore.text.guard import guarded
from llamacore.text.templates.messages import Message, dicts, normalize_messages, replace_images
from llamacore.text.tools import Tools

Images: TypeAlias = "Iterable[ImageSource] | None"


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
        self.messages += _copied(messages) if unboxed(messages) else []
        self._tools = [] if tools is None else listed("tools", tools)
        self._window = ChatWindow(self._runtime.tokenizer)
        self.context = Context(model, keep=max(self._preamble_length(), KEEP))

    def send(
        self, message: str | Sequence[Message], *, images: Images = None, **options: Unpack[GenerateOptions]
    ) -> Completion:
        """Add a user's text, or some messages, and return the reply. Takes `Model.generate`'s options.

        `images` come before the text. Each is a PIL image, a path, bytes, an array or a `data:` URL.

        With `continue_final_message`, the reply extends the last of the messages, which may also be the
        chat's own last one: `chat.send([], continue_final_message=True)`.
        """
        with self.stream(message, images=images, **options) as stream:
            return stream.result

    def stream(
        self, message: str | Sequence[Message], *, images: Images = None, **options: Unpack[GenerateOptions]
    ) -> Stream:
        """Like `send`, but yields the reply in pieces. The turn joins `messages` when the stream ends."""
        return Stream(self._begin(message, images, options))

    async def asend(
        self, message: str | Sequence[Message], *, images: Images = None, **options: Unpack[GenerateOptions]
    ) -> Completion:
        """`send` for asyncio."""
        return await self.astream(message, images=images, **options).finish()

    def astream(
        self, message: str | Sequence[Message], *, images: Images = None, **options: Unpack[GenerateOptions]
    ) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self._begin(message, images, options))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `messages` as JSON, or their texts as Markdown if the name ends in `.md`.

        The file appears whole or not at all.
        """
        target = user_path(path)
        check_target(target, *self._runtime.input_files, *self._runtime.images.files)
        if target.suffix.lower() == ".md":
            text = "\n\n".join(map(_markdown, self.messages))
        else:
            text = json.dumps(self.messages, ensure_ascii=False, indent=2)
        data = f"{text}\n".encode(errors="backslashreplace")
        with replacing(target, len(data)) as file:
            file.write_bytes(data)

    def __repr__(self) -> str:
        return f"<Chat {len(self.messages)} messages, {len(self.context)} tokens>"

    def __deepcopy__(self, _: object = None) -> Chat:
        """An independent conversation with the same model and tools."""
        twin = Chat.__new__(Chat)
        vars(twin).update(vars(self), _window=copy.copy(self._window))
        twin.messages, twin.context = copy.deepcopy(self.messages), self.context.fork()
        return twin

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Chat cannot be pickled; store its messages, and go on with model.chat(messages=...)"
        )

    def _begin(self, message: str | Sequence[Message], images: Images, options: Mapping[str, Any]) -> Reading:
        continues = switch("continue_final_message", options.get("continue_final_message"))
        history: list[Message] = list(dicts(self.messages, "chat.messages"))  # which the user may have edited
        if images is not None and (images := _listed_images(images)):
            if not isinstance(message, str):
                raise TypeError("images go with a text; in messages, give them as parts of the content")
            check_count(len(images))
            parts = [{"type": "image", "image": _kept(each, f"images[{i}]")} for i, each in enumerate(images)]
            new = _copied([{"role": "user", "content": [*parts, {"type": "text", "text": message}]}])
        elif isinstance(message, str):
            new = [{"role": "user", "content": message}]
        elif continues and history and isinstance(message, list | tuple) and not message:
            new = [history.pop()]
        else:
            new = _copied(message)
        attach = partial(self._runtime.images.attach, salt=options.get("cache_salt"))
        state, fit = (
            self.context._state,
            partial(self._window.fit, attach(history, limited=False), attach(new)),
        )
        request = CheckedRequest(self._runtime, new, {"tools": self._tools, **options}, state, fit)
        replaced = len(self.messages) - len(history)

        def record(reply: Completion) -> None:
            if reply.finish_reason != "cancelled":
                turn = [*new[:-1], _extended(new[-1], reply.message)] if continues else [*new, reply.message]
                self.messages[len(self.messages) - replaced :] = turn

        return Reading(self._runtime, request, state, record)

    def _preamble_length(self) -> int:
        """The tokens before the first user's text, which templates with and without a system role share."""
        system, size = self._runtime.images.attach(system_messages(self.messages)), self._runtime.context_size
        encode = partial(self._runtime.tokenizer.encode_chat, tools=self._tools, limit=size)
        try:
            return common_prefix(*(encode([*system, {"role": "user", "content": text}]) for text in "ab"))
        except ContextOverflowError:
            raise ContextOverflowError(
                f"the system message leaves no room for a turn, since the context holds {size} tokens. "
                "Shorten it, or raise context_size"
            ) from None


def _extended(start: Message, rest: Message) -> dict[str, Any]:
    images: list[Any] = []
    [plain] = normalize_messages([start], images)
    if images:
        return {
            **start,
            **rest,
            "content": [*start["content"], {"type": "text", "text": rest["content"] or ""}],
        }
    start = plain
    texts = {key: (start.get(key) or "") + (rest.get(key) or "") for key in ("content", "reasoning_content")}
    return {**start, **rest} | {key: text for key, text in texts.items() if text}


def _markdown(message: Message) -> str:
    if not isinstance(content := message.get("content") or "", str):
        content = "\n\n".join(part.get("text", "*(an image)*") for part in content)
    return f"## {message['role'].capitalize()}\n\n{content}"


def _copied(messages: Sequence[Message]) -> list[Any]:
    normalize_messages(messages := unboxed(messages))  # raises if they are malformed
    return [copy.deepcopy(dict(message)) for message in replace_images(messages, _kept)]


def _listed_images(images: Any) -> list[Any]:
    if getattr(images, "ndim", 4) != 4:  # one image's rows could pass for images
        raise TypeError("images must be a list of them, not one array")
    return listed("images", images)


@guarded
def _kept(image: Any, name: str) -> str:
    """As a URL, so that the history is JSON, and stays as it is when a file or an array changes."""
    return str(image) if is_data_url(image) else Still(image, name).data_url()
