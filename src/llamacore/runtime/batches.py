"""Many prompts, or many continuations of one, in shared batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacore.arguments import listed, token_ids
from llamacore.completion import Completion
from llamacore.errors import ContextOverflowError, LlamacoreError
from llamacore.images.rows import tiles_in
from llamacore.lora import Lora
from llamacore.progress import Progress, report
from llamacore.runtime.jobs import PrefillJob
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.planner import MOST_RUNNING
from llamacore.runtime.reading import Reading
from llamacore.runtime.request import CheckedRequest, Prompt, Tokens, encode_prompt

_REQUEST_ERRORS = (LlamacoreError, OSError, TypeError, ValueError)  # an image's file may be missing


class Request:
    """A prompt for `Model.generate_many`, with options that override those of the call."""

    def __init__(self, prompt: Prompt, **options: Any) -> None:
        self.prompt, self.options = prompt, options

    def __repr__(self) -> str:
        options = (f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}{''.join(options)})"


def generate_many(
    runtime: Runtime,
    prompts: Iterable[Prompt | Request],
    options: dict[str, Any],
    progress: Progress,
    *,
    return_exceptions: bool,
) -> list[Any]:
    shared = _rereadable(options)
    items = [_with_options(item, shared) for item in listed("prompts", prompts)]
    results: list[Completion | Exception | None] = [None] * len(items)

    def attempt(index: int, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except _REQUEST_ERRORS as error:
            if not return_exceptions:
                if hasattr(error, "add_note"):
                    error.add_note(f"This is about the prompt at index {index}.")
                raise
            results[index] = error

    def check(index: int) -> CheckedRequest | None:
        """Images take much memory, so a request that has any and must wait is made again in its turn."""
        request = CheckedRequest(runtime, items[index].prompt, items[index].options)
        return None if index >= MOST_RUNNING and tiles_in(request.prompt) else request

    def start(index: int) -> None:
        request = requests.pop(index) or CheckedRequest(runtime, items[index].prompt, items[index].options)
        running[index] = Reading(runtime, request)

    requests = {index: attempt(index, partial(check, index)) for index in range(len(items))}
    waiting = (index for index in range(len(items)) if results[index] is None)
    running: dict[int, Reading] = {}
    with report(progress, len(items), "generating", "prompt") as advance:
        if refused := sum(result is not None for result in results):
            advance(refused)
        try:
            while True:
                while len(running) < MOST_RUNNING and (index := next(waiting, -1)) >= 0:
                    attempt(index, partial(start, index))
                    if index not in running:
                        advance(1)
                if not (before := len(running)):
                    return results
                for index, reading in list(running.items()):
                    if attempt(index, partial(reading.advance, to_end=True, waits=False)) is not False:
                        results[index] = results[index] or reading.result
                        del running[index]
                        advance(1)
                if len(running) == before:
                    runtime.scheduler.wait([reading.job for reading in running.values()])
        finally:
            for reading in running.values():
                reading.close()


def _with_options(item: Prompt | Request, options: dict[str, Any]) -> Request:
    if isinstance(item, Request):
        return _with_options(item.prompt, options | _rereadable(item.options))
    request = Request(item)
    request.options = options
    return request


def _rereadable(options: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}


def score(
    runtime: Runtime, prompt: Prompt, continuations: Iterable[str | Tokens], lora: Lora | None
) -> NDArray[np.float32]:
    runtime.check_generates()
    adapter = runtime.loras.get(lora)
    start = encode_prompt(runtime, prompt, None, {}, runtime.context_size)
    endings = [_ending(runtime, prompt, start, item) for item in listed("continuations", continuations)]
    if (length := len(start) + max(map(len, endings), default=0)) > runtime.context_size:
        raise ContextOverflowError(
            f"the prompt and its longest continuation have {length} tokens, and the context holds "
            f"{runtime.context_size}. Shorten them, or raise context_size"
        )
    logprobs = [np.zeros(len(ending)) for ending in endings]

    def take(index: int, first: int, logits: NDArray[np.float32]) -> None:
        for i, row in enumerate(logits, first):
            shifted = row - row.max()
            logprobs[index][i] = shifted[endings[index][i]] - np.log(np.exp(shifted).sum(dtype=np.float64))

    def job(tokens: list[int], outputs: int, index: int) -> PrefillJob:
        state = runtime.disposable_state()
        return PrefillJob(state, tokens, outputs, take=partial(take, index), lora=adapter, reuses=True)

    if len(start) > 1 and len(endings) > 1:  # the continuations then find the prompt in the prefix cache
        runtime.scheduler.complete([job(start[:-1], 0, 0)])
    runtime.scheduler.complete(
        job(start + ending[:-1], len(ending), index) for index, ending in enumerate(endings) if ending
    )
    return np.array([each.sum() for each in logprobs], np.float32)


def _ending(runtime: Runtime, prompt: Prompt, start: list[int], continuation: str | Tokens) -> list[int]:
    """A text is cut into tokens as it would be after the prompt, unless that changes the prompt's own."""
    if not isinstance(continuation, str):
        return token_ids("a continuation", continuation, runtime.vocab_size)
    encode = partial(runtime.tokenizer.encode, limit=runtime.context_size)
    if isinstance(prompt, str) and (whole := encode(prompt + continuation))[: len(start)] == start:
        ids = whole[len(start) :]
    else:
        ids = encode(continuation, add_special=False, parse_special=isinstance(prompt, str))
    return token_ids("a continuation", ids, runtime.vocab_size)
