"""The options of a call that go through the chat template."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from llamacore.text.tools import Tools


class ChatOptions(TypedDict, total=False):
    """Those of `GenerateOptions` that need a list of messages as the prompt."""

    tools: Tools | None
    tool_choice: str | Mapping[str, Any] | Callable[..., Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_budget: int | None
    template_variables: Mapping[str, Any] | None
