"""Which jobs run in the next step, with how many tokens, and in whose memory."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import count as counter

from llamacore._core import MOST_HEAD_DRAFTS, PAGE_TOKENS
from llamacore.errors import OutOfMemoryError
from llamacore.runtime.engine import Engine
from llamacore.runtime.idle import IdlePages
from llamacore.runtime.jobs import Job
from llamacore.runtime.prefixes import whole_pages
from llamacore.runtime.sequence import common_prefix

MOST_RUNNING = 64

# Chunked prefill: beside running streams, prompts get this share of a batch, which keeps the kernels busy.
# Each one that is about to become a stream brings a share of its own, or a crowd would be slow to get in.
_PREFILL_SHARE = 1 / 8


def least_draft_chance(sequences: int) -> float:
    """A draft token is worth verifying at this chance. More sequences leave less idle arithmetic to spend."""
    return 0.35 + 0.1 * (sequences - 1)


@dataclass(slots=True)
class Chunk:
    """One job's part of a step: its next `count` tokens, and then any draft tokens."""

    job: Job
    count: int
    draft: list[int] = field(default_factory=list)


class Planner:
    """Needs the engine lock. Jobs come oldest first, and an older one has the better claim to memory."""

    def __init__(self, engine: Engine, idle: IdlePages, end_tokens: Collection[int]) -> None:
        self._engine, self._idle, self._end_tokens = engine, idle, end_tokens
        self._steps = counter(1)

    def plan(self, jobs: list[Job]) -> list[Chunk]:
        """The chunks have their pages. A job that can never get any has failed instead."""
        self._idle.update_budget()
        running = self._admit(jobs)
        if not self._engine.traits.causal:
            counts = self._whole_texts(running)
        elif len(jobs) == len(running) == 1:  # on a small model, each line here is felt
            counts = {jobs[0]: min(jobs[0].until_stop(), self._engine.batch_size)}
        else:
            counts = self._divide(running, beside_streams=any(job.decoding for job in jobs))
        counts = {job: job.whole_tiles(count) for job, count in counts.items()}
        chunks = [
            Chunk(job, counts[job]) for job in jobs if job in counts and self._reserve(job, counts[job], jobs)
        ]
        step = next(self._steps)
        for chunk in chunks:
            chunk.job.scheduled(step)
        self._speculate(chunks)
        return chunks

    def _admit(self, jobs: list[Job]) -> list[Job]:
        """The jobs that may run. A new one waits until its prompt fits beside theirs."""
        core, prefixes = self._engine.core, self._idle.prefixes
        running = [job for job in jobs if job.admitted and not job.paused]
        for job in running:
            job.catch_up(prefixes)
        waiting = [job for job in jobs if not (job.admitted or job.paused)]
        needed = sum(map(_bytes_to_come, running)) if waiting else 0
        for job in waiting:
            if len(running) >= MOST_RUNNING:
                break
            job.catch_up(prefixes)
            if error := self._hopeless(job):
                job.fail(error)
                continue
            needed += _bytes_to_come(job) if len(jobs) > 1 else 0
            while running and core.cache_bytes_used + needed > core.cache_bytes:
                if not prefixes.evict():
                    return running
            job.admit(self._end_tokens)
            running.append(job)
        return running

    def _hopeless(self, job: Job) -> OutOfMemoryError | None:
        tokens, core = min(len(job.tokens), job.state.config.size), self._engine.core
        needed = job.state.sequence.bytes_for(tokens)
        while needed > core.cache_bytes:
            if not self._idle.raise_budget():
                return OutOfMemoryError(
                    f"the KV cache of {tokens} tokens needs {needed} bytes, and its budget is "
                    f"{core.cache_bytes}. Raise cache_bytes, or use a shorter text or a quantized cache_type"
                )
        return None

    def _whole_texts(self, running: list[Job]) -> dict[Job, int]:
        """An encoder attends in both directions, so it takes each text whole. A long one goes alone."""
        counts: dict[Job, int] = {}
        room = self._engine.batch_size
        for job in running:
            if counts and job.pending > room:
                break
            counts[job], room = job.pending, room - job.pending
        return counts

    def _divide(self, running: list[Job], *, beside_streams: bool) -> dict[Job, int]:
        """Prompts go in order, those that fit one step first. Single tokens take the rest in rotation."""
        batch = self._engine.batch_size
        shares = max(1, sum(1 < job.pending <= batch for job in running))
        room = max(1, int(batch * min(1, shares * _PREFILL_SHARE))) if beside_streams else batch
        counts: dict[Job, int] = {}
        for job in sorted((job for job in running if job.pending > 1), key=lambda job: job.pending > room):
            leaders = {other: length for other in counts if (length := _prefix_to_await(other, job))}
            for other, length in leaders.items():
                other.stop_near(length)
                counts[other] = min(counts[other], other.until_stop())
            if room > 0 and not leaders:
                counts[job] = min(job.until_stop(), room)
                room -= counts[job]
        singles = sorted((job for job in running if job.pending == 1), key=lambda job: job.last_step)
        excess = sum(counts.values()) + min(len(singles), batch // 2) - batch
        for job in reversed(list(counts)):  # a whole batch of prompts leaves room for them
            cut = max(0, min(excess, counts[job] - 1))
            counts[job], excess = counts[job] - cut, excess - cut
        return counts | dict.fromkeys(singles[: batch - sum(counts.values())], 1)

    def _reserve(self, job: Job, count: int, jobs: list[Job]) -> bool:
        """Take the job's pages. Idle pages give way first, then what only saves time, then jobs that wait,
        and then younger ones.
        """
        while job.admitted and (error := self._idle.make_room(lambda: job.state.sequence.reserve(count))):
            holders = [other for other in jobs if other.admitted or len(other.state.sequence)]
            if self._release_drafts(holders):
                continue
            if with_checkpoints := [other for other in holders if other.state.checkpoints]:
                with_checkpoints[-1].state.checkpoints = []
            elif holders == [job]:
                job.fail(error)
                return False
            else:
                waiting = [other for other in holders if other.paused or not other.admitted]
                (waiting or holders[holders.index(job) :])[-1].preempt()
        return job.admitted

    def _speculate(self, chunks: list[Chunk]) -> None:
        room, least_chance = self._engine.batch_size - len(chunks), least_draft_chance(len(chunks))
        drafts = (
            least_chance < 1
            and any(chunk.job.decoding for chunk in chunks)
            and not any(chunk.job.pending > 1 for chunk in chunks)
        )
        for chunk in chunks:
            if drafts and (draft := chunk.job.draft(room, least_chance)):
                chunk.draft = draft if self._reserve_drafts(chunk, len(draft)) else []
                room -= len(chunk.draft)
            elif chunk.job.policy:  # the head follows the sequence even while it drafts nothing
                most = min(room, MOST_HEAD_DRAFTS) if drafts else 0
                self._reserve_drafts(chunk, most)  # the engine decides how many pay, and how many fit
                chunk.job.allow_head(most, least_chance)
                room -= most

    def _reserve_drafts(self, chunk: Chunk, drafts: int) -> bool:
        """Take the memory for so many draft tokens, and for the draft head. Only prefixes give way to it."""
        sequence, core = chunk.job.state.sequence, self._engine.core
        if chunk.job.policy:
            self._idle.make_room(partial(core.reserve_head, sequence, chunk.count + drafts), urgent=False)
        return not self._idle.make_room(partial(sequence.reserve, chunk.count + drafts, drafts), urgent=False)

    def _release_drafts(self, jobs: list[Job]) -> bool:
        """Give back the memory that speculation holds. Returns whether there was any."""
        before = self._engine.core.cache_bytes_used
        for job in jobs:
            job.state.sequence.drop_spare_states()
            job.state.sequence.drop_draft_cache()
        return self._engine.core.cache_bytes_used < before


def _bytes_to_come(job: Job) -> int:
    """For the rest of its tokens, and a page to grow into."""
    sequence = job.state.sequence
    missing = sequence.bytes_for(len(job.tokens)) - sequence.bytes_for(len(sequence))
    return missing + PAGE_TOKENS * sum(table[0] for table in sequence.page_tables)


def _prefix_to_await(leader: Job, job: Job) -> int:
    """The length of a prefix that `leader` is computing and `job` had better wait for, or 0."""
    mine, theirs = job.state, leader.state
    if not (job.reuses and leader.reuses and theirs.shares):
        return 0
    if (mine.cache_key, job.salt) != (theirs.cache_key, leader.salt):
        return 0
    shared = min(
        common_prefix(mine.target, theirs.target),
        job.next_output - mine.skipped,
        mine.config.size,
        theirs.config.size,
    )
    return shared if whole_pages(shared) > max(len(mine.sequence), len(theirs.sequence)) else 0
