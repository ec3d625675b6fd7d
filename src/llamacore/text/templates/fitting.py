"""Rewrites a conversation for a template that has no place for something in it.

Each rewrite comes with a probe, and applies if the template loses any of that. So the choice depends on the
template alone, and the prompt of one turn stays the start of the next.
"""

import json
from collections.abc import Callable
from itertools import groupby

from llamacore.text.templates.messages import knows_role
from llamacore.text.templates.probes import Json, conversation, marks_in, tool
from llamacore.text.templates.template import Template

Messages = list[Json]

_FILLER = " "  # some templates refuse an empty message


def fitted(template: Template, messages: Messages, *, has_tools: bool, plainest: bool) -> Messages:
    """`plainest` leaves only the texts of a user and an assistant, who take turns."""
    if plainest or "developer" not in template.source:  # one that writes any role would pass the probe
        messages = _developer_as_system(messages)
    if any("tool_calls" in each for each in messages) and (plainest or not template.shows_calls):
        messages = _calls_as_text(messages)
        if plainest or not knows_role(template.source, "tool"):
            messages = _loose_results_as_text(messages)
    for outline, rewrite in _REWRITES:
        changed = rewrite(messages)
        if changed != messages and (plainest or not _keeps(template, outline, has_tools)):
            messages = changed
    return messages


def generic_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def _keeps(template: Template, outline: str, has_tools: bool) -> bool:
    if (outline, has_tools) not in template.facts:
        probe = conversation(outline)
        prompt = template.attempt(probe, [tool()] if has_tools else None)
        template.facts[outline, has_tools] = marks_in(probe) <= marks_in(prompt)
    return bool(template.facts[outline, has_tools])


def _joined(*messages: Json) -> Json:
    """The last of them, with the texts of all."""
    if len(messages) == 1:
        return messages[0]
    texts = {
        key: "\n\n".join(filter(None, (each.get(key) for each in messages)))
        for key in ("content", "reasoning_content")
    }
    return messages[-1] | {key: text for key, text in texts.items() if text}


def _is_system(message: Json) -> bool:
    return message["role"] in ("system", "developer")


def _opening(messages: Messages) -> int:
    """How many system messages come first."""
    return next((index for index, each in enumerate(messages) if not _is_system(each)), len(messages))


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _developer_as_system(messages: Messages) -> Messages:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def _calls_as_text(messages: Messages) -> Messages:
    out: Messages = []
    for message in messages:
        if "tool_calls" in message:
            message = dict(message)
            calls = (
                generic_call(
                    *(json.dumps(each, ensure_ascii=False, default=str) for each in function.values())
                )
                for function in (call["function"] for call in message.pop("tool_calls"))
            )
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        out.append(message)
    return out


def _answering_results_as_text(messages: Messages) -> Messages:
    return _results_as_text(messages) if any("tool_calls" in each for each in messages) else messages


def _results_as_text(messages: Messages, *, only_loose: bool = False) -> Messages:
    """Results become one user's message, with any that follows, so that the roles still alternate."""
    out: Messages = []
    after_results = False
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "user" and after_results:
            run[0] = run[0] | {"content": f"{out.pop()['content']}\n{run[0]['content']}"}
        after_results = role == "tool" and not (only_loose and out and "tool_calls" in out[-1])
        if after_results:
            texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            run = [{"role": "user", "content": "\n".join(texts)}]
        out += run
    return out


def _loose_results_as_text(messages: Messages) -> Messages:
    """Those that follow no call."""
    return _results_as_text(messages, only_loose=True)


def _text_before_calls(messages: Messages) -> Messages:
    out: Messages = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            out += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            out.append(message)
    return out


def _text_before_answered_calls(messages: Messages) -> Messages:
    end = max((index for index, each in enumerate(messages) if _is_answer(each)), default=0)
    return _text_before_calls(messages[:end]) + messages[end:]


def _single_calls(messages: Messages) -> Messages:
    """Each call gets a message of its own, which its results follow."""
    turns: list[Messages] = []
    open_turns: dict[str, list[Messages]] = {}  # by the id of their call, which some clients repeat
    for message in messages:
        if own := message["role"] == "tool" and open_turns.get(message.get("tool_call_id", "")):
            (own.pop(0) if len(own) > 1 else own[0]).append(message)
            continue
        open_turns = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            turns.append(
                [({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}]
            )
            open_turns.setdefault(call["id"], []).append(turns[-1])
        if not open_turns:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _without_silence(messages: Messages) -> Messages:
    return [each for each in messages if each["content"] or not _is_answer(each)] or messages


def _one_opening_system(messages: Messages) -> Messages:
    count = _opening(messages)
    if count < 2:
        return messages
    return [_joined(*messages[:count]) | {"role": messages[0]["role"]}, *messages[count:]]


def _system_as_user(messages: Messages) -> Messages:
    """Each stays in its place, as a part of the user's message beside it."""
    out: Messages = []
    for is_request, group in groupby(messages, lambda each: _is_system(each) or each["role"] == "user"):
        run = list(group)
        out += [_joined(*run) | {"role": "user"}] if is_request and any(map(_is_system, run)) else run
    return out


def _later_system_as_user(messages: Messages) -> Messages:
    count = _opening(messages)
    return messages[:count] + _system_as_user(messages[count:])


def _system_in_last_request(messages: Messages) -> Messages:
    """For a template that puts it there by itself, but only if that is the last message."""
    last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    if not _is_system(messages[0]) or last in (0, len(messages) - 1):
        return messages
    return [*messages[1:last], _joined(messages[0], messages[last]), *messages[last + 1 :]]


def _joining(role: str) -> Callable[[Messages], Messages]:
    def rewrite(messages: Messages) -> Messages:
        out: Messages = []
        for joins, group in groupby(messages, lambda each: each["role"] == role and "tool_calls" not in each):
            run = list(group)
            out += [_joined(*run)] if joins else run
        return out

    return rewrite


def _user_first(messages: Messages) -> Messages:
    first = _opening(messages)
    if first == len(messages) or messages[first]["role"] != "assistant":
        return messages
    return [*messages[:first], {"role": "user", "content": _FILLER}, *messages[first:]]


def _user_before_first_call(messages: Messages) -> Messages:
    return _user_first(messages) if any("tool_calls" in each for each in messages) else messages


def _answer_after_results(messages: Messages) -> Messages:
    out: Messages = []
    is_answered = True
    for message in messages:
        if message["role"] == "user" and not is_answered and out[-1]["role"] != "user":
            out.append({"role": "assistant", "content": _FILLER})
        is_answered = _is_answer(message) or (is_answered and message["role"] != "user")
        out.append(message)
    return out


def _one_answer_a_turn(messages: Messages) -> Messages:
    """What the assistant says between its calls joins its last words before the next user's message."""
    out: Messages = []
    for _, group in groupby(messages, lambda message: message["role"] == "user"):
        run = list(group)
        if (answers := list(filter(_is_answer, run))) and any("tool_calls" in each for each in run):
            run = [each for each in run if each is answers[-1] or not _is_answer(each)]
            run = [_joined(*answers) if each is answers[-1] else each for each in run]
        out += run
    return out


_REWRITES: tuple[tuple[str, Callable[[Messages], Messages]], ...] = (
    ("developer user", _developer_as_system),
    ("result user", _loose_results_as_text),
    ("user assistant result", _loose_results_as_text),
    ("user call result", _answering_results_as_text),
    ("user text+call result", _text_before_calls),
    ("user text+call result assistant user", _text_before_answered_calls),
    ("user calls result", _single_calls),
    ("user silence user", _without_silence),
    ("system system user", _one_opening_system),
    ("system user assistant system user", _later_system_as_user),
    ("system user", _system_as_user),
    ("system user assistant", _system_in_last_request),
    ("user user", _joining("user")),
    ("user assistant assistant user", _joining("assistant")),
    ("assistant user", _user_first),
    ("call result user", _user_before_first_call),
    ("user call result user", _answer_after_results),
    ("user assistant call result assistant user", _one_answer_a_turn),
)
