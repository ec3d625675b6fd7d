"""Which turns of a long chat the model still sees."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from llamacore.errors import ContextOverflowError
from llamacore.text.templates.messages import Message
from llamacore.text.tokenizer import Tokenizer


class Fitted(NamedTuple):
    tokens: list[int]
    forgotten: int = 0  # how many tokens of earlier turns are left out


def system_messages(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.get("role") in ("system", "developer"), messages))


class ChatWindow:
    """Forgets the oldest whole turns, and never the system messages or the current turn.

    The choice depends on the messages alone, so a chat that is resumed or taken back answers as it did
    before. What is kept between calls only saves work.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._forgotten: tuple[list[Message], int] = [], 0  # with their number of tokens

    def fit(
        self, history: list[Message], new: list[Message], variables: Mapping[str, Any], room: int
    ) -> Fitted:
        """The prompt, in at most `room` tokens, that answers the `new` messages."""
        system = system_messages(history)
        turns = history[len(system) :] + new

        @cache
        def encode(start: int) -> list[int] | None:
            try:
                return self._tokenizer.encode_chat(system + turns[start:], limit=room, **variables)
            except ContextOverflowError:
                return None

        starts = _starts(turns, len(history) - len(system))
        at = bisect_left(starts, len(self._forgotten[0]))
        if at == len(starts) or not encode(starts[at]):
            at = len(starts) - 1
        while at and encode(starts[at]) and encode(starts[at - 1]):
            at -= 1
        if not (tokens := encode(starts[at])):
            raise ContextOverflowError(
                f"this turn does not fit beside the system message, since the context holds {room} tokens. "
                "Shorten it, or raise context_size"
            )
        return Fitted(tokens, self._count(system, turns[: starts[at]], variables))

    def _count(self, system: list[Message], forgotten: list[Message], variables: Mapping[str, Any]) -> int:
        """Encodes only the turns that were not forgotten last time, or that are remembered again."""

        def tokens_of(turns: list[Message]) -> int:
            if not turns:
                return 0
            question = [{"role": "user", "content": "?"}]  # before which a template drops old reasoning
            encode, whole = self._tokenizer.encode_chat, {**variables, "continue_final_message": False}
            return len(encode(system + turns + question, **whole)) - len(encode(system + question, **whole))

        known, count = self._forgotten
        if forgotten[: len(known)] != known[: len(forgotten)] or not forgotten:
            known, count = [], 0
        count += tokens_of(forgotten[len(known) :]) - tokens_of(known[len(forgotten) :])
        self._forgotten = known[: len(forgotten)] + [dict(each) for each in forgotten[len(known) :]], count
        return count


def _starts(turns: list[Message], first_new: int) -> list[int]:
    """Where the remembered messages may start, in ascending order: at 0, or at certain user messages.

    A new start means computing the window again, so it must last for many turns. Further back, a start has
    to be a multiple of a larger power of two. Then over half of the window is kept at each move, and on
    average a token is computed a few times, however long the chat is.
    """
    current = next((i for i in range(first_new, 0, -1) if turns[i].get("role") == "user"), 0)
    strides = (1 << bits for bits in range(current.bit_length()))
    marks = {max(0, current // stride - back) * stride for stride in strides for back in range(4)}
    users = (
        next(i for i in range(mark, current + 1) if turns[i].get("role") == "user") for mark in marks if mark
    )
    return sorted({0, *users})
