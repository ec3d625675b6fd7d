"""A request of OpenAI's Responses API, as a chat request."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from llamacore.server.body import Fields, Json, Strings
from llamacore.server.chat import ChatBody, ChatFields
from llamacore.server.errors import ApiError
from llamacore.server.options import MOST_ALTERNATIVES
from llamacore.server.translation import (
    function_tool,
    image_part,
    named_tool,
    parts,
    response_format,
    text_part,
    tool_call,
    unreadable,
)

_ITEMS = {
    "message": "a content, and one of user, assistant, system and developer as its role",
    "reasoning": "a content or a summary",
    "function_call": "strings as its call_id, name and arguments",
    "function_call_output": "an output",
    "item_reference": "a string as its id",
}
_TEXT = "a string as its text"
_PARTS = {"input_text": _TEXT, "output_text": _TEXT, "refusal": "a refusal", "input_image": "an image_url"}
_THOUGHTS = {"reasoning_text": _TEXT, "summary_text": _TEXT}


class ReasoningConfig(Fields):
    hints: ClassVar[set[str]] = {"summary", "generate_summary", "context", "mode"}

    effort: str | None = None


class TextConfig(Fields):
    hints: ClassVar[set[str]] = {"verbosity"}

    format: Json | None = None


class ResponsesBody(ChatFields):
    neutral: ClassVar[Json] = ChatFields.neutral | {"background": False, "context_management": []}
    hints: ClassVar[set[str]] = ChatFields.hints | {"client_metadata", "max_tool_calls"}  # of built-in tools

    input: list[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: Strings = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] = 0

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def chat(self, history: list[Json], items: list[Json]) -> ChatBody:
        """`history` has the items of the earlier responses, and `items` is `input` without references."""
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        placed = [(item, "previous_response_id") for item in history]
        placed += [(item, f"input[{index}]") for index, item in enumerate(items)]
        messages += _joined(_message(*each) for each in placed)
        if not messages:
            raise ApiError("input is missing or empty", "input")
        tools, choice = self._tools()
        return self.as_chat(
            messages=messages,
            max_tokens=self.max_output_tokens,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            response_format=response_format(self.text.format, "text.format"),
            logprobs=self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
        )

    def _tools(self) -> tuple[list[Json], Any]:
        tools = [function_tool(tool, f"tools[{index}]", "function") for index, tool in enumerate(self.tools)]
        match self.tool_choice:
            case None | "auto" | "none" | "required":
                return tools, self.tool_choice
            case {"type": "function", "name": str(name)}:
                return tools, named_tool(name)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
                known = {str(tool["function"].get("name")): tool for tool in tools}
                names = {str(each.get("name") if isinstance(each, dict) else None) for each in allowed}
                if not names <= known.keys():
                    raise ApiError("tool_choice allows a tool that is not among the tools", "tool_choice")
                return [tool for name, tool in known.items() if name in names], mode
        fault = "tool_choice must be 'auto', 'none' or 'required', or name a function or the allowed_tools"
        raise ApiError(fault, "tool_choice")


def _message(item: Json, where: str) -> Json:
    item = item | {"type": item.get("type") or "message"}
    match item:
        case {"type": "message", "role": "user" | "assistant" | "system" | "developer", "content": content}:
            return {"role": item["role"], "content": _content(content, f"{where}.content")}
        case {"type": "reasoning"}:
            key = "content" if item.get("content") else "summary"
            thoughts = parts(item.get(key) or [], f"{where}.{key}", "reasoning_text")
            return {"role": "assistant", "reasoning_content": [_thought(*each) for each in thoughts]}
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            return {"role": "assistant", "tool_calls": [tool_call(id, name, arguments)]}
        case {"type": "function_call_output", "output": output}:
            content = _content(output, f"{where}.output")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
    raise unreadable(item, where, _ITEMS)


def _content(content: Any, where: str) -> list[Json]:
    def translated(part: Any, place: str) -> Json:
        match part:
            case {"type": "input_text" | "output_text", "text": str(text)}:
                return text_part(text)
            case {"type": "refusal", "refusal": str(text)}:
                return text_part(text)
            case {"type": "input_image"}:
                return image_part(part.get("image_url"), place)
        raise unreadable(part, place, _PARTS)

    return [translated(*each) for each in parts(content, where, "input_text")]


def _thought(part: Any, where: str) -> Json:
    match part:
        case {"type": "reasoning_text" | "summary_text", "text": str(text)}:
            return text_part(text)
    raise unreadable(part, where, _THOUGHTS)


def _joined(messages: Iterable[Json]) -> list[Json]:
    """The reasoning, the text and the calls of one reply are separate items, and one message."""
    out: list[Json] = []
    for message in messages:
        if not (out and out[-1]["role"] == message["role"] == "assistant"):
            out.append(message)
        elif "content" in out[-1] and "tool_calls" not in {*out[-1], *message}:
            out.append(message)  # the answer before it was complete
        else:
            for key in message.keys() - {"role"}:
                out[-1].setdefault(key, []).extend(message[key])
    return out
