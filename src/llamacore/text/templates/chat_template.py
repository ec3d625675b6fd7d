"""Chooses a model's chat template and renders it."""

from collections.abc import Mapping
from typing import Any

from llamacore.errors import ModelFileError
from llamacore.text.guard import guarded
from llamacore.text.templates.adapt import adapted
from llamacore.text.templates.messages import check_known

_KEY = "tokenizer.chat_template"

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class ChatTemplate:
    """The file's template, or `override`: Jinja source, "chatml", or the name of a variant in the file."""

    def __init__(self, metadata: Mapping[str, Any], override: str | None) -> None:
        named = {"chatml": CHATML}
        for key, source in metadata.items():
            if key == _KEY or key.startswith(_KEY + "."):
                if not isinstance(source, str):
                    raise ModelFileError(f"{key} is not a string. Download or convert the model again.")
                if source:
                    named[key[len(_KEY) + 1 :] or "default"] = source
        if override is None:
            self._plain = named.get("default", CHATML)
            self._with_tools = named.get("tool_use", self._plain)
        elif not isinstance(override, str):
            raise TypeError(f"chat_template must be a str, not {type(override).__name__}")
        elif override in named or "{" in override:
            self._plain = self._with_tools = named.get(override, override)
        else:  # a misspelt name or a file's path would otherwise become the whole prompt
            raise ValueError(
                f"chat_template {override!r} is neither Jinja source nor one of: {', '.join(sorted(named))}"
            )

    def source(self, *, tools: bool) -> str:
        return self._with_tools if tools else self._plain

    @guarded
    def prepare(self) -> None:
        """Compile ahead of the first use."""
        from llamacore.text.templates.jinja import compile_template

        compile_template(self._plain)

    @guarded
    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, variables: Mapping[str, Any]
    ) -> str:
        from llamacore.text.templates.jinja import compile_template, run

        source = self.source(tools=bool(tools))
        template = compile_template(source)
        check_known(messages, source)
        messages, tools = adapted(source, messages, tools)
        while True:
            try:
                return run(template, {**variables, "messages": messages, "tools": tools})
            except Exception as error:  # a template is a program, and can fail in any way
                if all(message.get("content") is not None for message in messages):
                    raise ValueError(f"the chat template failed on these messages: {error}") from error
            # Some templates need a tool call's content to be None, and others fail unless it is a string.
            messages = [message | {"content": message.get("content") or ""} for message in messages]
