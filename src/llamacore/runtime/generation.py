"""One request's way from its prompt to its last token: stop conditions, text, events and the result."""

from collections import deque
from copy import copy

from llamacore.completion import Completion, Event, FinishReason, Timings, Token, Usage
from llamacore.errors import ContextOverflowError
from llamacore.runtime.jobs import DecodeJob, ProcessedJob
from llamacore.runtime.request import CheckedRequest
from llamacore.runtime.scheduler import Scheduler
from llamacore.runtime.sequence import SequenceState
from llamacore.text.replies.events import Text, runnable


class Generation:
    """The job samples ahead, but tokens are accepted here one by one, so no result depends on the clock.

    Unless it `streams`, it makes no events.
    """

    def __init__(
        self, scheduler: Scheduler, state: SequenceState, request: CheckedRequest, streams: bool
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.events: deque[Event] = deque()
        self._scheduler, self._state, self._request, self._streams = scheduler, state, request, streams
        self._limit = state.config.size if request.max_tokens is None else request.max_tokens
        self._reply = request.reply()
        self._pieces: list[str] = self._reply.said if self._reply else []
        self._whole = False  # the model ended it
        self._stop_string: str | None = None
        self._end_token: Token | None = None
        self._decoding = request.decoding()
        self.job = self._first_job = self._job(request.prompt, [])

    @property
    def prompt_logprobs(self) -> list[Token] | None:
        return self._decoding.prompt_scores.result if self._decoding.prompt_scores else None

    @property
    def _scoring(self) -> bool:
        return self._decoding.prompt_scores is not None and self.prompt_logprobs is None

    def start(self) -> None:
        self._state.tokens, self._state.forgotten = list(self._request.prompt), self._request.forgotten

    def advance(self) -> bool:
        """Go on by one token, or finish. Returns False if the job needs another step first."""
        job, text = self.job, self._request.text
        error = job.error  # read first, since the tokens that came before it count
        if job.accepted == self._limit and not self._scoring:
            piece, reason = text.finish(), "length"
        elif job.accepted == job.sampled:
            if error:
                raise copy(error)  # or its traceback would keep the job alive
            return job.sample()
        elif (token := job.tokens[job.prompt_length + job.accepted]) in self._request.end_tokens:
            piece, reason = text.finish(), "stop"
            self._whole, self._stop_string = True, self._request.stop_tokens.get(token)
            self._end_token = self._described(token)
        elif len(self._state.tokens) >= self._state.config.size and not self._overflow():
            piece, reason = text.finish(), "length"
        else:
            self._state.tokens.append(token)
            if self._streams:
                self.events.append(self._described(token))
            self.job.accept()
            piece, reason = text.push(token), None
        if self._reply:
            events = self._reply.push(piece, last=reason is not None, whole=self._whole)
            if self._streams:
                self.events += events
        elif piece:
            self._pieces.append(piece)
            if self._streams:
                self.events.append(Text(piece))
        if found := (self._reply or text).stops.found:
            self._whole, self.finish_reason, self._stop_string = False, "stop", found
        elif reason == "length":
            self.finish_reason = "length"
        elif reason:
            self.finish_reason = "tool_calls" if self._reply and self._reply.calls else "stop"
        return True

    def completion(self) -> Completion:
        job, prompt = self.job, len(self._request.prompt)
        cached = 0 if self._decoding.prompt_scores else self._first_job.cached
        matcher, logprobs, seconds = self._decoding.matcher, self._decoding.logprobs, self._decoding.seconds
        masking = matcher.seconds if matcher else 0.0
        return Completion(
            text="".join(self._pieces),
            tokens=job.tokens[job.prompt_length : job.prompt_length + job.accepted],
            finish_reason=self.finish_reason or "cancelled",
            seed=self._request.seed,
            usage=Usage(prompt, cached, job.accepted, self._state.dropped),
            timings=Timings(
                *_timing(prompt - cached, seconds["prefill"]),
                *_timing(job.sampled - 1, seconds["decode"] + masking),
                *_timing(job.sampled, seconds["sampling"] + masking),
            ),
            logprobs=None if logprobs is None else logprobs[: job.accepted],
            tool_calls=runnable(self._reply.calls, self._request.functions) if self._reply else [],
            reasoning="".join(self._reply.thought if self._reply else ()) or None,
            prompt_logprobs=self.prompt_logprobs,
            end_token=self._end_token,
            _schema=self._request.schema if self._whole and self.finish_reason == "stop" else None,
            stop_string=self._stop_string,
        )

    def _described(self, token: int) -> Token:
        """The next token to accept."""
        logprobs = self._decoding.logprobs
        return Token(token) if logprobs is None else logprobs[self.job.accepted]

    def _job(self, prompt: list[int], reply: list[int]) -> DecodeJob:
        request, config, limit = self._request, self._state.config, self._limit
        if request.overflow != "shift":  # a full context still samples once, since that may end the text
            limit = min(limit, config.size - len(prompt) + 1)
        drafter = request.drafter(config)
        arguments = self._state, prompt, reply, limit, self._decoding, drafter, request.lora, request.salt
        return (
            DecodeJob(*arguments)
            if request.processor is None
            else ProcessedJob(request.processor, *arguments)
        )

    def _overflow(self) -> bool:
        """Whether the reply goes on in a full context: by a shift, or without a chat's oldest turns."""
        state, request, job = self._state, self._request, self.job
        if request.overflow == "error":
            raise state.overflow_error(len(state.tokens) + 1)
        if request.overflow == "shift" or request.refit is None:
            return request.overflow == "shift"
        reply = job.tokens[job.prompt_length :]
        try:
            prompt, state.forgotten = request.refit(state.config.size - len(reply))
        except ContextOverflowError:
            return False
        self._scheduler.cancel(job)
        self.job, state.tokens = self._job(prompt, reply), prompt + reply[:-1]
        return True


def _timing(tokens: int, seconds: float) -> tuple[float, float]:
    return seconds, tokens / seconds if seconds > 0 else 0.0
