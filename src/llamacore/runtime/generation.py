"""One request's way from its prompt to its last token, as its reader sees it."""

from collections import deque
from copy import copy

from llamacore.completion import Completion, Event, FinishReason, Timings, Token, Usage
from llamacore.runtime.jobs import Drawing
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.scheduler import Scheduler
from llamacore.runtime.state import State
from llamacore.text.replies.events import Text


class Generation:
    """Tokens are drawn ahead but accepted one by one, so no result depends on the clock."""

    def __init__(self, scheduler: Scheduler, state: State, request: CheckedRequest) -> None:
        self.finish_reason: FinishReason | None = None
        self.events: deque[Event] = deque()
        self._scheduler, self._state, self._request = scheduler, state, request
        self._limit = state.shape.size if request.max_tokens is None else request.max_tokens
        self._tokens: list[Token] = []
        self._reply = request.reply()
        self._pieces: list[str] = self._reply.said if self._reply else []
        self._whole = False  # the model ended it
        # A context that cannot shift still draws once when it is full, since that token may end the text.
        draws = self._limit if state.shifts else min(self._limit, state.shape.size - len(request.prompt) + 1)
        self.job = Drawing(
            state,
            request.prompt,
            request.draws(),
            draws,
            request.drafter(state.shape),
            request.lora,
            request.guide,
            logprobs=request.logprobs is not None,
        )

    def start(self) -> None:
        self._state.claim(self)
        self._state.tokens = list(self._request.prompt)

    def release(self) -> None:
        """Stop the work, and let others use the state."""
        self._scheduler.withdraw(self.job)
        self._state.release(self)

    def advance(self) -> bool:
        """Accept one more token, or finish. Returns False if the job has to draw more first."""
        job, text = self.job, self._request.text
        error = job.error  # read first, since the tokens that came before it count
        if len(self._tokens) == self._limit:
            piece, reason = text.finish(), "length"
        elif job.accepted == len(job.drawn):
            if error:
                raise copy(error)  # or its traceback would keep the job alive
            return False
        elif (token := job.drawn[job.accepted]).id in self._request.end_tokens:
            piece, reason = text.finish(), "stop"
            self._whole = not text.stopped
        else:
            self._state.check_fits(len(self._state.tokens) + 1)
            self._state.tokens.append(token.id)
            self._tokens.append(token)
            self.events.append(token)
            job.accepted += 1
            piece, reason = text.push(token.id), None
        last = text.stopped or reason is not None
        if self._reply:
            self.events += self._reply.push(piece, last=last, whole=self._whole)
        elif piece:
            self._pieces.append(piece)
            self.events.append(Text(piece))
        if last:
            ended: FinishReason = (
                "tool_calls" if self._whole and self._reply and self._reply.calls else "stop"
            )
            self.finish_reason = "length" if reason == "length" and not text.stopped else ended
        return True

    def completion(self) -> Completion:
        job, prompt, draws = self.job, len(self._request.prompt), len(self.job.drawn)
        guiding = self._request.guide.seconds if self._request.guide else 0.0
        return Completion(
            text="".join(self._pieces),
            tokens=[token.id for token in self._tokens],
            finish_reason=self.finish_reason or "cancelled",
            seed=self._request.seed,
            usage=Usage(prompt, job.cached, len(self._tokens)),
            timings=Timings(
                *_timing(prompt - job.cached, job.prompt_seconds),
                *_timing(draws - 1, job.generation_seconds + guiding),
                *_timing(draws, job.sampling_seconds + guiding),
            ),
            logprobs=None if self._request.logprobs is None else list(self._tokens),
            tool_calls=list(self._reply.calls) if self._reply else [],
            reasoning="".join(self._reply.thought if self._reply else ()) or None,
            _schema=self._request.schema if self._whole and self.finish_reason == "stop" else None,
        )


def _timing(tokens: int, seconds: float) -> tuple[float, float]:
    return seconds, tokens / seconds if seconds > 0 else 0.0
