"""Gets all that a tool's definition says into the prompt, whatever the template makes of a schema."""

import json
from functools import lru_cache
from itertools import count, takewhile
from typing import Any

from llamacore.text.schemas.parts import copied, inlined, subschemas
from llamacore.text.templates import probes
from llamacore.text.templates.fitting import Messages, generic_call
from llamacore.text.templates.probes import Json, conversation, mark, marks_in
from llamacore.text.templates.template import Template, learned

# A template may mistake an argument with such a name for a part of the schema.
_KEYWORDS = {"type", "description", "properties", "required", "nullable", "items", "enum", "default", "title"}


def with_tools(
    template: Template, messages: Messages, tools: list[Json], *, as_text: bool = False
) -> tuple[Messages, list[Json] | None]:
    """What the template does not tell the model about the tools goes into the first message."""
    tools = [_with(tool, parameters=inlined(tool["function"]["parameters"])) for tool in tools]
    listed = (
        None if as_text or not template.shows_tools else _listed(template, json.dumps(tools, default=str))
    )
    if listed and (template.shows_calls or _explains_generic_calls(template)):
        return messages, listed
    form = f"reply in this form:\n{_example(template)}"
    usage = f"To call a function, {form}"
    if not listed:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False, default=str) for tool in tools)
        usage = f"You can call these functions:\n{listing}\n\nTo call one, {form}"
    first = messages[0]
    if first["role"] == "user":  # not in a new system message, which would replace the template's own
        return [first | {"content": f"{usage}\n\n{first['content']}"}, *messages[1:]], listed
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{usage}"}, *messages[1:]], listed
    return [{"role": "system", "content": usage}, *messages], listed


def _with(tool: Json, **changes: Any) -> Json:
    return tool | {"function": tool["function"] | changes}


@learned
def _explains_generic_calls(template: Template) -> bool:
    return '<tool_call>\n{"name": ' in template.attempt(conversation("user"), [probes.tool()])


@learned
def _example(template: Template) -> str:
    """A call as the template writes it: what stands in the place of an answer's text."""
    if not template.shows_calls:
        return generic_call("NAME", "{ARGUMENTS}")
    user, turn = conversation("user call")
    turn["tool_calls"][0]["function"] = {"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}
    head, _, tail = template.attempt(conversation("user assistant")).partition(mark(1))
    text = template.attempt([user, turn | {"content": None}])
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(head, text, strict=False))
    return text[len(list(shared)) :].removesuffix(tail).strip()


@lru_cache(32)  # a chat sends its tools with every turn
def _listed(template: Template, source: str) -> list[Json] | None:
    """The tools in a form that the template shows whole, or None if it fails on them."""
    tools: list[Json] = json.loads(source)
    for part in [part for tool in tools for part in subschemas(tool["function"]["parameters"])]:
        _restate(template, part)
    numbers = count(1)
    marked = [_marked(tool, numbers) for tool in tools]
    if not (prompt := template.attempt(conversation("user"), [tool for tool, _ in marked])):
        return None
    shown = marks_in(prompt)
    for tool, (_, marks) in zip(tools, marked, strict=True):
        function, schema = tool["function"], tool["function"]["parameters"]
        lost = [name for name, own in marks.items() if not own <= shown]
        if None in lost or any(_refers(schema["properties"][name]) for name in lost):
            notes = {"The arguments have": schema}
        else:
            notes = {f"The argument {name} has": schema["properties"][name] for name in lost}
        texts = (f"{lead} the schema {json.dumps(each, ensure_ascii=False)}" for lead, each in notes.items())
        function["description"] = " ".join(filter(None, [function["description"], *texts]))
    return tools


def _refers(schema: Any) -> bool:
    return any("$ref" in part for part in subschemas(schema))


def _marked(tool: Json, numbers: "count[int]") -> tuple[Json, dict[str | None, set[int]]]:
    """With marks for its names, descriptions and choices. Those outside any argument are under None."""
    schema = copied(tool["function"]["parameters"])
    names = list(properties) if isinstance(properties := schema.get("properties"), dict) else []
    for part in list(subschemas(schema)):
        if part.get("description") and part is not schema:
            part["description"] = mark(next(numbers))
        if isinstance(choices := part.get("enum"), list) and choices:
            part["enum"] = [mark(next(numbers))]
        if "const" in part:
            part["const"] = mark(next(numbers))
    for part in list(subschemas(schema)):
        if isinstance(fields := part.get("properties"), dict):
            renamed = {name: name if name in _KEYWORDS else mark(next(numbers)) for name in fields}
            part["properties"] = {
                renamed[name]: field | {"description": mark(next(numbers))}
                if name in _KEYWORDS and isinstance(field, dict)
                else field
                for name, field in fields.items()
            }
            part["required"] = []
    items = zip(names, schema["properties"].items() if names else (), strict=True)
    marks: dict[str | None, set[int]] = {name: marks_in(item) for name, item in items}
    marks[None] = marks_in({key: schema[key] for key in schema if key != "properties"})
    return _with(tool, parameters=schema), marks


def _restate(template: Template, part: Json) -> None:
    """In words that mean the same, where the template would fail on these or skip them."""
    cases, null = part.get("anyOf"), {"type": "null"}
    if isinstance(cases, list) and len(cases) == 2 and null in cases and not _shows_unions(template):
        other = cases[cases[0] == null]
        if isinstance(other, dict):
            del part["anyOf"]
            part |= other | part | {"nullable": True}
    is_choice = part.get("enum") or part.get("oneOf")
    if is_choice and not isinstance(part.get("default", ""), str) and not _takes_any_default(template):
        part["default"] = json.dumps(part["default"], ensure_ascii=False)
    if isinstance(fields := part.get("properties"), dict) and _needs_descriptions(template):
        for field in fields.values():
            if isinstance(field, dict):
                field.setdefault("description", "")


def _prompt_with(template: Template, **schema: Any) -> str:
    return template.attempt(conversation("user"), [probes.tool(key=schema)])


@learned
def _shows_unions(template: Template) -> bool:
    cases = [{"type": "string", "enum": [mark(1)]}, {"type": "null"}]
    return mark(1) in _prompt_with(template, description="A key", anyOf=cases)


@learned
def _takes_any_default(template: Template) -> bool:
    return bool(_prompt_with(template, description="A key", type="integer", enum=[1], default=1))


@learned
def _needs_descriptions(template: Template) -> bool:
    return not _prompt_with(template, type="string")
