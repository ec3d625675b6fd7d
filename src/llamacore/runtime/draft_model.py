"""The option `draft`, and draft tokens from a smaller model, which runs them as jobs of its own scheduler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llamacore.errors import OutOfMemoryError
from llamacore.runtime.drafts import LEARNING_RATE, Drafter, HeadDrafter, NgramDrafter
from llamacore.runtime.loaded import LoadedModel, Runtime, generator_of
from llamacore.runtime.sequence import CacheConfig, SequenceState, common_prefix


def drafters(runtime: Runtime, draft: Any, *, with_head: bool) -> Callable[[CacheConfig], Drafter | None]:
    """Checks the option `draft`, and returns what makes the drafter of each job."""
    engine, automatic = runtime.engine, isinstance(draft, str) and draft == "auto"
    # Where a token's bits depend on its batch, verifying draft tokens could change the text.
    if draft is None or (automatic and engine.core.batch_dependence):
        return lambda _: None
    if automatic:
        return lambda _: HeadDrafter(engine) if with_head and engine.traits.draft_head else NgramDrafter()
    return partial(ModelDrafter, runtime, _draft_runtime(runtime, draft))


def _draft_runtime(runtime: Runtime, draft: Any) -> Runtime:
    """Checks that the option `draft` is a model that can draft for this one."""
    if not isinstance(draft, LoadedModel):
        raise (ValueError if isinstance(draft, str) else TypeError)(
            f"draft must be 'auto', None or a Model, not {draft!r}"
        )
    small = generator_of("draft", draft)
    if small.engine.closed:
        raise ValueError("the draft model is closed")
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (runtime, small))
    shared = _shared_ids(runtime, small)
    if shared == 0 or ours[:shared] != theirs[:shared]:
        raise ValueError(
            f"the draft model {small.path} has another vocabulary than {runtime.path}. "
            "Use a smaller model of the same family"
        )
    return small


def _shared_ids(*runtimes: Runtime) -> int:
    return min(min(len(each.metadata.get("tokenizer.ggml.tokens", ())), each.vocab_size) for each in runtimes)


class ModelDrafter(Drafter):
    """Proposes the smaller model's most likely tokens."""

    def __init__(self, runtime: Runtime, small: Runtime, config: CacheConfig) -> None:
        if small.engine.traits.learned_positions and config.size > small.context_length:
            config = CacheConfig(small.context_length, 0, config.types)
        self._scheduler = small.scheduler
        self._state = SequenceState(small.engine, config, shifts=True)
        self._vocab_size = _shared_ids(runtime, small)
        self._chance = 0.7
        self._draft: tuple[int, list[int]] = 0, []  # with the number of tokens before it

    def prepare(self, tokens: list[int], most: int, least_chance: float) -> None:
        tokens, (known, last) = list(tokens), self._draft  # another thread's step may append to them
        if not (new := tokens[known:]):
            return
        accepted = common_prefix(last, new)
        for i in range(min(accepted + 1, len(last), len(new))):
            self._chance += LEARNING_RATE * ((i < accepted) - self._chance)
        self._draft = len(tokens), []

        count = sum(self._chance**n >= least_chance for n in range(1, most + 1))
        if count == 0:
            self._chance += 0.01 * (1 - self._chance)  # so that it tries again some time
            return
        try:
            self._extend([token if token < self._vocab_size else 0 for token in tokens], count)
        except (OutOfMemoryError, ValueError) as error:
            if isinstance(error, ValueError) and not self._state.engine.closed:
                raise

    def propose(self, tokens: list[int], most: int, least_chance: float) -> list[int]:
        known, draft = self._draft
        new = tokens[known:]
        return draft[len(new) :][: max(most, 0)] if draft[: len(new)] == new else []

    def _extend(self, text: list[int], count: int) -> None:
        state, draft = self._state, self._draft[1]
        if len(text) > (reach := state.position + state.engine.batch_size):
            self._scheduler.evaluate(state, text[:reach], 0)  # it catches up one batch at a time
            return
        while len(draft) < count:
            logits = self._scheduler.evaluate(state, text, 1)
            text.append(int(logits[0, : self._vocab_size].argmax()))
            draft.append(text[-1])
