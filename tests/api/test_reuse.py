"""Shared prefixes and forks."""

import numpy as np
import pytest
import reference
from cache import busy_bytes, record_steps, token_bytes, used_bytes
from tiny_model import TinyModel

from llamacore import Context, ContextOverflowError, Model, Request, Token

TOKENS = np.random.default_rng(0).integers(0, 256, 2000).tolist()
SHORT = {"max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 3}


@pytest.fixture
def model(tiny_file):
    return Model(tiny_file)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0", ("q8_0", "q4_0")])
def test_a_prompt_cold_again_and_after_a_relative(tiny_file, cache_type):
    first, second = (Model(tiny_file, cache_type=cache_type) for _ in range(2))
    second.generate(TOKENS[:150] + TOKENS[500:600], **SHORT)
    results = [model.generate(TOKENS[:300], **SHORT) for model in (first, first, second)]
    assert results[0] == results[1] == results[2]
    assert [result.usage.cached_tokens for result in results] == [0, 299, 150]


def test_chats_share_their_system_message(model):
    system = "Be brief. " * 10
    model.chat(system).send("One", max_tokens=2)
    assert model.chat(system).send("Two", max_tokens=2).usage.cached_tokens > len(system)


def test_salted_calls_share_only_whole_pages_and_only_within_a_salt(model):
    def cached(pin, salt):
        return model.generate(
            "x" * 40 + f"My PIN is {pin}", max_tokens=1, cache_salt=salt
        ).usage.cached_tokens

    assert [cached(4821, salt) for salt in ("a", "b", "", None)] == [0, 0, 0, 0]
    assert [cached(pin, "a") for pin in (1111, 4999, 4829, 4821)] == [32] * 4
    assert cached(4899, None) == 52
    together = model.generate_many([Request(TOKENS[:99], cache_salt=salt) for salt in "cdc"], max_tokens=1)
    assert [each.usage.cached_tokens for each in together] == [0, 0, 96]
    with pytest.raises(TypeError, match="cache_salt must be a str"):
        cached(1, 5)


def test_a_batch_computes_its_common_start_once(model):
    steps = record_steps(model)
    results = model.generate_many([TOKENS[:320] + TOKENS[n : n + 5] for n in range(500, 510)], max_tokens=1)
    assert sum(map(sum, steps)) == 320 + 10 * 5
    assert [result.usage.cached_tokens for result in results] == [0] + [320] * 9


def test_other_cache_types_and_shifted_pages_are_never_reused(model, tiny_file):
    Context(model, cache_type="q4_0").generate(TOKENS[:100], **SHORT)
    small = Context(model, size=50)
    small.generate(TOKENS[:40], **SHORT | {"max_tokens": 30})
    result = model.generate(small.tokens, **SHORT)
    assert (result.usage.cached_tokens, result) == (50, Model(tiny_file).generate(small.tokens, **SHORT))


def test_a_smaller_window_takes_only_what_it_would_have_computed(model, tiny_file):
    model.generate(TOKENS[:200], **SHORT)
    results = []
    for context in (Context(model, size=60), Context(Model(tiny_file), size=60)):
        context.eval(TOKENS[:1])
        results.append(context.generate(TOKENS[:200], **SHORT))
    assert results[0] == results[1]
    assert results[0].usage.cached_tokens == 60


def test_the_prefix_that_was_idle_longest_goes_first(tiny, tiny_file):
    model = Model(tiny_file, cache_bytes=7 * 32 * token_bytes(tiny))
    a, b, c, d = (TOKENS[n : n + 50] for n in range(0, 400, 100))
    cached = [model.generate(prompt, max_tokens=1).usage.cached_tokens for prompt in (a, b, c, a, d, a, c, b)]
    assert cached == [0, 0, 0, 49, 0, 49, 49, 0]


def test_prefixes_stay_modest_without_a_budget(model):
    for n in range(100):
        model.generate([n, 1], max_tokens=1)
    assert used_bytes(model) == 32 * 32 * token_bytes(model)
    model.close()
    assert model._runtime.scheduler.idle.prefixes.evict() is False


def test_a_fork_shares_pages_until_it_writes(model):
    page, context = 32 * token_bytes(model), Context(model)
    context.eval(TOKENS[:100])
    twin = context.fork()
    assert used_bytes(model) == 4 * page
    ours, theirs = context.eval([1]), twin.eval([2, 3])
    assert used_bytes(model) == 5 * page
    twin.truncate(10)
    twin.eval(TOKENS[500:600])
    for logits, tail in ((ours, [1]), (theirs, [2, 3]), (context.eval([4]), [1, 4])):
        assert np.array_equal(logits, Context(model).eval(TOKENS[:100] + tail))
    del context, twin
    assert busy_bytes(model) == 0


def test_a_long_chat_recomputes_at_most_its_last_turn(tiny_file):
    """Random bytes are not UTF-8, so each reply comes back in other tokens. Some turns are cancelled."""
    model = Model(tiny_file, context_size=256)
    chat, steps = model.chat("Be brief."), record_steps(model)
    for turn in range(40):
        if turn % 5 == 4:
            with chat.stream("Never mind", ignore_eos=True, draft=None) as stream:
                assert len(list(zip(range(200), stream.events(), strict=False))) == 200
        steps.clear()
        chat.send(f"Question {turn}", max_tokens=40, ignore_eos=True, seed=turn, draft=None)
        assert sum(map(sum, steps)) < 256
    assert chat.context.dropped > 2000
    fresh = Context(model, size=256, keep=chat.context._state.config.keep)
    assert np.array_equal(chat.context.eval([1]), fresh.eval(chat.context.tokens))


def test_scores_are_sums_of_log_probabilities(model):
    prompt, endings = TOKENS[:100], [TOKENS[100:101], [], TOKENS[200:270], TOKENS[100:105]]
    steps = record_steps(model)
    scores = model.score(prompt, endings)
    assert sum(map(sum, steps)) == 100 + 69 + 4
    expected = [
        reference.log_softmax(TinyModel().logits(prompt + ending))[range(99, 99 + len(ending)), ending].sum()
        for ending in endings
    ]
    assert scores.dtype == np.float32
    assert scores == pytest.approx(expected, rel=1e-4)
    assert np.array_equal(model.score("ab", ["cd", ""]), model.score([97, 98], [[99, 100], []]))
    assert model.score("ab", []).shape == (0,)


def test_wrong_scoring(model):
    with pytest.raises(TypeError, match="not one str"):
        model.score("a", "bc")
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model.score("a", [[999]])
    with pytest.raises(ContextOverflowError, match=r"513 tokens.* 512"):
        model.score(TOKENS[:500], [[1], TOKENS[:13]])


def test_logprobs_are_the_models_own(model):
    stream = model.stream(TOKENS[:9], **SHORT, temperature=2, logit_bias={7: 3}, repeat_penalty=2)
    events, result = list(stream.events()), stream.result
    assert [event for event in events if isinstance(event, Token)] == result.logprobs
    assert [token.id for token in result.logprobs] == result.tokens
    rows = reference.log_softmax(Context(model).eval(TOKENS[:9] + result.tokens[:-1], all_logits=True))[8:]
    for token, row in zip(result.logprobs, rows, strict=True):
        assert list(token.alternatives) == np.argsort(-row)[:3].tolist()
        assert [token.logprob, *token.alternatives.values()] == pytest.approx(
            row[[token.id, *token.alternatives]]
        )
    assert model.generate("a", max_tokens=1).logprobs is None
    assert model.generate("a", max_tokens=1, logprobs=0, ignore_eos=True).logprobs[0].alternatives == {}
