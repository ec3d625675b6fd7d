"""One sequence of tokens, with its KV cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from llamacore.arguments import integer, one_of, user_path
from llamacore.completion import Completion
from llamacore.formats.atomic import check_target
from llamacore.images.rows import ImageRow
from llamacore.runtime import saved
from llamacore.runtime.loaded import KEEP, LoadedModel, Runtime, generator_of
from llamacore.runtime.options import GenerateOptions, Unpack
from llamacore.runtime.reading import Reading
from llamacore.runtime.request import CheckedRequest, Prompt, Tokens, positions
from llamacore.runtime.sequence import CacheConfig, SequenceState, cache_types
from llamacore.stream import AsyncStream, Stream

_T = TypeVar("_T")


class Context:
    """A sequence of tokens with its KV cache. Memory is taken as tokens arrive.

    When more than `size` tokens arrive, `overflow="shift"` forgets the oldest after the first `keep`, and
    `overflow="error"` raises ContextOverflowError. A reply to messages stops there instead.
    A context serves one call or stream at a time.
    """

    def __init__(
        self,
        model: LoadedModel,
        *,
        size: int | None = None,
        cache_type: str | tuple[str, str] | None = None,
        overflow: Literal["shift", "error"] = "shift",
        keep: int = KEEP,
    ) -> None:
        runtime = self._runtime = generator_of("model", model)
        size = runtime.context_size if size is None else integer("size", size, 1)
        types = runtime.cache_types if cache_type is None else cache_types(cache_type)
        shifts = one_of("overflow", overflow, ("shift", "error")) == "shift"
        keep = min(KEEP, size - 1) if keep is KEEP else integer("keep", keep, 0, size - 1)
        self._state = SequenceState(runtime.engine, CacheConfig(size, keep, types), shifts=shifts)

    @property
    def size(self) -> int:
        """The most tokens that one position attends to."""
        return self._state.config.size

    @property
    def tokens(self) -> list[int]:
        """The whole history, also what a shift has dropped. A chat's has only the turns that it remembers.

        The positions of an image hold negative numbers.
        """
        return list(self._state.tokens)

    @property
    def dropped(self) -> int:
        """How many tokens the model no longer sees."""
        return self._state.dropped

    def __len__(self) -> int:
        return len(self._state.tokens)

    def __repr__(self) -> str:
        return f"<Context {len(self)} tokens, size {self.size}>"

    def eval(self, tokens: Tokens, *, all_logits: bool = False) -> NDArray[np.float32]:
        """Append tokens. Returns the next token's logits, or with `all_logits` a row for each token.

        If this fails or is interrupted, the context stays as it was.
        """
        ids = positions("tokens", tokens, self._runtime)
        if not ids:
            raise ValueError("eval needs at least one token")
        state = self._state

        def append() -> NDArray[np.float32]:
            if (length := len(state.tokens) + len(ids)) > self.size and not state.shifts:
                raise state.overflow_error(length)
            return self._runtime.scheduler.extend(state, ids, len(ids) if all_logits else 1)

        logits = state.alone(append)
        return logits if all_logits else logits[0]

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens."""

        def cut() -> None:
            length = integer("n", n, 0, len(self))
            for row in self._state.tokens[length : length + 1]:
                if isinstance(row, ImageRow) and row.index:
                    raise ValueError(f"n is among the rows of an image, which start at {length - row.index}")
            self._state.truncate(length)

        self._between_steps(cut)

    def fork(self) -> Context:
        """An independent copy. The two share their memory until one of them changes it."""
        return self._of(self._runtime, self._between_steps(self._state.fork))

    def __deepcopy__(self, _: object = None) -> Context:
        return self.fork()

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Context cannot be pickled; write it with save(path), and open it with Context.load"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens with their KV cache. The file appears whole or not at all."""
        target, lora = user_path(path), self._state.lora
        check_target(
            target, *self._runtime.input_files, *self._runtime.images.files, *(lora.files if lora else ())
        )
        saved.save(self._runtime, self._between_steps(self._state.fork), target)

    @classmethod
    def load(cls, model: LoadedModel, path: str | os.PathLike[str]) -> Context:
        """Open a file from `save`, with the model that it was saved with."""
        runtime = generator_of("model", model)
        return cls._of(runtime, saved.load(runtime, user_path(path)))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Like `Model.generate`, but computes only where the whole prompt differs from `tokens`."""
        with self.stream(prompt, **options) as stream:
            return stream.result

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Like `Model.stream`, but computes only where the whole prompt differs from `tokens`."""
        return Stream(self._begin(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """`generate` for asyncio."""
        return await self.astream(prompt, **options).finish()

    def astream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self._begin(prompt, options))

    def _begin(self, prompt: Prompt, options: Mapping[str, Any]) -> Reading:
        return Reading(
            self._runtime, CheckedRequest(self._runtime, prompt, options, self._state), self._state
        )

    @classmethod
    def _of(cls, runtime: Runtime, state: SequenceState) -> Context:
        context = cls.__new__(cls)
        context._runtime, context._state = runtime, state
        runtime.engine.lock.hold(lambda: runtime.scheduler.idle.add_context(state))
        return context

    def _between_steps(self, work: Callable[[], _T]) -> _T:
        return self._state.alone(lambda: self._runtime.engine.lock.hold(work))
