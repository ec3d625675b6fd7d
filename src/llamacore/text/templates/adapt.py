"""Rewrites messages for a template that lacks a place for something in them."""

import copy
import json
from typing import Any

from llamacore.text.templates.messages import knows_role

Dicts = list[dict[str, Any]]

_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_EXAMPLE = (
    f"{_DEEPSEEK_CALLS}<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n"
    "```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
)
_EXAMPLE = '<tool_call>\n{"name": NAME, "arguments": {ARGUMENTS}}\n</tool_call>'


def adapted(source: str, messages: Dicts, tools: Dicts | None) -> tuple[Dicts, Dicts | None]:
    if "developer" not in source:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if "message.thinking" in source:  # gpt-oss, which refuses both beside a call
        messages = [
            {"thinking": each["reasoning_content"]} | each
            if each.get("reasoning_content") and not each.get("content")
            else each
            for each in messages
        ]
    if "<|channel|>" in source and "tool_calls[0]" in source:  # gpt-oss, which drops any further call
        messages = _with_single_calls(messages)
    if tools and "+ param_spec.default }}" in source:  # gpt-oss, which adds some defaults to a string
        tools = [_with_spelled_defaults(tool) for tool in tools]
    if "loop.last and system_message is defined" in source:  # Mistral Nemo
        messages = _with_system_in_last_request(messages)
    has_calls = tools or any("tool_calls" in each for each in messages)
    drops_results = knows_role(source, "user") and not knows_role(source, "tool")
    if "tool_calls" not in source and (has_calls or drops_results):
        messages = _with_calls_as_text(messages)
    if not tools or "tools" in source:
        return messages, tools
    listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = _DEEPSEEK_EXAMPLE if _DEEPSEEK_CALLS in source else _EXAMPLE
    usage = f"You can call these functions:\n{listing}\n\nTo call one, reply in this form:\n{example}"
    # In the first message, since not every template takes a system message.
    content = messages[0].get("content") or ""
    content = f"{content}\n\n{usage}" if messages[0]["role"] == "system" else f"{usage}\n\n{content}"
    return [messages[0] | {"content": content}, *messages[1:]], None


def _with_system_in_last_request(messages: Dicts) -> Dicts:
    """The template puts it there by itself, but drops it when a tool's result follows."""
    last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    if messages[0]["role"] != "system" or messages[-1]["role"] != "tool" or not last:
        return messages
    content = f"{messages[0]['content']}\n\n{messages[last]['content']}"
    return [*messages[1:last], messages[last] | {"content": content}, *messages[last + 1 :]]


def _with_single_calls(messages: Dicts) -> Dicts:
    """Each call has a message, which its result follows: the one with its id, or else the next in order."""
    out: Dicts = []
    rest = messages[::-1]
    while rest:
        message, results = rest.pop(), []
        if len(calls := message.get("tool_calls", ())) < 2:
            out.append(message)
            continue
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        ids = [call.get("id") for call in calls]
        turns = [
            [(message if not i else {"role": "assistant"}) | {"tool_calls": [call]}]
            for i, call in enumerate(calls)
        ]
        for index, result in enumerate(results):
            own = result.get("tool_call_id")
            turns[ids.index(own) if ids.count(own) == 1 else min(index, len(ids) - 1)].append(result)
        out += [each for turn in turns for each in turn]
    return out


def _with_spelled_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    """The default of an argument with `enum` or `oneOf` becomes a string."""
    tool = copy.deepcopy(tool)
    parameters = tool.get("function", tool).get("parameters") or {}
    for each in (parameters.get("properties") or {}).values():
        is_choice = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if is_choice and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"], ensure_ascii=False)
    return tool


def _with_calls_as_text(messages: Dicts) -> Dicts:
    """Results become one user's message, with any that follows, so that the roles still alternate."""
    out: Dicts = []
    after_result = False
    for message in messages:
        role, parts = message["role"], [message.get("content")]
        for call in message.get("tool_calls", ()):
            function = call.get("function", call)
            body = {"name": function.get("name"), "arguments": function.get("arguments", {})}
            parts.append(f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>")
        if role == "tool":
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if after_result and role in ("tool", "user"):
            parts.insert(0, out.pop()["content"])
        if role == "tool" or len(parts) > 1:
            message = {"role": "user" if role == "tool" else role, "content": "\n".join(filter(None, parts))}
        out.append(message)
        after_result = role == "tool"
    return out
