"""The option `reasoning_budget`, as masks on top of those of any grammar."""

from collections.abc import Callable, Sequence
from typing import Literal

from llamacore.text.constraints.matcher import Matcher

# Where a reply is: "unsure" is within its reasoning, but also within a character, a mark or a call.
Phase = Literal["before", "reasoning", "unsure", "after"]


class ReasoningBudget:
    """Forces the `closer` once reasoning has taken `budget` tokens. It is used as a `Matcher` is.

    `phase` reads the reply, which is done only where reasoning may begin or must end.
    """

    def __init__(
        self, matcher: Matcher | None, budget: int, closer: list[int], phase: Callable[[Sequence[int]], Phase]
    ) -> None:
        self._matcher, self._budget, self._closer, self._phase = matcher, budget, closer, phase
        self._due: int | None = None  # the length at which the budget is spent, once reasoning has begun
        self._forced: range | None = None  # the closer's places, which are none if it is not needed

    @property
    def seconds(self) -> float:
        return self._matcher.seconds if self._matcher else 0.0

    def mask(self, sampled: Sequence[int]) -> bytes:
        """Empty if any token may follow."""
        count = len(sampled)
        if self._forced is None and count >= (self._due or 0):
            phase = self._phase(sampled)
            if phase in ("reasoning", "unsure") and self._due is None:
                self._due = count + self._budget
            if phase == "after":
                self._forced = range(0)
            elif phase == "reasoning" and count >= (self._due or 0):
                self._forced = range(count, count + len(self._closer))
        allowed = self._matcher.mask(sampled) if self._matcher else b""
        if not self._forced or count not in self._forced:
            return allowed
        token = self._closer[count - self._forced.start]
        if allowed and not allowed[token // 8] >> token % 8 & 1:  # the user's own grammar has the last word
            self._forced = range(0)
            return allowed
        return bytes(token // 8) + bytes([1 << token % 8])

    def forced_tokens(self, sampled: Sequence[int]) -> list[int]:
        return self._matcher.forced_tokens(sampled) if self._matcher else []

    def masks(self, sampled: Sequence[int], draft: list[int]) -> list[bytes]:
        """A draft stops short of any place at which the reply has to be read or forced."""
        first = self.mask(sampled)
        if self._forced is None or len(sampled) < self._forced.stop:
            draft = draft[: max(0, (self._due or 0) - len(sampled) - 1)]
        rest = self._matcher.masks(sampled, draft)[1:] if self._matcher else [b""] * len(draft)
        return [first, *rest]
