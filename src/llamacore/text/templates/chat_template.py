"""Chooses a model's chat template, and makes a prompt that holds all of a conversation."""

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from llamacore.errors import ModelFileError
from llamacore.text.guard import guarded
from llamacore.text.templates.families import CHATML, template_for
from llamacore.text.templates.fitting import Messages, fitted
from llamacore.text.templates.listing import with_tools
from llamacore.text.templates.messages import check_known
from llamacore.text.templates.probes import Json, UnusableTemplateError, mark, marks_in
from llamacore.text.templates.template import Template

_KEY = "tokenizer.chat_template"
_CUT = mark(9_999_999)  # where a continued message ends


class ChatTemplate:
    """The file's template, or `override`: Jinja source, "chatml", or the name of a variant in the file.

    `tokens` are the variables that spell the BOS and the like, and `specials` all the special tokens.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        override: str | None,
        tokens: Mapping[str, str],
        specials: Container[str],
    ) -> None:
        named = {"chatml": CHATML}
        for key, source in metadata.items():
            if key == _KEY or key.startswith(_KEY + "."):
                if not isinstance(source, str):
                    raise ModelFileError(f"{key} is not a string. Download or convert the model again.")
                if source:
                    named[key[len(_KEY) + 1 :] or "default"] = source
        if override is None:
            plain = named.get("default") or template_for(specials)
            for_tools = named.get("tool_use", plain)
        elif not isinstance(override, str):
            raise TypeError(f"chat_template must be a str, not {type(override).__name__}")
        elif override in named or "{" in override:
            plain = for_tools = named.get(override, override)
        else:  # a misspelt name or a file's path would otherwise become the whole prompt
            raise ValueError(
                f"chat_template {override!r} is neither Jinja source nor one of: {', '.join(sorted(named))}"
            )
        self._plain = Template(plain, tokens)
        self._with_tools = self._plain if for_tools == plain else Template(for_tools, tokens)

    def chosen(self, *, tools: bool) -> Template:
        return self._with_tools if tools else self._plain

    @guarded
    def prepare(self) -> None:
        """Compile ahead of the first use."""
        from llamacore.text.templates.jinja import compile_template

        compile_template(self._plain.source)

    @guarded
    def render(self, messages: Messages, tools: list[Json], variables: Json, *, continues: bool) -> str:
        """With `continues`, the prompt ends inside the last message."""
        template = self.chosen(tools=bool(tools))
        check_known(messages, template.source)
        if not continues:
            return _whole(template, messages, tools, variables)
        last, key = messages[-1], continued_key(messages[-1])
        messages = [*messages[:-1], last | {key: last[key] + _CUT}]
        prompt = _whole(template, messages, tools, variables | {"add_generation_prompt": False})
        if _CUT not in prompt:
            raise ValueError(f"continue_final_message cannot take effect: the chat template leaves out {key}")
        return prompt[: prompt.rindex(_CUT)].replace(_CUT, "")


def continued_key(message: Json) -> str:
    """Which text of a normalized message a reply would continue."""
    if message["role"] != "assistant" or "tool_calls" in message:
        raise ValueError("continue_final_message needs an assistant's message without calls as the last one")
    return "reasoning_content" if "reasoning_content" in message and not message["content"] else "content"


def _whole(template: Template, messages: Messages, tools: list[Json], variables: Json) -> str:
    """A conversation that fails, or loses a text, even when it is fitted, is tried in its plainest form."""
    if not template.shows_text:  # so probes can tell nothing about it
        return template.render(messages, tools, **variables)
    try:
        return _checked(template, messages, tools, variables, plainest=False)
    except UnusableTemplateError:
        raise
    except ValueError:
        with suppress(ValueError):
            return _checked(template, messages, tools, variables, plainest=True)
        raise


def _checked(
    template: Template, messages: Messages, tools: list[Json], variables: Json, *, plainest: bool
) -> str:
    def render(turns: Messages) -> str:
        turns, listed = with_tools(template, turns, tools, as_text=plainest) if tools else (turns, None)
        turns = fitted(template, turns, has_tools=bool(listed), plainest=plainest)
        return template.render(turns, listed, **variables)

    prompt = render(messages)
    marked, expected = _marked(messages)
    try:
        lost = expected - marks_in(render(marked))
    except ValueError:  # a template that checks the form of a text refuses the marks
        return prompt
    if lost:
        raise ValueError(
            f"the chat template leaves out messages[{min(lost) % len(messages)}], so the model would not "
            "see it. Remove that message, or pass another chat_template"
        )
    return prompt


def _marked(messages: Messages) -> tuple[Messages, set[int]]:
    """A template may trim or escape a text, or cut reasoning out of it, so marks at its ends stand for it.

    The number of a mark, modulo the number of messages, is the index of its message.
    """
    marked, numbers = [dict(each) for each in messages], set()
    for index, message in enumerate(marked):
        if message["content"] and not message["content"].isspace():
            message["content"] = mark(index) + message["content"] + mark(index)
            numbers.add(index)
        if calls := message.get("tool_calls"):
            function = calls[-1]["function"] | {"arguments": {"key": mark(len(messages) + index)}}
            message["tool_calls"] = [*calls[:-1], calls[-1] | {"function": function}]
            numbers.add(len(messages) + index)
    return marked, numbers
