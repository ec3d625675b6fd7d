"""One chat template, and the spelling of messages and tools that it reads, which probes find out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from llamacore.text.guard import guarded
from llamacore.text.templates import probes
from llamacore.text.templates.probes import (
    IMAGE_MARK,
    Json,
    UnusableTemplateError,
    conversation,
    mark,
    marks_in,
)

_T = TypeVar("_T")


class _Spelling(NamedTuple):
    """The defaults are OpenAI's, as most templates take them."""

    tools: str = "variable"
    no_tools: str = "none"
    blanks: tuple[str | None, ...] = ("", None)  # the contents that may stand beside a call
    arguments: tuple[type, ...] = (dict, str)  # the first is preferred
    short_ids: bool = False
    reasoning: str = "reasoning_content"
    needs_reasoning: bool = False
    needs_parts: bool = False  # it reads a content only as a list
    reasons_beside_all: bool = True  # even in a message with both text and calls


def learned(probe: Callable[[Template], _T]) -> Callable[[Template], _T]:
    """Asks each template once."""

    @wraps(probe)
    def remembered(template: Template) -> _T:
        if probe not in template.facts:
            template.facts[probe] = probe(template)
        fact: _T = template.facts[probe]
        return fact

    return remembered


class Template:
    """`tokens` are the variables that spell the vocabulary's BOS, EOS and the like."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self.source, self._tokens = source, tokens
        self.facts: dict[object, Any] = {}

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        /,
        *,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """Normalized messages are spelled as the template reads them, but none is moved or merged."""
        if any("tool_calls" in each or "reasoning_content" in each for each in messages):
            spelling = _full_spelling(self)
        else:
            spelling = _plain_spelling(self)
        if tools:
            spelling = spelling._replace(tools=_place_of_tools(self) or spelling.tools)
        variables["add_generation_prompt"] = add_generation_prompt
        if any(IMAGE_MARK.search(each.get("content") or "") for each in messages):
            return self._with_images(spelling, messages, tools, variables)
        return self._run(spelling, messages, tools, variables)

    def attempt(
        self, messages: list[Json], tools: list[Json] | None = None, spelling: _Spelling | None = None
    ) -> str:
        """The prompt of a probe, or "" if the template refuses it."""
        variables = {"add_generation_prompt": messages[-1]["role"] != "assistant", "enable_thinking": True}
        try:
            if spelling:
                return self._run(spelling, messages, tools, variables)
            return self.render(messages, tools, **variables)
        except UnusableTemplateError:
            raise
        except ValueError:
            return ""

    @property
    def shows_text(self) -> bool:
        """False for one that needs more than a user's text, or makes something else of it."""
        return _first_turn_spelling(self) is not None

    @property
    def shows_calls(self) -> bool:
        return _call_spelling(self) is not None

    @property
    def shows_tools(self) -> bool:
        return _place_of_tools(self) is not None

    @property
    def spaces_replies(self) -> bool:
        """Whether it puts a space between a prompt's end, such as `Assistant:`, and the reply."""
        return _spaces_replies(self)

    @property
    def image_placeholder(self) -> str:
        """What it writes for an image, or "" if it has no place for one."""
        return _image_placeholder(self)

    def _with_images(
        self, spelling: _Spelling, messages: list[Json], tools: list[Json] | None, given: Json
    ) -> str:
        """The template places the images if it can, and then their marks replace its placeholders.

        Where it refuses or drops an image, or a text spells the placeholder, the marks go through as text.
        """
        plain, placeholder = self._run(spelling, messages, tools, given), self.image_placeholder
        if not placeholder or placeholder in plain:
            return plain
        marks = [found[0] for found in IMAGE_MARK.finditer(plain)]
        with suppress(ValueError):
            first, *rest = self._run(spelling, list(map(_in_parts, messages)), tools, given).split(
                placeholder
            )
            return first + "".join(map("".join, zip(marks, rest, strict=True)))
        return plain

    @guarded
    def _run(self, spelling: _Spelling, messages: list[Json], tools: list[Json] | None, given: Json) -> str:
        from llamacore.text.templates.jinja import run

        messages = [_spelled(each, spelling) for each in messages]
        placed = _placed(spelling.tools if tools else spelling.no_tools, messages, tools or [])
        return run(self.source, {"documents": None, **self._tokens, "messages": messages, **placed, **given})


def _placed(place: str, messages: list[Json], tools: list[Json]) -> Json:
    """The variables that hand the tools to a template."""
    if place in ("none", "variable"):
        return {"tools": tools or None}
    functions = [tool["function"] for tool in tools]
    if place == "bare":
        return {"tools": functions}
    listing = json.dumps(functions, ensure_ascii=False)
    if place == "functions":
        return {"tools": None, "functions": listing, "datetime": f"{datetime.now():%b %d %Y}"}
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return {"tools": None, "messages": [messages[0] | {"tools": listing}, *messages[1:]]}


def _spelled(message: Json, spelling: _Spelling) -> Json:
    message = dict(message)
    if spelling.short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_spelled_call(call, spelling) for call in calls]
        if not message.get("content") and message.get("content") not in spelling.blanks:
            message["content"] = spelling.blanks[0]
    thought, text = message.get("reasoning_content"), message.get("content")
    if thought and calls and text and not spelling.reasons_beside_all:
        del message["reasoning_content"]
    elif thought and spelling.reasoning == "part":
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        message["content"] = parts if text else parts[:1]
    elif thought:
        message[spelling.reasoning] = thought
    elif spelling.needs_reasoning and message["role"] == "assistant":
        message["reasoning_content"] = ""
    if spelling.needs_parts and isinstance(message.get("content"), str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _in_parts(message: Json) -> Json:
    pieces = IMAGE_MARK.split(message.get("content") or "")
    parts = [{"type": "image"} if i % 2 else {"type": "text", "text": x} for i, x in enumerate(pieces) if x]
    return message | {"content": parts} if len(pieces) > 1 else message


def _spelled_call(call: Json, spelling: _Spelling) -> Json:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, dict) and spelling.arguments[0] is str:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif isinstance(arguments, str) and str not in spelling.arguments:  # a model wrote what is not JSON
        arguments = {"arguments": arguments}
    call = call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"id": _short_id(call["id"])} if spelling.short_ids and "id" in call else call


def _short_id(given: object) -> str:
    """Nine letters or digits."""
    text = str(given)
    is_short = len(text) == 9 and text.isascii() and text.isalnum()
    return text if is_short else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _keeps(template: Template, probe: list[Json], spelling: _Spelling) -> bool:
    return marks_in(probe) <= marks_in(template.attempt(probe, spelling=spelling))


@learned
def _first_turn_spelling(template: Template) -> _Spelling | None:
    spellings = [_Spelling(no_tools=place) for place in ("none", "bare", "functions")]
    spellings.append(_Spelling(needs_parts=True))
    return next((each for each in spellings if _keeps(template, conversation("user"), each)), None)


@learned
def _plain_spelling(template: Template) -> _Spelling:
    if (spelling := _first_turn_spelling(template)) is None:
        return _Spelling()
    probe, reasoning = conversation("user assistant user"), spelling._replace(needs_reasoning=True)
    return (
        reasoning
        if not _keeps(template, probe, spelling) and _keeps(template, probe, reasoning)
        else spelling
    )


@learned
def _spaces_replies(template: Template) -> bool:
    prompt = template.attempt(conversation("user"))
    return bool(prompt) and template.attempt(conversation("user assistant")).startswith(f"{prompt} {mark(1)}")


@learned
def _image_placeholder(template: Template) -> str:
    probe = _in_parts({"role": "user", "content": mark(0) + probes.image_mark(0) + mark(1)})
    prompt = template.attempt([probe], spelling=_plain_spelling(template))
    between, found, _ = prompt.partition(mark(0))[2].partition(mark(1))
    is_dump = "'text'" in between.replace('"', "'")  # of the list itself, by a template that expects a string
    return between.strip() if found and not is_dump else ""


@learned
def _place_of_tools(template: Template) -> str | None:
    spelling = _plain_spelling(template)
    for place in ("variable", "bare", "message", "functions"):
        prompt = template.attempt(conversation("user"), [probes.tool()], spelling._replace(tools=place))
        if "function_0" in prompt:
            return place
    return None


@learned
def _call_spelling(template: Template) -> _Spelling | None:
    return _spelling_in(template, "user call result") or _spelling_in(template, "user call")


def _spelling_in(template: Template, outline: str) -> _Spelling | None:
    plain, (user, turn, *results) = _plain_spelling(template), conversation(outline)

    def written(blank: str | None, kind: type, id: str = "call00000") -> str:
        call = probes.call(0) | {"id": id}
        messages = [user, turn | {"content": blank, "tool_calls": [call]}]
        messages += [each | {"tool_call_id": id} for each in results]
        prompt = template.attempt(messages, spelling=plain._replace(arguments=(kind,)))
        return prompt if marks_in(call) <= marks_in(prompt) else ""

    prompts = {(blank, kind): written(blank, kind) for blank in ("", None) for kind in (dict, str)}
    # A template that expects a string prints None, or a dict, as Python does.
    arguments = repr(turn["tool_calls"][0]["function"]["arguments"])
    faults = {key: text.count("None") + text.count(arguments) for key, text in prompts.items() if text}
    if not (best := [key for key in faults if faults[key] == min(faults.values())]):
        return None
    blank, kind = best[0]
    return plain._replace(
        blanks=tuple(each for each, other in best if other is kind),
        arguments=tuple(other for each, other in best if each == blank),
        short_ids=not written(blank, kind, "call_1"),
    )


@learned
def _full_spelling(template: Template) -> _Spelling:
    spelling = _call_spelling(template) or _plain_spelling(template)
    thought = {"reasoning_content": mark(9)}
    # Some keep the reasoning only of a last message, and others only beside a call.
    turns = [conversation(outline) for outline in ("user assistant", "user call result", "user text+call")]
    *thoughts, beside_all = ([user, turn | thought, *rest] for user, turn, *rest in turns)
    for place in ("reasoning_content", "thinking", "reasoning", "part"):
        found = spelling._replace(reasoning=place)
        prompts = (template.attempt(probe, spelling=found) for probe in thoughts)
        if any(mark(9) in prompt and '"thinking"' not in prompt.replace("'", '"') for prompt in prompts):
            return found._replace(reasons_beside_all=bool(template.attempt(beside_all, spelling=found)))
    return spelling
