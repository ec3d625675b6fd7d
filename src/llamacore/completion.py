"""What a generation returns."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt's tokens that needed no computing."""
    completion_tokens: int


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
    """What was drawn, without the token that ended the turn but with those that spell a stop string."""
    finish_reason: FinishReason
    seed: int
    usage: Usage
    timings: Timings = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.text
