"""The log-probabilities of given tokens, from rows of logits."""

import math

import numpy as np
from numpy.typing import NDArray

from llamacore.completion import Token
from llamacore.errors import ModelFileError


def largest_logit(logits: NDArray[np.float32]) -> float:
    if not math.isfinite(largest := float(logits.max())):
        raise ModelFileError(
            "the model's logits hold a NaN or an infinity, so its weights are damaged. "
            "Download or convert it again"
        )
    return largest


def log_total(logits: NDArray[np.float32]) -> float:
    """What a logit exceeds its log-probability by."""
    largest = largest_logit(logits)
    return largest + math.log(np.exp(logits - np.float32(largest)).sum(dtype=np.float64))


class PromptScores:
    """The option `prompt_logprobs`. It takes the logits a batch at a time, and keeps none."""

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        self._prompt, self._alternatives = prompt, alternatives
        self._tokens = [Token(int(prompt[0]))]

    @property
    def next_row(self) -> int:
        """The first position whose logits are still needed."""
        return len(self._tokens) - 1

    @property
    def missing(self) -> int:
        return len(self._prompt) - len(self._tokens)

    @property
    def result(self) -> list[Token] | None:
        return None if self.missing else self._tokens

    def take(self, rows: NDArray[np.float32]) -> None:
        """The logits from `next_row` on."""
        for logits in rows[: self.missing]:
            token = int(self._prompt[len(self._tokens)])
            self._tokens.append(Token(token) if token < 0 else self._scored(token, logits))

    def _scored(self, token: int, logits: NDArray[np.float32]) -> Token:
        total, count = log_total(logits), self._alternatives
        ids = np.flatnonzero(logits >= (np.partition(logits, -count)[-count] if count else np.inf))
        ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
        own, *best = (logits[[token, *ids]].astype(np.float64) - total).astype(np.float32).tolist()
        return Token(token, own, dict(zip(ids.tolist(), best, strict=True)))
