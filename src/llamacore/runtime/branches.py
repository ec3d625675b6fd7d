"""Where a later prompt is likely to part from this one."""

from collections.abc import Collection
from itertools import islice

from llamacore._core import PAGE_TOKENS
from llamacore.runtime.prefixes import whole_pages

# A stop costs a forward pass, so it must save more tokens than this.
_LEAST_SAVING = PAGE_TOKENS // 2


def likely_branches(prompt: list[int], cached: int, end_tokens: Collection[int]) -> list[int]:
    """The lengths, beyond the `cached` one, at which a model that cannot go back should keep its state.

    A chat that edits its last message keeps all before that message. One that regenerates its reply, or
    whose template drops the reply's reasoning, keeps all up to that message's end. Both places are marked by
    a token that ends a turn. Any other prompt is kept up to its last whole page.
    """
    ends = (i for i in range(len(prompt) - 1, cached, -1) if prompt[i] in end_tokens)
    wanted = sorted(islice(ends, 2))
    lengths = [cached]
    for length in wanted:
        if length - lengths[-1] > _LEAST_SAVING:
            lengths.append(length)
    if not wanted or len(prompt) - wanted[-1] > PAGE_TOKENS:
        lengths.append(whole_pages(len(prompt) - 1))
    return lengths[1:]
