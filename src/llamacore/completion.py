"""What a generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from llamacore.card import card
from llamacore.text.replies.events import ReplyEvent, ToolCall
from llamacore.text.schemas.typed import parsed

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class Token:
    """A token. Log-probabilities are the model's own, before bias, penalties and filters."""

    id: int
    logprob: float | None = None
    """Only with the option `logprobs`, or `prompt_logprobs` for a token of the prompt."""
    alternatives: dict[int, float] | None = None
    """With `logprobs=n`, the `n` most likely ids and their log-probabilities, the best first."""


Event: TypeAlias = Token | ReplyEvent


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int = field(compare=False)
    """Those of the prompt's tokens that needed no computing. That depends on what ran before."""
    completion_tokens: int
    dropped_tokens: int = 0
    """How many of the conversation's tokens the model no longer saw when the reply ended."""


@dataclass(frozen=True)
class Timings:
    """The prompt's figures count the tokens that were computed, and generation's those after the first."""

    prompt_seconds: float
    prompt_tokens_per_second: float
    generation_seconds: float
    generation_tokens_per_second: float
    sampling_seconds: float
    sampling_tokens_per_second: float


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int] = field(repr=False)
    """The sampled tokens, without the one that ended the turn but with those that spell a stop string."""
    finish_reason: FinishReason
    seed: int
    usage: Usage
    timings: Timings = field(repr=False, compare=False)
    logprobs: list[Token] | None = field(default=None, repr=False)
    """With the option `logprobs`, one for each of `tokens`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = field(default=None, repr=False)
    prompt_logprobs: list[Token] | None = field(default=None, repr=False)
    """With that option, one for each token of the prompt. The first has no log-probability."""
    stop_string: str | None = field(default=None, repr=False)
    """The one of the option `stop` at which the text ended."""
    end_token: Token | None = field(default=None, repr=False)
    """The sampled token that ended the turn, if one did."""
    _schema: Any = field(default=None, repr=False, compare=False)

    @property
    def parsed(self) -> Any:
        """With the option `schema`, the text as JSON or as a value of the type. None if cut short.

        A class's own validators run when this is first read, and may raise.
        """
        if self._schema is None:
            return None
        if "_parsed" not in vars(self):  # cached_property has a lock, which a fork may inherit locked
            vars(self)["_parsed"] = parsed(self._schema, self.text)
        return vars(self)["_parsed"]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to go on from. Calls that were cut short are left out."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_json},
            }
            for call in self.tool_calls
            if call.arguments is not None
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": (self.text or None) if calls else self.text}
        return message | {key: value for key, value in more.items() if value}

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        usage, timings = self.usage, self.timings
        prompt = f"{usage.prompt_tokens} tokens, {usage.cached_tokens} of them cached"
        generated = f"{usage.completion_tokens} tokens"
        facts = [
            *([("reasoning", self.reasoning)] if self.reasoning else []),
            ("text", self.text),
            *(("tool call", f"{call.name}({call.arguments_json})") for call in self.tool_calls),
            ("finish reason", self.finish_reason),
            ("prompt", _with_speed(prompt, timings.prompt_tokens_per_second)),
            ("generated", _with_speed(generated, timings.generation_tokens_per_second)),
            ("seed", str(self.seed)),
        ]
        return card("Completion", facts)


def _with_speed(count: str, rate: float) -> str:
    return f"{count}, at {rate:,.1f} a second" if rate else count
