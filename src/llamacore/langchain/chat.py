"""LangChain's chat model."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from llamacore import AsyncStream, Completion, ContextOverflowError, Model, Reasoning, Text
from llamacore.langchain import structured
from llamacore.langchain.messages import last_chunk, piece_chunk, to_prompt
from llamacore.langchain.opening import Source, opened

_Result = TypeVar("_Result")
_METHODS = ("json_schema", "function_calling", "json_mode")


class PromptTooLongError(ContextOverflowError, exceptions.ContextOverflowError):
    """Of both libraries' kinds, since LangChain's middleware shortens a conversation when it sees its own."""


class ChatLlamacore(BaseChatModel):
    """`model` is a `Model` or its source. Beside LangChain's own arguments, it takes those of `Model` and the
    options of `Model.generate`. A call's options override these.
    """

    model: Model
    model_name: str
    """The name in replies and traces."""
    temperature: float | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    """The options that are not fields."""
    streaming: bool = False

    def __init__(self, model: Source, **arguments: Any) -> None:
        fields = {name: arguments.pop(name) for name in type(self).model_fields if name in arguments}
        loaded, options = opened(model, arguments)
        profile = {
            "max_input_tokens": loaded.context_size,
            "image_inputs": loaded.takes_images,
            "tool_calling": True,
            "tool_choice": True,
            "structured_output": True,
        }
        name = loaded.path.stem if isinstance(model, Model) else os.fspath(model)
        fields.setdefault("model_name", name)
        fields.setdefault("profile", profile)
        fields.update(model=loaded, options=fields.get("options", {}) | options)
        super().__init__(**fields)
        hello = [{"role": "user", "content": "a"}]
        self._start(loaded.count_tokens, hello, None, {})  # a wrong option fails here, and not in a chain

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **options: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`tool_choice` is "auto", "none", a tool's name, or "any", "required" or True for some tool."""
        if tools:
            options["tools"] = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        if tool_choice in ("any", True):
            tool_choice = "required"
        if tool_choice not in (None, False, "auto"):
            options["tool_choice"] = tool_choice
        return self.bind(**options)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **options: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """The reply is held to the schema while it is sampled, whatever `method` and `strict` say.

        "json_schema" also shows the schema in the system message, "function_calling" shows it as a tool, and
        "json_mode" leaves the prompt as it is. Only the last may go without a schema.
        """
        if method not in _METHODS:
            raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
        if schema is None and method != "json_mode":
            raise ValueError(f"the method {method!r} needs a schema")
        shape = {"type": "object"} if schema is None else structured.json_schema(schema)
        options["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema or shape}
        if method == "function_calling":
            llm = self.bind_tools([schema or shape], tool_choice=True, parallel_tool_calls=False, **options)
        else:
            if method == "json_schema":
                options["response_format"] = {"type": "json_schema", "json_schema": {"schema": shape}}
            # The library narrows a class's schema until every reply validates.
            llm = self.bind(schema=schema if structured.is_pydantic(schema) else shape, **options)
        parser = structured.parser_for(schema)
        return llm | (parser.with_raw if include_raw else parser)

    def get_token_ids(self, text: str) -> list[int]:
        return self.model.tokenizer.encode(text, add_special=False, parse_special=False)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        options = {"tools": [convert_to_openai_tool(tool) for tool in tools]} if tools else {}
        return self._start(self.model.count_tokens, to_prompt(messages), None, options) if messages else 0

    # LangChain itself tells its callbacks of each chunk, so `run_manager` is not needed.

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **options: Any,
    ) -> ChatResult:
        return self._whole(self._start(self.model.generate, to_prompt(messages), stop, options))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **options: Any,
    ) -> ChatResult:
        async with await self._astart(messages, stop, options) as stream:
            return self._whole(await stream.finish())

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **options: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with self._start(self.model.stream, to_prompt(messages), stop, options) as stream:
            yield from (
                piece_chunk(event) for event in stream.events() if isinstance(event, Text | Reasoning)
            )
            yield last_chunk(stream.result, self.model_name)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **options: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        async with await self._astart(messages, stop, options) as stream:
            async for event in stream.events():
                if isinstance(event, Text | Reasoning):
                    yield piece_chunk(event)
            yield last_chunk(stream.result, self.model_name)

    async def _astart(
        self, messages: list[BaseMessage], stop: list[str] | None, options: dict[str, Any]
    ) -> AsyncStream:
        """In a thread, since it tokenizes, decodes images and compiles constraints."""
        return await asyncio.to_thread(self._start, self.model.astream, to_prompt(messages), stop, options)

    def _start(
        self,
        call: Callable[..., _Result],
        prompt: list[dict[str, Any]],
        stop: list[str] | None,
        options: dict[str, Any],
    ) -> _Result:
        options = self._defaults() | options | ({} if stop is None else {"stop": stop})
        options.pop("stream", None)  # which LangChain has acted on
        if (schema := structured.demanded_schema(options.pop("response_format", None))) is not None:
            options.setdefault("schema", schema)
            demand = f"Answer in JSON that follows this schema: {json.dumps(schema, ensure_ascii=False)}"
            place = next((i for i, each in enumerate(prompt) if each["role"] != "system"), len(prompt))
            prompt = [*prompt[:place], {"role": "system", "content": demand}, *prompt[place:]]
        try:
            return call(prompt, **options)
        except ContextOverflowError as error:
            raise PromptTooLongError(str(error)) from None

    def _defaults(self) -> dict[str, Any]:
        fields = {"temperature": self.temperature, "max_tokens": self.max_tokens, "stop": self.stop}
        return self.options | {name: value for name, value in fields.items() if value is not None}

    def _whole(self, result: Completion) -> ChatResult:
        pieces: list[Text | Reasoning] = [Reasoning(result.reasoning)] if result.reasoning else []
        chunks = [*map(piece_chunk, [*pieces, Text(result.text)]), last_chunk(result, self.model_name)]
        return generate_from_stream(iter(chunks))

    @property
    def _llm_type(self) -> str:
        return "llamacore"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """Also the key of LangChain's cache of replies."""
        return {"model_name": self.model_name, "path": str(self.model.path), **self._defaults()}
