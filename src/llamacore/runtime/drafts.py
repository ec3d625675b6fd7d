"""Speculative decoding: draft tokens, which one step verifies together. A wrong one costs only time."""

import sys
from abc import ABC, abstractmethod

from llamacore import _core
from llamacore.runtime.engine import Engine

LEARNING_RATE = 0.15

# For text that repeats its last n tokens, the chance that it repeats one more. A request starts from these.
_CHANCES = {2: 0.2, 3: 0.3, 4: 0.45, 6: 0.6, 8: 0.75, 12: 0.85, 20: 0.95}


class Drafter(ABC):
    """Proposes up to `most` tokens, while the chance that all are accepted is at least `least_chance`.

    `tokens` only grows from call to call. With a `policy`, the model's draft head drafts inside each step
    for which nothing is proposed.
    """

    policy: _core.DraftPolicy | None = None

    def prepare(self, tokens: list[int], most: int, least_chance: float) -> None:  # noqa: B027
        """Do any slow work for the next `propose`. This runs without the engine lock."""

    @abstractmethod
    def propose(self, tokens: list[int], most: int, least_chance: float) -> list[int]: ...

    def ask_head(self, sequence: _core.Sequence, token: int, most: int, least_chance: float) -> list[int]:
        """The draft head's tokens after `token`, ahead of the step. This needs the engine lock."""
        return []


class NgramDrafter(Drafter):
    """Prompt lookup: proposes that the text goes on as it did where its last tokens occurred before.

    It learns from every token that it could have proposed, so finding out that drafts miss costs nothing.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, for the sake of str's search
        self._chances = dict(_CHANCES)
        self._expected: list[tuple[str, int]] = []  # with the length of the match behind each

    def propose(self, tokens: list[int], most: int, least_chance: float) -> list[int]:
        new = "".join(chr(token % (sys.maxunicode + 1)) for token in tokens[len(self._text) :])
        for actual, (expected, match) in zip(new, self._expected, strict=False):
            self._chances[match] += LEARNING_RATE * ((actual == expected) - self._chances[match])
            if actual != expected:
                break
        self._text += new
        self._expected = []

        length, source = self._longest_match()
        draft, chance = [], 1.0
        for i in range(most if length else 0):
            at = source + i % (len(tokens) - source)  # a match that runs into the end is a loop
            match = max(n for n in _CHANCES if n <= length + i)
            self._expected.append((self._text[at], match))
            chance *= self._chances[match]
            if chance < least_chance:
                break
            draft.append(tokens[at])
        return draft

    def _longest_match(self) -> tuple[int, int]:
        """Its length, and the position that follows it."""
        found, end = (0, 0), len(self._text) - 1
        for length in _CHANCES:
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                break
            found = length, start + length
        return found


class HeadDrafter(NgramDrafter):
    """The model's draft head. Prompt lookup takes over where it expects to get further."""

    policy: _core.DraftPolicy

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine, self.policy = engine, _core.DraftPolicy()

    def propose(self, tokens: list[int], most: int, least_chance: float) -> list[int]:
        draft = super().propose(tokens, most, least_chance)
        return draft if len(draft) > self.policy.worthwhile(least_chance) else []

    def ask_head(self, sequence: _core.Sequence, token: int, most: int, least_chance: float) -> list[int]:
        core, count = self._engine.core, self.policy.begin(most, least_chance)
        return core.draft(sequence, token, count, self.policy.vocabulary(core.vocab_size), self.policy)[0]
