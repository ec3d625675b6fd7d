import gc
import itertools
import sys
import traceback

import numpy as np
import pytest
from cache import token_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

from llamacore import Context, ContextOverflowError, Model, OutOfMemoryError

TOKENS = np.random.default_rng(0).integers(0, 256, 400).tolist()


def test_eval_appends(tiny):
    context = Context(tiny)
    rows, last = context.eval(TOKENS[:3], all_logits=True), context.eval(np.array(TOKENS[3:5]))
    assert (rows.shape, last.shape, rows.dtype) == ((3, 259), (259,), np.float32)
    assert (context.tokens, len(context), context.dropped, context.size) == (TOKENS[:5], 5, 0, 512)


@settings(max_examples=40)
@given(
    size=st.integers(2, 150),
    kept=st.floats(0, 0.99),
    moves=st.lists(
        st.tuples(st.integers(1, 130), st.integers(0, 40) | st.integers(0, 400)), min_size=1, max_size=6
    ),
)
def test_truncating_then_going_on_equals_a_fresh_run(tiny, size, kept, moves):
    keep = int(kept * size)
    context = Context(tiny, size=size, keep=keep)
    for count, taken_back in moves:
        logits = context.eval(TOKENS[count : 2 * count])
        assert np.array_equal(logits, Context(tiny, size=size, keep=keep).eval(context.tokens))
        assert context.dropped == max(0, len(context) - size)
        context.truncate(max(0, len(context) - taken_back))


def test_wrong_calls_leave_the_context_alone(tiny):
    context = Context(tiny, size=8, overflow="error")
    context.eval([1, 2, 3])
    for call, error, words in [
        (lambda: context.eval([]), ValueError, "at least one"),
        (lambda: context.eval([1, -1]), ValueError, "-1, outside"),
        (lambda: context.eval("abc"), TypeError, "token ids"),
        (lambda: context.eval([1] * 6), ContextOverflowError, "9 tokens .* 8"),
        (lambda: context.truncate(4), ValueError, "at most 3"),
        (lambda: Context(tiny, size=8, keep=8), ValueError, "keep"),
        (lambda: Context(tiny, size=2, keep=4), ValueError, "keep"),
        (lambda: Context(tiny, overflow="wrap"), ValueError, "overflow"),
        (lambda: Context("model.gguf"), TypeError, "Model"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert np.array_equal(context.eval([4]), Context(tiny).eval([1, 2, 3, 4]))


@pytest.mark.parametrize("length", [10, 199, 200])
def test_the_overflow_policy(tiny, length):
    options = {"max_tokens": 1024, "ignore_eos": True, "seed": 1}
    shifting, strict = Context(tiny, size=200), Context(tiny, size=200, overflow="error")
    result = shifting.generate(TOKENS[:length], **options)
    assert (len(result.tokens), shifting.dropped) == (1024, length + 1024 - 200)
    with pytest.raises(ContextOverflowError, match=r"201 tokens .* 200"):
        strict.generate(TOKENS[:length], **options)
    assert strict.tokens == shifting.tokens[:200]


@pytest.mark.parametrize("overflow", ["shift", "error"])
def test_a_prompt_that_is_too_long_is_never_trimmed(tiny, overflow):
    with pytest.raises(ContextOverflowError, match=r"201 tokens.* 200"):
        Context(tiny, size=200, overflow=overflow).generate(TOKENS[:201])


def test_a_long_prompt_may_extend_the_context(tiny_file):
    context = Context(Model(tiny_file), size=50)
    context.eval(TOKENS[:45])
    assert context.generate(TOKENS[:70], max_tokens=1).usage.cached_tokens == 45


def test_only_what_differs_is_computed(tiny_file):
    tiny = Model(tiny_file)
    options = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
    context = Context(tiny)
    cold, again = context.generate(TOKENS[:300], **options), context.generate(TOKENS[:300], **options)
    assert context.generate(TOKENS[:150] + TOKENS[300:], **options).usage.cached_tokens == 150
    after_another = context.generate(TOKENS[:300], **options)
    assert cold.tokens == again.tokens == after_another.tokens
    assert [r.usage.cached_tokens for r in (cold, again, after_another)] == [0, 299, 299]
    assert context.tokens == TOKENS[:300] + cold.tokens
    assert np.array_equal(context.eval([7]), Context(tiny).eval([*TOKENS[:300], *cold.tokens, 7]))


def test_an_open_stream_holds_its_context(tiny):
    context = Context(tiny)
    stream = context.stream("a", ignore_eos=True)
    next(stream)
    with pytest.raises(RuntimeError, match="open stream"):
        context.eval([1])
    stream.close()
    assert np.array_equal(context.eval([1]), Context(tiny).eval([97, *stream.result.tokens, 1]))


def test_a_shifting_context_keeps_its_memory_flat(tiny_file):
    model = Model(tiny_file, batch_size=16)
    context, core = Context(model, size=64), model._runtime.engine.core
    assert core.cache_bytes_used == 0
    for _ in range(5):
        context.eval(TOKENS)
        assert core.cache_bytes_used <= (64 + 4 * 32) * token_bytes(model)
    del context
    assert core.cache_bytes_used == 0


def test_the_cache_budget(tiny, tiny_file):
    model = Model(tiny_file, cache_bytes=128 * token_bytes(tiny), batch_size=16)
    first, second = Context(model), Context(model)
    first.eval(TOKENS[:64])
    with pytest.raises(OutOfMemoryError, match="cache_bytes"):
        second.eval(TOKENS[:129])
    assert second.tokens == []
    assert np.array_equal(second.eval(TOKENS[:100]), Context(tiny).eval(TOKENS[:100]))
    assert np.array_equal(first.eval(TOKENS[:64]), Context(tiny).eval(TOKENS[:64] * 2))


def test_an_eval_that_is_interrupted_anywhere_appends_nothing(tiny_file):
    def interrupt(frame, event, _):
        # The last calls only release the context, after the work is done.
        inside = any(each.f_code.co_name == "extend" for each, _ in traceback.walk_stack(frame.f_back))
        if inside and event in ("call", "c_return") and next(countdown) == 0:
            raise KeyboardInterrupt

    context = Context(Model(tiny_file))
    expected = context.eval(TOKENS[:4])
    gc.collect()  # or another test's finalizer could take an interrupt
    for calls in itertools.count():
        context.truncate(3)
        countdown = itertools.count(calls, -1)
        try:
            sys.setprofile(interrupt)
            context.eval([7, 8])
            break
        except KeyboardInterrupt:
            assert context.tokens == TOKENS[:3], calls
        finally:
            sys.setprofile(None)
        assert np.array_equal(context.eval(TOKENS[3:4]), expected), calls
    assert calls > 20
