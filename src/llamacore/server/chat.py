"""`/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from llamacore import Completion, Reasoning, Text, Token, ToolCallDelta
from llamacore.server.body import Fields, Json, validated
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Emit
from llamacore.server.generation import Choice, check_count, generate
from llamacore.server.logprobs import ChatLogprobs
from llamacore.server.options import MOST_ALTERNATIVES, Options
from llamacore.server.runner import Piece
from llamacore.server.service import Service
from llamacore.server.translation import tool_call

_ROLES = ("system", "developer", "user", "assistant", "tool")
_HINTED_VARIABLES = ("reasoning_effort", "thinking")


class Thinking(Fields):
    hints: ClassVar[set[str]] = {"display", "block_binding"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class ChatFields(Options):
    """What every route that takes a conversation has. The others translate the rest into a `ChatBody`."""

    thinking: Thinking | None = None
    reasoning_budget: Annotated[int, Field(ge=-1)] | None = None
    chat_template_kwargs: Json | None = None

    def as_chat(self, **translated: Any) -> "ChatBody":
        if self.n != 1:
            raise ApiError("n is not supported except as 1", "n", code="unsupported_parameter")
        fields = {
            name: getattr(self, name) for name in self.model_fields_set & ChatFields.model_fields.keys()
        }
        for name, value in translated.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise ApiError(f"{name} contradicts this route's own field for it. Remove {name}", name)
        return validated(ChatBody, fields)


class ChatBody(ChatFields):
    neutral: ClassVar[Json] = Options.neutral | {
        "modalities": ["text"],
        "functions": [],
        "function_call": "none",
        "echo": False,
    }
    hints: ClassVar[set[str]] = Options.hints | {"store", "verbosity", "cache_control"}

    messages: Annotated[list[Json], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] = 0
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def options(self, service: Service) -> Json:
        for index, message in enumerate(self.messages):
            if message.get("role") not in _ROLES:
                where = f"messages[{index}].role"
                raise ApiError(f"{where} must be one of {', '.join(_ROLES)}", where)
            _refuse_paths(message.get("content"), f"messages[{index}].content")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.add_generation_prompt == self.continue_final_message:
            fault = "add_generation_prompt must be false with continue_final_message, and true without it"
            raise ApiError(fault, "add_generation_prompt", code="unsupported_parameter")
        has_tools = bool(self.tools or service.defaults.get("tools"))
        is_moot = not has_tools and self.tool_choice in ("auto", "none")
        own = {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": None if is_moot else self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls if has_tools else None,
            "continue_final_message": self.continue_final_message or None,
        }
        own = {name: value for name, value in own.items() if value is not None}
        template = service.model.tokenizer.template_source(tools=has_tools and self.tool_choice != "none")
        return super().options(service) | own | self._reasoning(service, template)

    def _reasoning(self, service: Service, template: str) -> Json:
        """A wish for reasoning is a hint, and is dropped if the template has no place for it."""
        variables = dict(self.chat_template_kwargs or {})
        effort, budget = self.reasoning_effort, self.reasoning_budget
        if effort and effort != "none" and variables.setdefault("reasoning_effort", effort) != effort:
            raise ApiError("reasoning_effort contradicts chat_template_kwargs", "reasoning_effort")
        switches = {
            "reasoning_effort": False if effort == "none" else None,
            "thinking": self.thinking and self.thinking.type != "disabled",
            "enable_thinking": variables.pop("enable_thinking", None),
        }
        given = {name: value for name, value in switches.items() if value is not None}
        thinking = next(iter(given.values()), None if effort in (None, "", "minimal") else True)
        if any(value != thinking for value in given.values()):
            raise ApiError(f"{' and '.join(given)} contradict each other", next(iter(given)))
        if self.thinking and self.thinking.budget_tokens is not None:
            if budget not in (None, self.thinking.budget_tokens):
                raise ApiError("reasoning_budget contradicts thinking.budget_tokens", "reasoning_budget")
            budget = self.thinking.budget_tokens
        if (thinking is True or budget) and not service.model.can_reason:
            thinking = budget = None

        options: Json = {} if thinking is None else {"thinking": thinking}
        if budget is not None:  # -1 is llama.cpp's spelling of no limit
            options["reasoning_budget"] = None if budget < 0 else budget
        if variables := {k: v for k, v in variables.items() if k in template or k not in _HINTED_VARIABLES}:
            options["template_variables"] = dict(service.defaults.get("template_variables") or {}) | variables
        return options


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, messages: list[Json], logprobs: ChatLogprobs | None) -> None:
        super().__init__(messages)
        self._logprobs = logprobs

    def whole(self, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning is not None:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [
                tool_call(call.id, call.name, call.arguments_json) for call in completion.tool_calls
            ]
        return {"message": message, "logprobs": self._logprobs and self._logprobs(completion.logprobs or [])}

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, piece: Piece | None, tokens: list[Token]) -> Json:
        return {
            "delta": _delta(piece),
            "logprobs": self._logprobs(tokens) if self._logprobs and tokens else None,
        }


async def answer(service: Service, body: ChatBody, emit: Emit) -> Json | None:
    check_count(service, body, 1)
    logprobs = (ChatLogprobs(service.model.tokenizer) if body.logprobs else None for _ in range(body.n))
    choices = [ChatChoice(body.messages, each) for each in logprobs]
    return await generate(service, body, body.options(service), choices, emit)


def _refuse_paths(content: Any, where: str) -> None:
    """In an `image` part the library would take a path. An `image_url` part is only ever a `data:` URL."""
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and part.get("type") == "image":
            fault = f"{where}[{index}] must have the type 'image_url', with a data: URL"
            raise ApiError(fault, f"{where}[{index}]")


def _delta(piece: Piece | None) -> Json:
    match piece:
        case Text():
            return {"content": piece.text}
        case Reasoning():
            return {"reasoning_content": piece.text}
        case ToolCallDelta(id=None):
            return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.arguments}}]}
        case ToolCallDelta(id=str(id), name=str(name)):
            return {"tool_calls": [{"index": piece.index, **tool_call(id, name, piece.arguments)}]}
    return {}
