"""Translates LangChain's messages into the library's, and its replies back."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk

from llamacore import Completion, Reasoning, Text

# These repeat the message's `tool_calls`, or hold what only another provider can read.
_UNSEEN_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "function_call", "redacted_thinking")


def to_prompt(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    prompt = []
    for message in messages:
        for each in convert_to_openai_messages([message]):
            if isinstance(each["content"], list):
                each["content"] = [part for part in each["content"] if part.get("type") not in _UNSEEN_BLOCKS]
            if reasoning := message.additional_kwargs.get("reasoning_content"):
                each["reasoning_content"] = reasoning
            prompt.append(each)
    return prompt


def piece_chunk(piece: Text | Reasoning) -> ChatGenerationChunk:
    if isinstance(piece, Text):
        return ChatGenerationChunk(message=AIMessageChunk(content=piece.text))
    return ChatGenerationChunk(
        message=AIMessageChunk(content="", additional_kwargs={"reasoning_content": piece.text})
    )


def last_chunk(result: Completion, model_name: str) -> ChatGenerationChunk:
    """All but the text and the reasoning.

    LangChain closes any JSON that is left open, and would run a call that was cut short. So calls come whole,
    and one that was cut is spelled so that it lands in `invalid_tool_calls`.
    """
    calls = [
        tool_call_chunk(
            name=call.name,
            args=f"{'cut short: ' if call.arguments is None else ''}{call.arguments_json}",
            id=call.id,
            index=index,
        )
        for index, call in enumerate(result.tool_calls)
    ]
    metadata: dict[str, Any] = {
        "model_provider": "llamacore",
        "model_name": model_name,
        "finish_reason": result.finish_reason,
        "seed": result.seed,
    }
    for name in ("logprobs", "prompt_logprobs"):
        if (tokens := getattr(result, name)) is not None:
            metadata[name] = [token and asdict(token) for token in tokens]
    usage = result.usage
    message = AIMessageChunk(
        content="",
        tool_call_chunks=calls,
        response_metadata=metadata,
        usage_metadata={
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "input_token_details": {"cache_read": usage.cached_tokens},
        },
        chunk_position="last",
    )
    return ChatGenerationChunk(message=message)
