"""The job that generates a reply."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.completion import Token
from llamacore.errors import ModelFileError
from llamacore.images.rows import without_rows
from llamacore.runtime.adapters import LoadedLora
from llamacore.runtime.branches import likely_branches
from llamacore.runtime.drafts import Drafter
from llamacore.runtime.jobs.job import Job
from llamacore.runtime.logprobs import PromptScores
from llamacore.runtime.prefixes import PrefixCache
from llamacore.runtime.sequence import SequenceState

if TYPE_CHECKING:
    from llamacore.text.constraints.matcher import Matcher
    from llamacore.text.constraints.reasoning_budget import ReasoningBudget

# How far decoding runs ahead of its reader. The cache can take back this many tokens even after a shift.
LOOKAHEAD = _core.PAGE_TOKENS
_MOST_DRAFT_TOKENS = 15
_MOST_RECURRENT_DRAFT_TOKENS = 7  # each needs a copy of the state


class Decoding(NamedTuple):
    """How a reply is sampled. It lasts for the whole reply, which may take several jobs."""

    samples: _core.SampleStream
    matcher: Matcher | ReasoningBudget | None
    logprobs: list[Token] | None  # gains an entry for each sampled token, if they were asked for
    prompt_scores: PromptScores | None
    seconds: dict[str, float]  # spent on "prefill", "decode" and "sampling"


class DecodeJob(Job):
    """Appends sampled tokens to the prompt, until the reply has `limit` of them or ends.

    `reply` has those of an earlier job that this one goes on from, of which the last is not yet accepted.
    """

    def __init__(
        self,
        state: SequenceState,
        prompt: list[int],
        reply: list[int],
        limit: int,
        decoding: Decoding,
        drafter: Drafter | None,
        lora: LoadedLora | None,
        salt: str | None,
    ) -> None:
        super().__init__(state, prompt + reply, lora, reuses=True, salt=salt)
        self.prompt_length = len(prompt)
        self._text = without_rows(self.tokens)  # what a drafter sees; the same list if there are no images
        self._image_rows = len(self.tokens) - len(self._text)
        self.accepted = max(0, len(reply) - 1)  # of the sampled tokens, by the reader
        self._inherited = len(reply)
        self._limit, self._drafter = limit, drafter
        self._samples, self._matcher, self._logprobs, scores, self._seconds = decoding
        self._scores = scores if scores and scores.missing else None  # while the prompt is being scored
        self._draft_masks: list[bytes] = []
        self.policy, self._head_drafts = drafter.policy if drafter else None, (0, 1.0)

    @property
    def sampled(self) -> int:
        return len(self.tokens) - self.prompt_length

    def ready(self) -> bool:
        return self.over or self.sampled > self.accepted

    @property
    def paused(self) -> bool:
        return self.sampled >= self.accepted + LOOKAHEAD

    @property
    def decoding(self) -> bool:
        return self.sampled > self._inherited

    @property
    def next_output(self) -> int:
        return self._scores.next_row if self._scores else len(self.tokens) - 1

    def until_stop(self) -> int:
        """A span that samples has no logits but its last token's, so scoring stops before that token."""
        count = super().until_stop()
        return min(count, len(self.tokens) - 1 - self.state.position) if self._scores else count

    def accept(self) -> None:
        self.accepted += 1

    def sample(self) -> bool:
        """Sample from any logits that a step has left to the owner. Returns whether there were some."""
        return False

    def collect(self) -> None:
        self._seconds["sampling"] = self._samples.seconds
        if new := self._samples.since(self.sampled):
            if self._logprobs is not None:
                self._logprobs[self.sampled :] = [Token(id, logprob, dict(best)) for id, logprob, best in new]
            self.tokens += [id for id, _, _ in new]
        if self._image_rows:
            self._text += self.tokens[self._image_rows + len(self._text) :]
        if self._scores:
            if self._scores.missing:
                return
            self._scores = None
        try:
            if self._samples.ended or self.sampled >= self._limit:
                self._samples.check()
                self.finished = True
            elif self._matcher and self.decoding and not self.over:
                self._matcher.mask(self._reply)
        except Exception as error:  # which must end this job alone, and not the step
            self.fail(error)

    def admit(self, end_tokens: Collection[int]) -> None:
        super().admit(end_tokens)
        if not self.decoding:
            if self.state.engine.traits.forgets:
                for length in likely_branches(self.tokens, len(self.state.sequence), end_tokens):
                    self._stop_at(length)
            self._checkpoint()

    def prepare_draft(self, least_chance: float) -> None:
        if (drafter := self._drafter) and self.decoding and not self.paused:
            drafter.prepare(self._text, self._most_draft_tokens(), least_chance)

    def draft(self, most: int, least_chance: float) -> list[int]:
        if self._drafter is None or not self.decoding:
            return []
        most = min(most, self._most_draft_tokens(), self.state.room - 1)
        if self._matcher is None:
            return self._drafter.propose(self._text, most, least_chance)
        reply = self._reply
        forced = self._matcher.forced_tokens(reply)[: max(most, 0)]
        draft = (
            forced
            or self._drafter.propose(self._text, most, least_chance)
            or self._drafter.ask_head(self.state.sequence, self.tokens[-1], most, least_chance)
        )
        self._draft_masks = self._matcher.masks(reply, draft)
        return draft[: len(self._draft_masks) - 1]

    def allow_head(self, most: int, least_chance: float) -> None:
        self._head_drafts = most, least_chance

    def encoded(self, seconds: float) -> None:
        self._seconds["prefill"] += seconds

    def _span(self, tokens: list[int], draft: list[int]) -> _core.Span:
        sequence, count = self.state.sequence, len(tokens)
        (most_drafts, least_chance), self._head_drafts = self._head_drafts, (0, 1.0)
        tokens = tokens + draft
        if self._scores or count < self.pending:
            outputs = max(0, self.state.position + count - self.next_output) if self._scores else 0
            return _core.Span(sequence, tokens, outputs, policy=self.policy)
        outputs = 1 + len(draft)
        most = min(self._most_samples(), self.sampled + 1 + self.state.room - count)
        if self._matcher:
            self._samples.allow(self._draft_masks if draft else [self._matcher.mask(self._reply)])
            most = 0  # the step must not go on without a mask
        # Keywords would nearly double the time of this call.
        return _core.Span(
            sequence,
            tokens,
            outputs,
            self._samples,
            most,
            0,
            "logits",
            self.policy,
            most_drafts,
            least_chance,
        )

    def deliver(self, rows: NDArray[np.float32], seconds: float) -> None:
        self._seconds["decode" if self.sampled else "prefill"] += seconds
        if self._scores:
            try:
                self._scores.take(rows)
            except ModelFileError as error:
                self.fail(error)
        elif not self.decoding and self.pending == 0:
            self._checkpoint()
        self.collect()

    def end(self, prefixes: PrefixCache) -> None:
        self._drafter = self._matcher = None
        super().end(prefixes)

    @property
    def _reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def _checkpoint(self) -> None:
        """At both ends of the prompt: the next may differ from it, or spell the reply in other tokens."""
        state = self.state
        may_shift = self.prompt_length + self._limit > state.config.size + 1
        if not state.disposable and (may_shift or state.engine.traits.forgets):
            state.checkpoint()

    def _most_samples(self) -> int:
        """The first token goes to its reader at once."""
        return min(self._limit, self.accepted + LOOKAHEAD) if self.decoding else self.sampled + 1

    def _most_draft_tokens(self) -> int:
        most = _MOST_RECURRENT_DRAFT_TOKENS if self.state.engine.traits.recurrent else _MOST_DRAFT_TOKENS
        return min(most, self._most_samples() - self.sampled - 1)
