"""The prefix cache: KV pages that earlier requests left, for later ones that start with the same tokens."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import count

from llamacore import _core
from llamacore.images.rows import uncuttable
from llamacore.runtime.sequence import CacheKey, SequenceState, common_prefix

# Without a budget from the user, a host program should not grow by most of the free memory.
_MODEST_ENTRIES = 32
_MODEST_BYTES = 1 << 30
# If a model cannot go back: the start and the end of the last message, and the end of the reply.
_ENTRIES_OF_A_CHAT = 3


def whole_pages(length: int) -> int:
    return length // _core.PAGE_TOKENS * _core.PAGE_TOKENS


@dataclass(eq=False)
class _Entry:
    tokens: tuple[int, ...]
    key: CacheKey
    sequence: _core.Sequence
    used: int


class PrefixCache:
    """Entries are sorted, so a match gets shorter with the distance. None can stand in for its neighbour.

    A request with a salt shares only with others of that salt, and only whole pages. The length of a match
    shows in its usage and its speed, and would otherwise reveal another's prompt one token at a time.
    """

    def __init__(self, *, modest: bool) -> None:
        self._modest = modest
        self._entries: list[_Entry] = []
        self._clock = count()

    def reuse(self, state: SequenceState, most: int, salt: str | None) -> int:
        """Extend the state's cache, up to `most` tokens of its target, if an entry has more of them.

        Returns the longest match, which an entry with sliding or recurrent layers may be unable to serve.
        """
        key, tokens = _key(state, salt), tuple(state.target[: min(most, state.config.size)])
        at, longest = self._place(key, tokens), 0
        for side in (range(at - 1, -1, -1), range(at, len(self._entries))):
            for entry in map(self._entries.__getitem__, side):
                shared = common_prefix(entry.tokens, tokens) if entry.key == key else 0
                shared = shared if salt is None else whole_pages(shared)
                longest = max(longest, shared)
                if shared <= len(state.sequence):
                    break
                shared = uncuttable(state.target, shared).start
                reach = entry.sequence.reach(shared)
                if reach > len(state.sequence) and not uncuttable(state.target, reach):
                    state.sequence.adopt(entry.sequence, shared)
                    entry.used = next(self._clock)
        return longest

    def add(self, state: SequenceState, most: int, salt: str | None) -> None:
        """Share up to `most` tokens of the state's cache. Those that came after a context shift stay out."""
        core, key = state.engine.core, _key(state, salt)
        sequence = state.new_sequence(state.lora, state.long_rope)
        sequence.adopt(state.sequence, min(most, len(state.target)))
        tokens = tuple(state.target[: len(sequence)])
        if not tokens:
            return
        first = end = self._place(key, tokens)
        for entry in self._entries[max(end - 1, 0) : end + 1]:
            shared = common_prefix(entry.tokens, tokens) if entry.key == key else 0
            if entry.sequence.reach(shared) == len(tokens):
                entry.used = next(self._clock)
                return
            if sequence.reach(shared) == len(entry.tokens):
                first -= 1
        self._entries[first:end] = [_Entry(tokens, key, sequence, next(self._clock))]
        fewest = _ENTRIES_OF_A_CHAT if state.engine.traits.forgets else 1
        while self._modest and len(self._entries) > (
            _MODEST_ENTRIES if core.cache_bytes_used <= _MODEST_BYTES else fewest
        ):
            self.evict()

    def evict(self) -> bool:
        """Drop the least recently used entry, if there is one."""
        if not self._entries:
            return False
        self._entries.remove(min(self._entries, key=lambda entry: entry.used))
        return True

    def _place(self, key: CacheKey, tokens: tuple[int, ...]) -> int:
        return bisect_left(self._entries, (key, tokens), key=lambda entry: (entry.key, entry.tokens))


def _key(state: SequenceState, salt: str | None) -> CacheKey:
    return *state.cache_key, () if salt is None else (salt,)
