"""A request of Anthropic's Messages API, as a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from llamacore.server.body import Fields, Json, Strings
from llamacore.server.chat import ChatBody, ChatFields
from llamacore.server.errors import ApiError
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

_SHOWN = {"text": "a string as its text", "image": "a source of the type base64, with media_type and data"}
_USER_BLOCKS = _SHOWN | {"tool_result": "a string as its tool_use_id"}
_ASSISTANT_BLOCKS = {
    "text": _SHOWN["text"],
    "thinking": "a string as its thinking",
    "tool_use": "strings as its id and name, and an object as its input",
}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise ApiError("tool_choice must have a name if, and only if, its type is 'tool'", "tool_choice")
        if self.name is not None:
            return named_tool(self.name)
        return "required" if self.type == "any" else self.type


class OutputConfig(Fields):
    effort: str | None = None
    format: Json | None = None


class MessagesBody(ChatFields):
    hints: ClassVar[set[str]] = ChatFields.hints | {"cache_control", "diagnostics", "inference_geo", "speed"}

    messages: Annotated[list[Json], Field(min_length=1)]
    system: Any = None
    stop_sequences: Strings | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: Json | None = None

    @field_validator("context_management")
    @classmethod
    def _only_a_hint(cls, given: Json) -> Json:
        """The chat template decides which earlier reasoning the model sees."""
        edits = given.get("edits") or []
        if not isinstance(edits, list) or not all(
            isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking") for edit in edits
        ):
            raise ValueError("the server edits no conversation, so the only edit allowed is clear_thinking")
        return given

    def chat(self) -> ChatBody:
        messages = _said("system", self.system, "system") if self.system else []
        for index, message in enumerate(self.messages):
            messages += _translated(message, f"messages[{index}]")
        choice, last = self.tool_choice, messages[-1]
        return self.as_chat(
            messages=messages,
            continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
            stop=self.stop_sequences,
            tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())],
            tool_choice=choice and choice.for_chat(),
            parallel_tool_calls=False if choice and choice.disable_parallel_tool_use else None,
            reasoning_effort=self.output_config.effort,
            response_format=response_format(self.output_config.format, "output_config.format"),
        )


def _tool(tool: Json, where: str) -> Json:
    match tool:
        case {"input_examples": list() as examples, "input_schema": dict() as schema, **rest}:
            tool = rest | {"input_schema": schema | ({"examples": examples} if examples else {})}
    return function_tool(tool, where, "custom")


def _translated(message: Json, where: str) -> list[Json]:
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise ApiError(f"{where}.role must be one of user, assistant, system", f"{where}.role")
    if role == "assistant":
        return [_reply(content, f"{where}.content")]
    return _said(role, content, f"{where}.content")


def _said(role: str, content: Any, where: str) -> list[Json]:
    """Each result of a tool becomes a message of its own, before the rest."""
    results, shown = [], []
    for block, place in parts(content, where, "text"):
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                blocks = parts(block.get("content") or [], f"{place}.content", "text")
                result = _apart([_shown(*each, _SHOWN) for each in blocks])
                failed = [text_part("Error: ")] if block.get("is_error") else []
                results.append({"role": "tool", "tool_call_id": id, "content": failed + result})
            case _:
                shown.append(_shown(block, place, _USER_BLOCKS))
    return results + ([{"role": role, "content": _apart(shown)}] if shown or not results else [])


def _shown(block: Any, where: str, needs: dict[str, str]) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return image_part(f"data:{kind};base64,{data}", where)
        case {"type": "image", "source": {"type": "url" | "file"} as source}:
            return image_part(source.get("url"), where)
    raise unreadable(block, where, needs)


def _apart(shown: list[Json]) -> list[Json]:
    """Blocks are separate texts, and the library would join them without a gap."""
    out: list[Json] = []
    for part in shown:
        out += [text_part("\n"), part] if out and out[-1]["type"] == part["type"] == "text" else [part]
    return out


def _reply(content: Any, where: str) -> Json:
    texts, thoughts, calls = [], [], []
    for block, place in parts(content, where, "text"):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append(tool_call(id, name, arguments))
            case {"type": "redacted_thinking"}:  # only the model that wrote it can read it
                pass
            case _:
                raise unreadable(block, place, _ASSISTANT_BLOCKS)
    return {
        "role": "assistant",
        "content": "".join(texts),
        "reasoning_content": "".join(thoughts),
        "tool_calls": calls,
    }
