"""Requests share steps, and each gets what it would get alone."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cache import busy_bytes, record_steps, token_bytes
from tiny_model import VOCAB_SIZE

from llamacore import Context, ContextOverflowError, Model, OutOfMemoryError, Request

TOKENS = np.random.default_rng(0).integers(0, 256, 2000).tolist()
LONG = {"max_tokens": 70, "ignore_eos": True, "seed": 1}


@pytest.fixture
def model(tiny_file):
    return Model(tiny_file)


def alone(path, prompts, **options):
    return [Model(path).generate(prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("batch_size", [1, 3, 256])
def test_a_batch_gives_each_prompt_its_own_result(tiny_file, batch_size):
    prompts = [TOKENS[n : n + n] for n in (1, 2, 90, 33, 300, 5)]
    options = LONG | {"stop": "a", "logprobs": 2}
    results = Model(tiny_file, batch_size=batch_size).generate_many(iter(prompts), **options)
    assert results == alone(tiny_file, prompts, **options)


def test_steps_are_shared_and_never_too_large(tiny_file):
    model = Model(tiny_file, batch_size=40)
    steps = record_steps(model)
    results = model.generate_many([TOKENS[n : n + 3] for n in range(150)], **LONG)
    assert [len(result.tokens) for result in results] == [70] * 150
    assert 30 <= max(map(len, steps)) <= max(map(sum, steps)) <= 40
    assert busy_bytes(model) == 0


def test_a_request_has_options_of_its_own(tiny):
    messages = [{"role": "user", "content": "Hi"}]
    results = tiny.generate_many(
        ["a", Request(messages, max_tokens=3, seed=2), Request("b", max_tokens=0)], **LONG
    )
    assert results[:2] == [
        tiny.generate("a", **LONG),
        tiny.generate(messages, **LONG | {"max_tokens": 3, "seed": 2}),
    ]
    assert (results[2].tokens, results[2].finish_reason) == ([], "length")
    assert tiny.generate_many([]) == []


def test_all_are_checked_before_any_runs(model):
    steps = record_steps(model)
    with pytest.raises(ContextOverflowError, match="600 tokens"):
        model.generate_many(["a", TOKENS[:600]])
    with pytest.raises(TypeError, match="not one str"):
        model.generate_many("abc")
    assert steps == []


def test_a_bad_request_leaves_the_others_alone(tiny):
    nothing_left = Request("a", logit_bias=dict.fromkeys(range(VOCAB_SIZE), -np.inf))
    calls = []
    results = tiny.generate_many(
        [Request("a", top_k=-1), "b", nothing_left, TOKENS[:600], "c"],
        return_exceptions=True,
        progress=lambda *pair: calls.append(pair),
        **LONG,
    )
    assert [type(results[i]) for i in (0, 2, 3)] == [ValueError, ValueError, ContextOverflowError]
    assert results[1::3] == [tiny.generate(prompt, **LONG) for prompt in "bc"]
    assert (calls[0], calls[-1]) == ((0, 5), (5, 5))


def test_threads_share_steps(smol):
    model = Model(smol.path)
    steps, start = record_steps(model), threading.Barrier(8)

    def read(seed):
        start.wait()
        return "".join(model.stream(f"Story {seed}:", seed=seed, max_tokens=12, ignore_eos=True, draft=None))

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(read, range(8)))
    assert max(map(len, steps)) >= 6
    assert texts[:2] == [
        smol.generate(f"Story {s}:", seed=s, max_tokens=12, ignore_eos=True).text for s in (0, 1)
    ]


def test_a_long_prompt_goes_in_small_chunks_beside_a_stream(model, tiny):
    stream = model.stream("a", **LONG, draft=None)
    next(stream.events())
    steps = record_steps(model)
    assert model.generate(TOKENS[:500], max_tokens=1, seed=1) == tiny.generate(
        TOKENS[:500], max_tokens=1, seed=1
    )
    assert steps[:15] == [[1, 32]] * 15
    assert stream.result == tiny.generate("a", **LONG)


@pytest.mark.parametrize(("prompts", "length", "first_step"), [(3, 60, 96), (12, 60, 255), (3, 300, 32)])
def test_each_short_prompt_beside_a_stream_brings_its_own_share(model, prompts, length, first_step):
    stream = model.stream("a", **LONG, draft=None)
    next(stream.events())
    steps = record_steps(model)
    model.generate_many([TOKENS[7 * i :][:length] for i in range(prompts)], max_tokens=1)
    assert (steps[0][0], sum(steps[0][1:])) == (1, first_step)


def test_a_short_prompt_does_not_wait_for_a_long_one(model):
    steps = record_steps(model)
    model.generate_many([TOKENS[:500], TOKENS[500:510]], max_tokens=1)
    assert steps == [[246, 10], [254]]


def test_a_stream_that_nobody_reads_stalls_no_one_and_soon_rests(model, tiny):
    options = LONG | {"max_tokens": 300}
    idle = model.stream("a", **options)
    next(idle.events())
    steps = record_steps(model)
    assert model.generate("b", **options) == tiny.generate("b", **options)
    assert len(steps[0]) == 2
    assert len(steps[-1]) == 1
    assert idle.result == tiny.generate("a", **options)


@pytest.mark.parametrize("pages", [6, 7, 13])
def test_requests_queue_for_a_small_cache(tiny, tiny_file, pages):
    model = Model(tiny_file, cache_bytes=pages * 32 * token_bytes(tiny))
    prompts = [TOKENS[n : n + 20 + n // 10] for n in range(0, 1000, 100)]
    expected = [tiny.generate(prompt, **LONG) for prompt in prompts]
    assert model.generate_many(prompts, **LONG) == expected
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **LONG), prompts)) == expected
    assert busy_bytes(model) == 0


def test_only_the_request_that_can_never_fit_fails(tiny, tiny_file):
    model = Model(tiny_file, cache_bytes=128 * token_bytes(tiny))
    prompts = [TOKENS[:100], TOKENS[100:300], TOKENS[300:330]]
    grows_too_far, too_long, fine = model.generate_many(prompts, return_exceptions=True, **LONG)
    for error in (grows_too_far, too_long):
        assert isinstance(error, OutOfMemoryError)
        assert "cache_bytes" in str(error)
    assert fine == tiny.generate(prompts[2], **LONG)


def test_an_unread_stream_lends_its_memory(tiny, tiny_file):
    model = Model(tiny_file, cache_bytes=128 * token_bytes(tiny))
    idle = Context(model).stream(TOKENS[:40], **LONG)
    next(idle.events())
    assert model.generate(TOKENS[100:150], **LONG) == tiny.generate(TOKENS[100:150], **LONG)
    assert idle.result == tiny.generate(TOKENS[:40], **LONG)


def test_cancelling_a_prompt_that_another_thread_is_running(smol):
    model = Model(smol.path, batch_size=8000)
    context = Context(model)
    long, options = context.stream([100] * 8000), {"max_tokens": 3, "seed": 1}
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(list, long)
        time.sleep(0.1)
        short = pool.submit(model.generate, "Hello", **options)
        long.close()
        assert (reading.result(), short.result()) == ([], smol.generate("Hello", **options))
    assert len(context._state.sequence) == 0


def test_many_kinds_of_call_at_once(tiny, tiny_file):
    model = Model(tiny_file, context_size=96, cache_bytes=40 * 32 * token_bytes(tiny), batch_size=50)
    quiet = Model(tiny_file, context_size=96)

    def work(model, n):
        context = Context(model)
        with context.stream(TOKENS[n % 3 : 40 + n], **LONG) as stream:
            ids = [event for event, _ in zip(stream.events(), range(n), strict=False)]
        twin = context.fork()
        context.truncate(len(context) // 2)
        return (
            ids,
            twin.eval([1]).tobytes(),
            context.eval([2]).tobytes(),
            model.score("ab", ["c", "de"]).tobytes(),
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [model] * 50, range(50))) == [work(quiet, n) for n in range(50)]
    assert busy_bytes(model) == 0
