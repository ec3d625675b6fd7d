"""How likely some continuations of a prompt are: `score` and `classify`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacore.arguments import listed, token_ids, unboxed
from llamacore.errors import ContextOverflowError
from llamacore.images.rows import tiles_in
from llamacore.lora import Lora
from llamacore.progress import Progress, report
from llamacore.runtime.adapters import LoadedLora
from llamacore.runtime.batches import note_prompt
from llamacore.runtime.jobs import PrefillJob
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.logprobs import log_total
from llamacore.runtime.planner import MOST_RUNNING
from llamacore.runtime.request import Prompt, Tokens, encode_prompt, is_chat, positions
from llamacore.runtime.sequence import SequenceState, common_prefix
from llamacore.text.replies.plan import ReplyPlan
from llamacore.text.templates.messages import Message

_BATCHES_IN_A_GROUP = 8  # prompts keep their KV cache until all of their group are scored


class _Question(NamedTuple):
    start: list[int]
    endings: Sequence[tuple[int, ...]]


def score(
    runtime: Runtime, prompt: Prompt, continuations: Iterable[str | Tokens], lora: Lora | None
) -> NDArray[np.float32]:
    runtime.check_generates()
    adapter = runtime.loras.get(lora)
    start = encode_prompt(runtime, prompt, None, {}, runtime.context_size)
    endings = [_ending(runtime, prompt, start, item) for item in listed("continuations", continuations)]
    [logprobs] = _logprobs(runtime, [_fitting(runtime, start, endings)], adapter)
    return logprobs.astype(np.float32)


def classify(
    runtime: Runtime, prompts: Iterable[Prompt], labels: Iterable[str], lora: Lora | None, progress: Progress
) -> NDArray[np.float32]:
    runtime.check_generates()
    adapter, items, names = runtime.loras.get(lora), listed("prompts", prompts), _checked_labels(labels)
    distinct: dict[Any, Any] = {}  # most prompts have the same endings

    def question(index: int) -> _Question:
        try:
            start, endings = _labelled(runtime, unboxed(items[index]), names)
        except Exception as error:
            note_prompt(error, index)
            raise
        return _Question(start, distinct.setdefault(endings, endings))

    # All are checked first. Images take much memory, so a prompt that has any is encoded again in its turn.
    checked = [None if tiles_in(each.start) else each for each in map(question, range(len(items)))]
    results, done = np.empty((len(items), len(names)), np.float32), 0
    with report(progress, len(items), "classifying", "prompt") as advance:
        for group in _groups(runtime, (each or question(index) for index, each in enumerate(checked))):
            for (_, endings), logprobs in zip(group, _logprobs(runtime, group, adapter), strict=True):
                results[done], done = _shares(endings, logprobs), done + 1
            advance(len(group))
    return results


def _checked_labels(labels: Iterable[str]) -> list[str]:
    if not (names := listed("labels", labels)):
        raise ValueError("labels is empty; give the texts to choose from")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"labels must be strings, not {name!r}")
        if not name:
            raise ValueError("a label cannot be empty")
    return names


def _labelled(runtime: Runtime, prompt: Prompt, labels: list[str]) -> _Question:
    """Each label is encoded along with the prompt, and the question starts with what all results share.

    So a text may end in a space that becomes part of a label's first token.
    """
    tokenizer, size = runtime.tokenizer, runtime.context_size
    if is_chat(prompt):
        wholes = _answered(runtime, prompt, labels)
    else:
        start = encode_prompt(runtime, prompt, None, {}, size)
        joined = (
            (tokenizer.encode(prompt + label, limit=size) for label in labels)
            if isinstance(prompt, str)
            else ()
        )
        wholes = list(joined)
        if not wholes or not _shared(wholes):
            wholes = [[*start, *_ending(runtime, prompt, start, label)] for label in labels]
    shared, seen = _shared(wholes), dict[tuple[int, ...], str]()
    for label, whole in zip(labels, wholes, strict=True):
        if (ending := tuple(token_ids("a label", whole[shared:], runtime.vocab_size))) in seen:
            raise ValueError(f"the labels {seen[ending]!r} and {label!r} are the same to the model")
        seen[ending] = label
    return _fitting(runtime, positions("the prompt", wholes[0][:shared], runtime), tuple(seen))


def _answered(runtime: Runtime, messages: Sequence[Message], labels: list[str]) -> list[list[int]]:
    """The template itself writes all that comes before an answer, such as the marks of empty reasoning."""
    switch = ReplyPlan(runtime.tokenizer, {"thinking": False}, is_chat=True).variables
    encode, size = runtime.tokenizer.encode_chat, runtime.context_size
    turns = runtime.images.attach(messages)

    def answer(text: str) -> list[int]:
        reply = {"role": "assistant", "content": text}
        return encode([*turns, reply], continue_final_message=True, limit=size, **switch)

    wholes = list(map(answer, labels))
    if False in switch.values():  # some templates write those marks only in a generation prompt
        bare, opened = answer(""), encode(turns, limit=size, **switch)
        if all(each[: len(bare)] == bare for each in (opened, *wholes)):
            return [opened + whole[len(bare) :] for whole in wholes]
    return wholes


def _shared(wholes: list[list[int]]) -> int:
    """The length of their common start, short of the last token of any."""
    return min(common_prefix(wholes[0], whole[:-1]) for whole in wholes)


def _shares(endings: Sequence[tuple[int, ...]], logprobs: NDArray[np.float64]) -> NDArray[np.float64]:
    """A text that starts with several labels, such as "1" and "10", counts only for the longest."""
    chances = np.exp(logprobs - logprobs.max())
    own, places = chances.copy(), {ending: index for index, ending in enumerate(endings)}
    for ending, chance in zip(endings, chances, strict=True):
        starts = (ending[:length] for length in range(len(ending) - 1, 0, -1))
        if shorter := next((start for start in starts if start in places), None):
            own[places[shorter]] -= chance
    return np.asarray(own.clip(0) / own.clip(0).sum())


def _ending(
    runtime: Runtime, prompt: Prompt, start: list[int], continuation: str | Tokens
) -> tuple[int, ...]:
    """A text is cut into tokens as it would be after the prompt, unless that changes the prompt's own."""
    if isinstance(continuation, str):
        encode = partial(runtime.tokenizer.encode, limit=runtime.context_size)
        if isinstance(prompt, str) and (whole := encode(prompt + continuation))[: len(start)] == start:
            continuation = whole[len(start) :]
        else:
            continuation = encode(continuation, add_special=False, parse_special=isinstance(prompt, str))
    return tuple(token_ids("a continuation", continuation, runtime.vocab_size))


def _fitting(runtime: Runtime, start: list[int], endings: Sequence[tuple[int, ...]]) -> _Question:
    if (length := len(start) + max(map(len, endings), default=0)) > runtime.context_size:
        raise ContextOverflowError(
            f"the prompt and its longest continuation have {length} tokens, and the context holds "
            f"{runtime.context_size}. Shorten them, or raise context_size"
        )
    return _Question(start, endings)


def _groups(runtime: Runtime, questions: Iterable[_Question]) -> Iterator[list[_Question]]:
    group, tokens = [], 0
    for question in questions:
        group.append(question)
        tokens += len(question.start)
        if len(group) == MOST_RUNNING or tokens >= _BATCHES_IN_A_GROUP * runtime.engine.batch_size:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _logprobs(
    runtime: Runtime, questions: list[_Question], lora: LoadedLora | None
) -> list[NDArray[np.float64]]:
    """Of each ending. The prompts run first, and then the longer endings branch off from their KV caches."""
    trees = [_Tree(runtime, question, lora) for question in questions if question.endings]
    runtime.scheduler.complete(tree.trunk() for tree in trees)
    runtime.scheduler.complete(job for tree in trees for job in tree.branches())
    return [np.array([each.sum() for each in tree.logprobs]) for tree in trees] or [np.empty(0)]


class _Tree:
    """The jobs of one question. Endings that differ only in their last token share one."""

    def __init__(self, runtime: Runtime, question: _Question, lora: LoadedLora | None) -> None:
        self._runtime, (self._start, self._endings), self._lora = runtime, question, lora
        self.logprobs = [np.zeros(len(ending)) for ending in self._endings]
        # The endings' indexes, by all but their last token.
        self._paths: dict[tuple[int, ...], list[int]] = {}
        for index, ending in enumerate(self._endings):
            if len(ending) > 1:
                self._paths.setdefault(ending[:-1], []).append(index)
        self._state = runtime.disposable_state()
        self._state.disposable = not self._paths

    def trunk(self) -> PrefillJob:
        return self._job(self._state, (), [index for index, ending in enumerate(self._endings) if ending])

    def branches(self) -> Iterator[PrefillJob]:
        for path, indexes in self._paths.items():
            job = self._job(self._runtime.disposable_state(), path, indexes)
            job.origin = self._state
            yield job

    def _job(self, state: SequenceState, path: tuple[int, ...], indexes: list[int]) -> PrefillJob:
        def take(first: int, rows: NDArray[np.float32]) -> None:
            for place, logits in enumerate(rows, first + bool(path)):
                total = log_total(logits)
                for index in indexes:
                    self.logprobs[index][place] = float(logits[self._endings[index][place]]) - total

        return PrefillJob(
            state, [*self._start, *path], len(path) or 1, take=take, lora=self._lora, reuses=True
        )
