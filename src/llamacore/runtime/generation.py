"""One request's way from its prompt to its last token."""

import time
from collections import deque

from llamacore.completion import Completion, FinishReason, Timings, Usage
from llamacore.runtime.request import Request
from llamacore.runtime.state import State, common_prefix

# A step may draw tokens beyond a stop string. The cache can take back this many even after a shift.
_BURST_TOKENS = 32


class Cancelled(Exception):
    """Unwinds a step whose request was cancelled."""


class Generation:
    """Tokens are drawn in bursts but accepted one by one, so no result depends on the clock."""

    def __init__(self, state: State, request: Request) -> None:
        self.cancelled = False
        self.finish_reason: FinishReason | None = None
        self._state, self._request = state, request
        self._limit = state.size if request.max_tokens is None else request.max_tokens
        self._drawn: deque[int] = deque()
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._draws = 0
        self._prompt_seconds = self._generation_seconds = 0.0
        self._cached = 0

    def start(self) -> None:
        """Claim the state, and keep what it shares with the prompt. The last token is computed anyway."""
        state, prompt = self._state, self._request.prompt
        state.claim(self)
        self._cached = state.rewind(min(common_prefix(state.tokens, prompt), len(prompt) - 1))
        state.tokens = list(prompt)

    def release(self) -> None:
        """Let others use the state."""
        self._state.release(self)

    def advance(self) -> str:
        """Accept one more token, or finish. Returns the text that this releases, which may be none."""
        self._check()
        text = self._request.text
        if len(self._tokens) == self._limit:
            piece, reason = text.finish(), "length"
        elif (token := self._draw()) in self._request.end_tokens:
            piece, reason = text.finish(), "stop"
        else:
            self._state.check_fits(len(self._state.tokens) + 1)
            self._state.tokens.append(token)
            self._tokens.append(token)
            piece, reason = text.push(token), None
        self._pieces.append(piece)
        if text.stopped or reason:
            self.finish_reason = "length" if reason == "length" and not text.stopped else "stop"
        return piece

    def completion(self) -> Completion:
        prompt, sampling = len(self._request.prompt), self._request.sampler.seconds
        return Completion(
            text="".join(self._pieces),
            tokens=self._tokens,
            finish_reason=self.finish_reason or "cancelled",
            seed=self._request.seed,
            usage=Usage(prompt, self._cached, len(self._tokens)),
            timings=Timings(
                *_timing(prompt - self._cached, self._prompt_seconds),
                *_timing(self._draws - 1, self._generation_seconds),
                *_timing(self._draws, sampling),
            ),
        )

    def _draw(self) -> int:
        if not self._drawn:
            start, first = time.perf_counter(), self._draws == 0
            limit = 1 if first else min(_BURST_TOKENS, self._limit - len(self._tokens))
            self._drawn.extend(self._state.sample(self._request.sampler, limit, self._check))
            self._draws += len(self._drawn)
            if first:
                self._prompt_seconds = time.perf_counter() - start
            else:
                self._generation_seconds += time.perf_counter() - start
        return self._drawn.popleft()

    def _check(self) -> None:
        if self.cancelled:
            raise Cancelled


def _timing(tokens: int, seconds: float) -> tuple[float, float]:
    return seconds, tokens / seconds if seconds > 0 else 0.0
