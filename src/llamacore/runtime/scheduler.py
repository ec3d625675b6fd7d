"""Continuous batching. There is no background loop: a caller that waits runs steps for everyone."""

import os
import time
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import closing
from copy import copy
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from llamacore.errors import LlamacoreError, OutOfMemoryError
from llamacore.runtime.engine import Engine
from llamacore.runtime.idle import IdlePages
from llamacore.runtime.jobs import Job, PrefillJob
from llamacore.runtime.planner import MOST_RUNNING, Chunk, Planner, least_draft_chance
from llamacore.runtime.sequence import SequenceState

_J = TypeVar("_J", bound=Job)


class _Abandoned(Exception):
    """Unwinds a step whose work is no longer wanted."""


def _any_ready(jobs: Collection[Job]) -> bool:
    return any(job.ready() for job in jobs)


class Scheduler:
    def __init__(self, engine: Engine, end_tokens: Collection[int], *, has_own_budget: bool) -> None:
        self._jobs: dict[Job, None] = {}  # in order of arrival
        self.engine, self.idle = engine, IdlePages(engine, self._jobs, has_own_budget=has_own_budget)
        self._planner = Planner(engine, self.idle, end_tokens)
        self._process = os.getpid()

    def submit(self, jobs: Collection[Job]) -> None:
        """Let the jobs share any caller's steps. Submitting one again changes nothing."""
        if self._process != os.getpid():  # the owners of the parent's jobs may be threads that are gone
            self._jobs.clear()
            self._process = os.getpid()
        for job in jobs:
            if not job.over:
                self._jobs[job] = None

    def wait(self, jobs: Collection[Job]) -> None:
        """Run steps, or sleep through those of other threads, until one of the jobs is ready."""
        self.engine.lock.refuse_reentry()
        while not _any_ready(jobs):
            self.advance(jobs)

    def advance(self, jobs: Collection[Job]) -> None:
        """Run one step or sleep through one, unless one of the jobs is ready."""
        self.submit(jobs)
        if (least_chance := least_draft_chance(len(jobs))) < 1:
            for job in jobs:
                job.prepare_draft(least_chance)
        if not self.engine.lock.attempt(partial(self._step, jobs)):
            self.engine.lock.sleep(unless=partial(_any_ready, jobs))

    def cancel(self, job: Job) -> None:
        """Stop a job. This never waits: if a step is running, that gives back the job's pages."""
        job.cancel()
        lock = self.engine.lock
        if job in self._jobs and (lock.reentered or not lock.attempt(self._retire)):
            lock.wake()

    def run(self, jobs: Iterable[_J]) -> Generator[_J, None, None]:
        """Run jobs side by side, taking more as there is room, and yield each when it has finished."""
        waiting, running = iter(jobs), list[_J]()
        try:
            while running := running + list(islice(waiting, MOST_RUNNING - len(running))):
                self.wait(running)
                for job in [job for job in running if job.over]:
                    if job.error:
                        raise copy(job.error)  # or its traceback would keep the job, and its pages, alive
                    running.remove(job)
                    yield job
        finally:
            for job in running:
                self.cancel(job)

    def complete(self, jobs: Iterable[Job]) -> None:
        with closing(self.run(jobs)) as finished:
            for _ in finished:
                pass

    def evaluate(self, state: SequenceState, tokens: list[int], outputs: int) -> NDArray[np.float32]:
        """Bring the state's cache up to `tokens`, and return the logits of the last `outputs`."""
        job = PrefillJob(state, tokens, outputs)
        self.complete([job])
        return job.rows

    def extend(self, state: SequenceState, ids: list[int], outputs: int) -> NDArray[np.float32]:
        """Append `ids` to the state's tokens, and return the logits of the last `outputs`."""
        rows: list[NDArray[np.float32]] = []

        def step_alone() -> None:
            """Planning a job would take a tenth as long as a GPU takes for a token."""
            if not self._jobs and state.can_extend(ids):
                rows.append(self._run_alone(state, ids, outputs))

        self.engine.lock.refuse_reentry()
        length = len(state.tokens)
        try:
            self.engine.lock.attempt(step_alone)
        except BaseException as error:
            state.tokens = state.tokens[:length]
            if not isinstance(error, OutOfMemoryError):  # for which a job makes room
                raise
        if not rows:
            rows.append(self.evaluate(state, history := state.tokens + ids, outputs))
            state.tokens = history
        return rows[0]

    def allocate(self, take_pages: Callable[[], object]) -> None:
        """Take pages outside any job, at the cost of idle ones."""
        self.idle.update_budget()
        if error := self.engine.lock.hold(lambda: self.idle.make_room(take_pages)):
            raise copy(error)

    def close(self) -> None:
        self.engine.close()
        if not self.engine.lock.reentered:
            self.engine.lock.attempt(self._retire)

    def _step(self, own: Collection[Job]) -> None:
        try:
            if not _any_ready(own) and (chunks := self._planner.plan(self._retire())):
                self._run(chunks, own)
        except _Abandoned:
            pass
        finally:
            self._retire()

    def _run(self, chunks: list[Chunk], own: Collection[Job]) -> None:
        def check() -> None:
            unwanted = sum(chunk.count if chunk.job.cancelled else -chunk.count for chunk in chunks)
            if unwanted >= 0 or all(job.cancelled for job in own):
                raise _Abandoned

        # What an observer sees must be of its own job alone.
        chunks = [chunk for chunk in chunks if chunk.job.state.observer][:1] or chunks
        if not (chunks := self._encode_images(chunks, check)):
            return
        spans = [chunk.job.span(chunk.count, chunk.draft) for chunk in chunks]
        start = time.perf_counter()
        results = self.engine.step(spans, check, chunks[0].job.state.observer)
        seconds = time.perf_counter() - start
        for chunk, rows in zip(chunks, results, strict=True):
            chunk.job.deliver(rows, seconds)
            chunk.job.share(self.idle.prefixes, chunk.count)

    def _run_alone(self, state: SequenceState, ids: list[int], outputs: int) -> NDArray[np.float32]:
        self.idle.add_context(state)
        self.idle.update_budget()
        return state.extend(ids, outputs)

    def _encode_images(self, chunks: list[Chunk], check: Callable[[], None]) -> list[Chunk]:
        """Encode one tile that a chunk lacks, and return the chunks that can run now.

        Other streams thus go on between the tiles of a large image.
        """
        lacking = [(chunk.job, tile) for chunk in chunks if (tile := chunk.job.unencoded(chunk.count))]
        if not lacking:
            return chunks
        (job, tile), start = lacking[0], time.perf_counter()

        def poll() -> None:
            check()
            if job.cancelled or self.engine.closed:
                raise _Abandoned

        try:
            tile.encode(poll)
        except (LlamacoreError, MemoryError, ValueError) as error:  # which must end this job alone
            job.fail(error)
        job.encoded(time.perf_counter() - start)
        return [chunk for chunk in chunks if not chunk.job.unencoded(chunk.count)]

    def _retire(self) -> list[Job]:
        """End the jobs that are over, and return the others."""
        jobs = []
        for job in self._jobs.copy():
            job.collect()
            if not job.over:
                jobs.append(job)
                continue
            job.end(self.idle.prefixes)
            if not job.state.disposable:
                self.idle.add_context(job.state)
            self._jobs.pop(job, None)
        while self.engine.closed and self.idle.prefixes.evict():
            pass
        return jobs
