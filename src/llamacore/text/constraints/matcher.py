"""Which tokens a grammar allows next. llguidance is slow to import, so that waits for the first use."""

from __future__ import annotations

import json
import mmap
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import cache, lru_cache, partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from llamacore.errors import OutOfMemoryError
from llamacore.text.constraints.lark import json_expression
from llamacore.text.constraints.schema import UnenforceableError
from llamacore.text.guard import GATE, guarded
from llamacore.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MOST_CHARACTERS = 2_000_000
# llguidance recurses as deep as rules refer to each other, and an overflow would end the process.
_STACK_BYTES = 240 << 20
_HEAP_BYTES = 128 << 20  # to have free, since llguidance also ends the process when an allocation fails


# For each tokenizer, a compiler for each set of control tokens that count as their spellings.
_Compiler = Callable[[str], "LLMatcher"]
_COMPILERS: WeakKeyDictionary[Tokenizer, dict[frozenset[int], _Compiler]] = WeakKeyDictionary()


def compile_grammar(tokenizer: Tokenizer, shown: frozenset[int], main: str, answer: str | None) -> Matcher:
    """Two Lark grammars, of which the first may use the second as `@answer`.

    The `shown` control tokens count as their spellings.
    """
    named = [] if answer is None else [{"name": "answer", "lark_grammar": answer}]
    source = json.dumps({"grammars": [{"lark_grammar": main}, *named]})
    if len(source) > _MOST_CHARACTERS:
        raise ValueError(f"the constraint takes {len(source)} characters, and may take {_MOST_CHARACTERS}")
    compilers = _COMPILERS.setdefault(tokenizer, {})
    if shown not in compilers:
        compilers[shown] = lru_cache(8)(partial(_compiled, _token_trie(tokenizer, shown)))
    return Matcher(compilers[shown](source), partial(tokenizer.encode, add_special=False))


@guarded
def _token_trie(tokenizer: Tokenizer, shown: Collection[int]) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    ends, ids = sorted(tokenizer.end_tokens), range(len(tokenizer))
    if not ends:
        raise ValueError("the vocabulary has no token that ends a text, so no constraint can be enforced")
    _require_memory()
    pieces = [tokenizer.piece(token, special=token in shown) for token in ids]
    table = _TokenTable(
        eos_token_id=ends[0],
        bos_token_id=None,
        tokens=[piece or tokenizer.piece(token, special=True) for token, piece in enumerate(pieces)],
        special_token_ids=[token for token in ids if not pieces[token] or token in tokenizer.end_tokens],
    )
    return LLTokenizer(TokenizerWrapper(table), eos_token=ends)


class Matcher:
    """Follows one reply. Any call may be interrupted, and made again."""

    def __init__(self, start: LLMatcher, encode: Callable[[str], list[int]]) -> None:
        self.seconds = 0.0
        self._start, self._encode = start, encode
        self._place: tuple[LLMatcher, int, bytes] | None = None  # with its count of tokens, and its mask

    def mask(self, sampled: Sequence[int]) -> bytes:
        """A bit for each token that may follow. `sampled` only grows from call to call."""
        return self._after(sampled)[1]

    @guarded
    def forced_tokens(self, sampled: Sequence[int]) -> list[int]:
        """The usual tokens of the text that must follow, without the last, which may yet grow."""
        text = self._after(sampled)[0].compute_ff_bytes()[:256]
        return self._encode(text.decode(errors="ignore"))[:-1] if len(text) > 2 else []

    @guarded
    def masks(self, sampled: Sequence[int], draft: list[int]) -> list[bytes]:
        """The next mask, and the one after each draft token for as long as they are allowed."""
        matcher, mask = self._after(sampled)
        masks, place, self._place = [mask], self._place, None
        for token in draft:
            if token >= 8 * len(mask) or not mask[token // 8] >> token % 8 & 1 or matcher.is_stopped():
                break
            matcher.consume_token(token)
            masks.append(mask := matcher.compute_bitmask())
        if matcher.is_error() or (len(masks) > 1 and not matcher.rollback(len(masks) - 1)):
            return masks[:1]
        self._place = place
        return masks

    @guarded
    def _after(self, sampled: Sequence[int]) -> tuple[LLMatcher, bytes]:
        matcher, count, mask = self._place or (self._start.deep_copy(), 0, b"")
        if count < len(sampled) or not mask:
            self._place, began = None, time.perf_counter()
            matcher.consume_tokens(list(sampled[count:]))
            mask = _checked_mask(matcher)
            self._place = matcher, len(sampled), mask
            self.seconds += time.perf_counter() - began
        return matcher, mask


def matches_schema(schema: Any, text: str) -> bool:
    """Whether a schema allows the whole text. One that cannot be enforced is a ValueError."""
    vocabulary = _byte_trie()
    matcher = _compiled(vocabulary, f"start: {json_expression(schema)}")
    tokens = [*text.encode(), vocabulary.eos_token]
    return guarded(matcher.validate_tokens)(tokens) == len(tokens)


@cache
@guarded
def _byte_trie() -> LLTokenizer:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class _TokenTable(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would cut text into tokens


def _compiled(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    outcomes: SimpleQueue[LLMatcher | BaseException] = SimpleQueue()

    @guarded
    def work() -> None:
        try:
            from llguidance import LLMatcher, LLParserLimits

            _require_memory()
            # GBNF can take a row of the parser for each node of the vocabulary's tree, and each optional
            # property takes a few items of a row.
            fuel = 20 * len(source)  # beyond the defaults, which hundreds of tools exceed
            limits = LLParserLimits(
                max_items_in_row=50_000,
                step_max_items=5_000_000,
                initial_lexer_fuel=1_000_000 + fuel,
                step_lexer_fuel=200_000 + fuel,
                verbose_errors=False,
            )
            matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
            if warnings := matcher.get_grammar_warnings():
                raise UnenforceableError(f"the constraint cannot be enforced: {warnings[0]}")
            _checked_mask(matcher, UnenforceableError)
            outcomes.put(matcher)
        except BaseException as error:
            outcomes.put(error)

    with GATE:  # the size is a setting of the whole process
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=work, name="llamacore grammar", daemon=True).start()
        except RuntimeError as error:
            raise _out_of_memory(error) from None
        finally:
            threading.stack_size(usual)
    if isinstance(outcome := outcomes.get(), BaseException):
        raise copy(outcome)  # or its traceback would be a cycle that keeps the caller's variables alive
    return outcome


def _require_memory() -> None:
    try:
        mmap.mmap(-1, _HEAP_BYTES).close()
    except OSError as error:
        raise _out_of_memory(error) from None


def _out_of_memory(cause: Exception) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"compiling a constraint needs a thread and {(_STACK_BYTES + _HEAP_BYTES) >> 20} MB of address space "
        f"({cause}). Raise the process's limits, such as `ulimit -v`"
    )


def _checked_mask(matcher: LLMatcher, fault: type[ValueError] = ValueError) -> bytes:
    """A matcher that has failed allows only the end, which would look like a whole answer."""
    mask = matcher.compute_bitmask()
    if not matcher.is_error():
        return mask
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        error = "no text can complete it"
    # The numbered lines that follow are of a grammar that the user may never have seen.
    cause = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n\s*\d+ \||<non-verbose/>", error)[0])
    raise fault(f"the constraint cannot be enforced: {' '.join(cause.split())[:500]}")
