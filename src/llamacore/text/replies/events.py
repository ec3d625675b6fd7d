"""The parts of a reply: text, reasoning and tool calls."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from llamacore.text.schemas.values import as_json
from llamacore.text.tools import called


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the text."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of the call at `index`. Only its first has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str
    """A piece of JSON."""


ReplyEvent: TypeAlias = Text | Reasoning | ToolCallDelta


@dataclass(frozen=True)
class ToolCall:
    __slots__ = ("__dict__", "__weakref__", "_function")  # which `vars`, `asdict` and `==` leave out

    id: str
    name: str
    arguments: dict[str, Any] | None
    """None if the call was cut short."""
    arguments_json: str = field(repr=False)

    def result(self, value: Any) -> dict[str, Any]:
        """The message that answers this call. A value that is not a str is written as JSON."""
        content = str.__str__(value) if isinstance(value, str) else as_json(value)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}

    def run(self) -> dict[str, Any]:
        """Validate the arguments into the function's types, call it, and return the message that answers."""
        value = self._called()
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"the tool {self.name!r} is asynchronous; use `await call.arun()`")
        return self.result(value)

    async def arun(self) -> dict[str, Any]:
        """`run` for asyncio, which also takes `async def` tools. Any other runs in a thread."""
        import asyncio

        value = await asyncio.to_thread(self._called)
        return self.result(await value if inspect.isawaitable(value) else value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the function, which may not exist in another process."""
        return ToolCall, (self.id, self.name, self.arguments, self.arguments_json)

    def _called(self) -> Any:
        if self.arguments is None:
            raise ValueError(f"the call of {self.name!r} was cut short, so it cannot run. Raise max_tokens")
        if (function := getattr(self, "_function", None)) is None:
            raise ValueError(
                f"the call of {self.name!r} has no function: its tool was given as a dict, or the call was "
                "copied or pickled. Run the tool yourself, and pass its value to call.result()"
            )
        return called(function, self.arguments_json)


def runnable(calls: Iterable[ToolCall], functions: Mapping[str, Callable[..., Any]]) -> list[ToolCall]:
    """Gives each call the function of its tool."""
    calls = list(calls)
    for call in calls:
        object.__setattr__(call, "_function", functions.get(call.name))
    return calls
