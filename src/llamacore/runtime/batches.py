"""Many prompts in shared batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from llamacore.arguments import listed
from llamacore.completion import Completion
from llamacore.images.rows import tiles_in
from llamacore.progress import Progress, report
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.options import GenerateOptions, Unpack, check_options
from llamacore.runtime.planner import MOST_RUNNING
from llamacore.runtime.reading import Reading
from llamacore.runtime.request import CheckedRequest, Prompt


class Request:
    """A prompt for `Model.generate_many`, with options that override those of the call."""

    def __init__(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> None:
        self.prompt, self.options = prompt, dict[str, Any](options)

    def __repr__(self) -> str:
        options = (f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}{''.join(options)})"


def generate_many(
    runtime: Runtime,
    prompts: Iterable[Prompt | Request],
    options: Mapping[str, Any],
    progress: Progress,
    *,
    return_exceptions: bool,
) -> list[Any]:
    check_options(options)  # a misspelt one is no fault of an item
    shared = _rereadable(options)
    items = [_with_options(item, shared) for item in listed("prompts", prompts)]
    results: list[Completion | Exception | None] = [None] * len(items)

    def attempt(index: int, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:  # a logits processor may raise anything
            note_prompt(error, index)
            if not return_exceptions:
                raise
            results[index] = error

    def check(index: int) -> CheckedRequest | None:
        """Images take much memory, so a request that has any and must wait is made again in its turn."""
        request = CheckedRequest(runtime, items[index].prompt, items[index].options)
        return None if index >= MOST_RUNNING and tiles_in(request.prompt) else request

    def start(index: int) -> None:
        request = requests.pop(index) or CheckedRequest(runtime, items[index].prompt, items[index].options)
        running[index] = Reading(runtime, request, streams=False)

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
                    return list(results)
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
            results.clear()  # an exception's traceback leads back here, and that cycle would keep the model


def note_prompt(error: Exception, index: int) -> None:
    if hasattr(error, "add_note"):
        error.add_note(f"This is about the prompt at index {index}.")


def _with_options(item: Prompt | Request, options: dict[str, Any]) -> Request:
    if isinstance(item, Request):
        return _with_options(item.prompt, options | _rereadable(item.options))
    request = Request(item)
    request.options = options
    return request


def _rereadable(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
