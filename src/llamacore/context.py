"""One sequence's state."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from llamacore.arguments import DefaultInt, integer, one_of, require_generator, token_ids, user_path
from llamacore.completion import Completion
from llamacore.formats.atomic import check_target
from llamacore.runtime import saved
from llamacore.runtime.request import CheckedRequest, Prompt, Tokens
from llamacore.runtime.state import Shape, State, cache_types
from llamacore.stream import AsyncStream, Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from llamacore.model import Model

KEEP = DefaultInt(4)

_T = TypeVar("_T")


class Context:
    """A sequence of tokens with its keys and values. Memory is taken as tokens arrive.

    When more than `size` tokens arrive, `overflow="shift"` forgets the oldest after the first `keep`, and
    `overflow="error"` raises ContextOverflowError. A context serves one call or stream at a time.
    """

    def __init__(
        self,
        model: Model,
        *,
        size: int | None = None,
        cache_type: str | tuple[str, str] | None = None,
        overflow: Literal["shift", "error"] = "shift",
        keep: int = KEEP,
    ) -> None:
        require_generator("model", model)
        size = model.context_size if size is None else integer("size", size, 1)
        types = model._cache_types if cache_type is None else cache_types(cache_type)
        shifts = one_of("overflow", overflow, ("shift", "error")) == "shift"
        keep = min(KEEP, size - 1) if keep is KEEP else integer("keep", keep, 0, size - 1)
        self._model = model
        self._state = State(model._engine, Shape(size, keep, types), shifts=shifts)

    @property
    def size(self) -> int:
        """The most tokens that one position attends to."""
        return self._state.shape.size

    @property
    def tokens(self) -> list[int]:
        """The whole history, forgotten tokens included."""
        return list(self._state.tokens)

    @property
    def dropped(self) -> int:
        """How many of the tokens are forgotten."""
        return self._state.skipped_at(len(self) - 1) or max(0, len(self) - self.size)

    def __len__(self) -> int:
        return len(self._state.tokens)

    def __repr__(self) -> str:
        return f"<Context {len(self)} tokens, size {self.size}>"

    def eval(self, tokens: Tokens, *, all_logits: bool = False) -> NDArray[np.float32]:
        """Append tokens. Returns the next token's logits, or with `all_logits` a row for each token.

        If this fails or is interrupted, the context stays as it was.
        """
        ids = token_ids("tokens", tokens, self._model.vocab_size)
        if not ids:
            raise ValueError("eval needs at least one token")
        state = self._state

        def append() -> NDArray[np.float32]:
            history = state.tokens + ids
            state.check_fits(len(history))
            logits = self._model._scheduler.evaluate(state, history, len(ids) if all_logits else 1)
            state.tokens = history
            return logits

        logits = state.alone(append)
        return logits if all_logits else logits[0]

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens."""
        self._between_steps(lambda: self._state.truncate(integer("n", n, 0, len(self))))

    def fork(self) -> Context:
        """An independent copy. The two share their memory until one of them changes it."""
        return self._of(self._model, self._between_steps(self._state.fork))

    def __copy__(self) -> Context:
        return self.fork()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens with their keys and values. The file appears whole or not at all."""
        target = user_path(path)
        check_target(target, self._model.path)
        saved.save(self._model, self._between_steps(self._state.fork), target)

    @classmethod
    def load(cls, model: Model, path: str | os.PathLike[str]) -> Context:
        """Open a file from `save`, with the model that it was saved with."""
        require_generator("model", model)
        return cls._of(model, saved.load(model, user_path(path)))

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Like `Model.generate`, but computes only where the whole prompt differs from `tokens`."""
        with self.stream(prompt, **options) as stream:
            return stream.result

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `Model.stream`, but computes only where the whole prompt differs from `tokens`."""
        request, known = CheckedRequest(self._model, prompt, options), self._state.tokens
        if not (self._state.shifts and known and request.prompt[: len(known)] == known):
            request.check_fits(self.size)
        return Stream(self._model, self._state, request)

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate` for asyncio."""
        return await self.astream(prompt, **options).finish()

    def astream(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self.stream(prompt, **options))

    @classmethod
    def _of(cls, model: Model, state: State) -> Context:
        context = cls.__new__(cls)
        context._model, context._state = model, state
        return context

    def _between_steps(self, work: Callable[[], _T]) -> _T:
        return self._state.alone(lambda: self._state.engine.turns.take(work))
