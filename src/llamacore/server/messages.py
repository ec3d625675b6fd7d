"""`/v1/messages` and `/v1/messages/count_tokens`, Anthropic's Messages API."""

import asyncio
import uuid
from contextlib import suppress

from pydantic_core import from_json, to_json

from llamacore import Completion, Reasoning, Text, Token, ToolCallDelta
from llamacore.server import runner
from llamacore.server.blocks import Block, Writer
from llamacore.server.body import Json
from llamacore.server.exchange import Emit
from llamacore.server.messages_request import MessagesBody
from llamacore.server.service import Service

_SIGNATURE = "unsigned"  # nothing checks it, but clients send back only reasoning that has one
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCallDelta: ("input_json_delta", "partial_json"),
}


class _MessageWriter(Writer):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def opening(self, prompt_tokens: int) -> list[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self.message | {"usage": usage}}]

    def start(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}]

    def delta(self, block: Block, text: str, tokens: list[Token]) -> Json:
        kind, key = _DELTAS[type(block.first)]
        return _delta(block, {"type": kind, key: text})

    def stop(self, block: Block) -> list[Json]:
        self.message["content"].append(_content(block, _SIGNATURE))
        signed = [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE})]
        end = {"type": "content_block_stop", "index": block.index}
        return [*signed, end] if isinstance(block.first, Reasoning) else [end]


async def answer(service: Service, body: MessagesBody, emit: Emit) -> Json | None:
    messages, options = await asyncio.to_thread(_prompt, service, body)
    writer = _MessageWriter(service.name)
    result = await writer.write(service, messages, options, emit if body.stream else None)
    ending = {"stop_reason": _stop_reason(result, options), "stop_sequence": result.stop_string}
    usage = {
        "input_tokens": result.usage.prompt_tokens - result.usage.cached_tokens,
        "cache_read_input_tokens": result.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": result.usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": writer.reasoning_tokens},
    }
    if not body.stream:
        return writer.message | ending | {"usage": usage}
    await emit({"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"})
    return None


async def count_tokens(service: Service, body: MessagesBody, emit: Emit) -> Json:
    messages, options = await asyncio.to_thread(_prompt, service, body)
    return {"input_tokens": await runner.count_tokens(service, messages, options)}


def _prompt(service: Service, body: MessagesBody) -> tuple[list[Json], Json]:
    chat = body.chat()
    return chat.messages, chat.options(service)


def _content(block: Block, signature: str) -> Json:
    match block.first:
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        case ToolCallDelta(id=id, name=name):
            arguments = {}
            with suppress(ValueError):  # a call that was cut short has the arguments that are complete
                arguments = from_json(block.text, allow_partial=True)
            arguments = from_json(to_json(arguments, inf_nan_mode="null"))  # 1e999 has been read as infinity
            return {"type": "tool_use", "id": id, "name": name, "input": arguments}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _stop_reason(result: Completion, options: Json) -> str:
    if result.finish_reason == "length":
        is_at_limit = result.usage.completion_tokens == options.get("max_tokens")
        return "max_tokens" if is_at_limit else "model_context_window_exceeded"
    if result.stop_string:
        return "stop_sequence"
    return "tool_use" if result.finish_reason == "tool_calls" else "end_turn"
