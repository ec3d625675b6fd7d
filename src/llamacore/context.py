"""One sequence's state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from llamacore.arguments import DefaultInt, integer, one_of, token_ids
from llamacore.completion import Completion
from llamacore.errors import ContextOverflowError
from llamacore.runtime.request import Prompt, Request, Tokens
from llamacore.runtime.state import State
from llamacore.stream import Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from llamacore.model import Model

KEEP = DefaultInt(4)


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
        if not hasattr(model, "_engine"):
            raise TypeError(f"model must be a Model, not {type(model).__name__}")
        size = model.context_size if size is None else integer("size", size, 1)
        if cache_type is not None:
            check_cache_type(cache_type)
        shifts = one_of("overflow", overflow, ("shift", "error")) == "shift"
        keep = min(KEEP, size - 1) if keep is KEEP else integer("keep", keep, 0, size - 1)
        self._model = model
        self._state = State(model._engine, size, keep, shifts=shifts)

    @property
    def size(self) -> int:
        """The most tokens that one position attends to."""
        return self._state.size

    @property
    def tokens(self) -> list[int]:
        """The whole history, forgotten tokens included."""
        return list(self._state.tokens)

    @property
    def dropped(self) -> int:
        """How many of the tokens are forgotten."""
        return max(0, len(self) - self.size)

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
        logits = self._state.alone(lambda: self._state.append(ids, len(ids) if all_logits else 1))
        return logits if all_logits else logits[0]

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens."""
        self._state.alone(lambda: self._state.truncate(integer("n", n, 0, len(self))))

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Like `Model.generate`, but computes only where the whole prompt differs from `tokens`."""
        with self.stream(prompt, **options) as stream:
            return stream.result

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `Model.stream`, but computes only where the whole prompt differs from `tokens`."""
        return Stream(self._state, self._request(prompt, options))

    def _request(self, prompt: Prompt, options: dict[str, Any]) -> Request:
        request = Request(self._model, prompt, options)
        length, known = len(request.prompt), self._state.tokens
        extends = self._state.shifts and known and request.prompt[: len(known)] == known
        if length > self.size and not extends:
            raise ContextOverflowError(
                f"the prompt has {length} tokens, and the context holds {self.size}. "
                "Shorten the prompt, or use a larger context"
            )
        return request


def check_cache_type(cache_type: str | tuple[str, str]) -> None:
    for kind in cache_type if isinstance(cache_type, tuple | list) and len(cache_type) == 2 else [cache_type]:
        one_of("cache_type", kind, ("f16",))
