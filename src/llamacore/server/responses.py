"""`/v1/responses` and `/v1/responses/input_tokens`, OpenAI's Responses API."""

import asyncio
import itertools
import time
import uuid
from typing import Any

from llamacore import Completion, Reasoning, Text, Token, ToolCallDelta
from llamacore.server import runner
from llamacore.server.blocks import Block, Writer
from llamacore.server.body import Json
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Emit
from llamacore.server.logprobs import ChatLogprobs
from llamacore.server.responses_request import ResponsesBody
from llamacore.server.service import Service
from llamacore.server.store import Store

# The prefix of an item's id, and the name of the events that carry its text.
_KINDS = {
    Text: ("msg", "output_text"),
    Reasoning: ("rs", "reasoning_text"),
    ToolCallDelta: ("fc", "function_call_arguments"),
}


class _ResponseWriter(Writer):
    def __init__(self, response: Json, logprobs: ChatLogprobs | None) -> None:
        super().__init__()
        self.response, self._spell_logprobs = response, logprobs
        self._numbers = itertools.count()
        self._item_id = ""
        self._logprobs: list[Json] = []  # of the open item

    def event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def opening(self, prompt_tokens: int) -> list[Json]:
        return [self.event(name, response=self.response) for name in ("created", "in_progress")]

    def start(self, block: Block) -> list[Json]:
        self._item_id, self._logprobs = f"{_KINDS[type(block.first)][0]}_{uuid.uuid4().hex}", []
        item = self._item(block, "in_progress")
        if "content" not in item:
            return [self.event("output_item.added", output_index=block.index, item=item)]
        return [
            self.event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self.event("content_part.added", **self._place(block), part=item["content"][0]),
        ]

    def delta(self, block: Block, text: str, tokens: list[Token]) -> Json:
        event = self.event(f"{_KINDS[type(block.first)][1]}.delta", **self._place(block), delta=text)
        if isinstance(block.first, Text):
            event["logprobs"] = self._spell_logprobs(tokens)["content"] if self._spell_logprobs else []
            self._logprobs += event["logprobs"]
        return event

    def stop(self, block: Block) -> list[Json]:
        item = self._item(block, "incomplete" if block.is_cut else "completed")
        self.response["output"].append(item)
        done, place = f"{_KINDS[type(block.first)][1]}.done", self._place(block)
        if "content" in item:
            [part] = item["content"]
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = [self.event(done, **place, **whole), self.event("content_part.done", **place, part=part)]
        else:
            events = [self.event(done, **place, name=item["name"], arguments=item["arguments"])]
        return [*events, self.event("output_item.done", output_index=block.index, item=item)]

    def failure(self, error: ApiError) -> list[Json]:
        """The API's reference puts the error's fields in the event, and its clients look under `error`."""
        fault = error.body()["error"]
        event = fault | {"type": "error", "sequence_number": next(self._numbers), "error": fault}
        failed = {"status": "failed", "error": {"code": "server_error", "message": fault["message"]}}
        return [event, self.event("failed", response=self.response | failed | {"store": False})]

    def _place(self, block: Block) -> Json:
        part = {} if isinstance(block.first, ToolCallDelta) else {"content_index": 0}
        return {"item_id": self._item_id, "output_index": block.index, **part}

    def _item(self, block: Block, status: str) -> Json:
        item, text = {"id": self._item_id, "status": status}, block.text
        match block.first:
            case Reasoning():
                content = [{"type": "reasoning_text", "text": text}]
                return {**item, "type": "reasoning", "summary": [], "content": content}
            case ToolCallDelta(id=id, name=name):
                return {**item, "type": "function_call", "call_id": id, "name": name, "arguments": text}
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}
        return {**item, "type": "message", "role": "assistant", "content": [part]}


async def answer(store: Store, service: Service, body: ResponsesBody, emit: Emit) -> Json | None:
    items, messages, options = await _prompt(store, service, body)
    logprobs = None if options.get("logprobs") is None else ChatLogprobs(service.model.tokenizer)
    writer = _ResponseWriter(_begun(service, body, options), logprobs)
    emit.failure = writer.failure
    result = await writer.write(service, messages, options, emit if body.stream else None)
    response = writer.response | _ending(result, writer.reasoning_tokens)
    if body.store:  # before the client learns that it has ended
        response["store"] = await asyncio.to_thread(store.save, response, items)
    if not body.stream:
        return response
    await emit(writer.event(response["status"], response=response))
    return None


async def count_tokens(store: Store, service: Service, body: ResponsesBody, emit: Emit) -> Json:
    _, messages, options = await _prompt(store, service, body)
    count = await runner.count_tokens(service, messages, options)
    return {"object": "response.input_tokens", "input_tokens": count}


async def _prompt(store: Store, service: Service, body: ResponsesBody) -> tuple[list[Json], list[Json], Json]:
    """The request's own items without references, the whole conversation, and the options."""

    def translate() -> tuple[list[Json], list[Json], Json]:
        history, items = store.expand(body.previous_response_id, body.input)
        chat = body.chat(history, items)
        return items, chat.messages, chat.options(service)

    items, messages, options = await asyncio.to_thread(translate)
    if body.truncation == "auto":
        messages = await _truncated(service, messages, options)
    return items, messages, options


async def _truncated(service: Service, messages: list[Json], options: Json) -> list[Json]:
    """Without as many of its oldest turns as leave a quarter of the context for the reply."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def without(turns: int) -> list[Json]:
        start = starts[turns] if turns else 0
        return [m for m in messages[:start] if m["role"] in ("system", "developer")] + messages[start:]

    size = service.model.context_size
    room = size - min(options.get("max_tokens") or size, size // 4)
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2 if low else 0  # most conversations fit as they are
        fits = await runner.count_tokens(service, without(middle), options) <= room
        low, high = (low, middle) if fits else (middle + 1, high)
    return without(low)


def _begun(service: Service, body: ResponsesBody, options: Json) -> Json:
    repeated = ("instructions", "previous_response_id", "store", "truncation", "tools", "top_logprobs")
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "metadata": body.metadata or {},
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": options.get("parallel_tool_calls", body.parallel_tool_calls) is not False,
        "max_output_tokens": options.get("max_tokens"),
        "temperature": options.get("temperature"),
        "top_p": options.get("top_p"),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": body.text.format or {"type": "text"}},
    } | {name: getattr(body, name) for name in repeated}


def _ending(result: Completion, reasoning_tokens: int) -> Json:
    counts = result.usage
    usage = {
        "input_tokens": counts.prompt_tokens,
        "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": counts.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
    }
    if result.finish_reason == "length":
        return {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": usage}
    return {"status": "completed", "completed_at": int(time.time()), "usage": usage}
