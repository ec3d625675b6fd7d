"""Each stage against its formula in float64."""

import dataclasses
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import doubles, log_softmax

from llamacore import Sampler

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
EPS = float(np.finfo(np.float32).eps)


@st.composite
def logit_rows(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.integers(1, 40) | st.just(1500))
    logits = rng.normal(draw(st.sampled_from([0, -300])), draw(st.sampled_from([0.1, 3, 50, 1e30])), count)
    logits = logits.round() if draw(st.booleans()) else logits  # ties
    logits[1:][rng.random(count - 1) < draw(st.sampled_from([0, 0.3]))] = -np.inf
    return np.float32(logits)


def softmax(logits, kept=slice(None), temperature=1):
    out = np.zeros(len(logits))
    out[kept] = np.exp(log_softmax((doubles(logits[kept]) - np.max(logits[kept])) / temperature))
    return out


def best_first(logits):
    return np.argsort(-logits, kind="stable")


def prefix_holding(logits, order, mass):
    """The shortest start of `order` that holds `mass`. A sum within rounding of it could go either way."""
    sums = np.cumsum(softmax(logits, order)[order])
    assume(abs(sums - mass).min() > 1e-9)
    return order[: np.searchsorted(sums, mass) + 1]


def typical(logits, kept, mass):
    kept = np.sort(kept[np.isfinite(logits[kept])])
    log_p = log_softmax(logits[kept])
    distance = abs(-log_p + np.exp(log_p) @ log_p)
    chosen = prefix_holding(logits, kept[np.argsort(distance, kind="stable")], mass)
    edge = distance[kept == chosen[-1]]
    assume(len(set(logits[kept][abs(distance - edge) <= 1e-9 * (1 + edge)])) == 1)
    return chosen


def check(logits, expected, history=(), slack=0.0, **fields):
    ours = Sampler(**OFF | fields).probabilities(logits, history)
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, expected, rtol=EPS + slack, atol=1e-37)


@given(logit_rows(), st.sampled_from([1e-30, 0.01, 0.8, 1, 7, 1e30]))
def test_temperature(logits, temperature):
    check(logits, softmax(logits, temperature=temperature), temperature=temperature)


@given(logit_rows(), st.integers(1, 60))
def test_top_k(logits, k):
    check(logits, softmax(logits, best_first(logits)[:k]), top_k=k)


@given(logit_rows(), st.floats(0, 0.999))
def test_top_p(logits, p):
    check(logits, softmax(logits, prefix_holding(logits, best_first(logits), p)), top_p=p)


@given(logit_rows(), st.floats(1e-6, 1))
def test_min_p(logits, p):
    check(logits, softmax(logits, doubles(logits) - logits.max() >= np.log(p)), min_p=p)


@given(logit_rows(), st.floats(0.01, 0.999))
def test_typical(logits, p):
    check(logits, softmax(logits, typical(logits, np.arange(len(logits)), p)), typical_p=p)


@given(logit_rows(), st.data(), st.floats(0.5, 2), st.floats(-2, 2), st.floats(-2, 2), st.integers(-1, 12))
def test_bias_and_penalties(logits, data, repeat, presence, frequency, last_n):
    logits = logits.clip(-400, 400)
    ids = st.integers(0, len(logits) - 1)
    history, bias = data.draw(st.lists(ids, max_size=20)), data.draw(st.dictionaries(ids, st.floats(-9, 9)))
    moved = doubles(logits)
    for token, amount in bias.items():
        moved[token] += amount
    for token, count in Counter(history if last_n < 0 else history[max(0, len(history) - last_n) :]).items():
        moved[token] = moved[token] / repeat if moved[token] > 0 else moved[token] * repeat
        moved[token] -= count * frequency + presence
    # A logit rounds to float32 twice, and both it and the normalizer carry the error.
    check(
        logits,
        softmax(moved),
        history,
        slack=4 * EPS * max(abs(moved).max(), abs(logits).max() + 9),
        logit_bias=bias,
        repeat_penalty=repeat,
        presence_penalty=presence,
        frequency_penalty=frequency,
        repeat_last_n=last_n,
    )


@settings(max_examples=60)
@given(logit_rows())
def test_the_stages_run_in_order(logits):
    kept = typical(logits, best_first(logits)[:20], 0.9)
    kept = prefix_holding(logits, np.sort(kept)[best_first(logits[np.sort(kept)])], 0.8)
    kept = kept[doubles(logits[kept]) - logits[kept].max() >= np.log(0.2)]
    check(logits, softmax(logits, kept, 3), top_k=20, typical_p=0.9, top_p=0.8, min_p=0.2, temperature=3)


@given(logit_rows())
def test_greedy_takes_the_first_best(logits):
    assert Sampler(temperature=0).start().sample(logits) == np.argmax(logits)


def test_a_tiny_temperature_gives_the_top_token():
    assert Sampler(temperature=1e-30).start().sample([1.0, 5.0, 4.999]) == 1


def test_draws_follow_the_probabilities():
    p, draws = np.array([0.5, 0.3, 0.15, 0.05, 0]), 20_000
    logits = [*np.log(p[:4]), -np.inf]
    state = Sampler(**OFF, seed=1).start()
    along_one_seed = [state.sample(logits) for _ in range(draws)]
    across_seeds = [Sampler(**OFF, seed=seed).start().sample(logits) for seed in range(draws)]
    for tokens in (along_one_seed, across_seeds):
        assert np.all(abs(np.bincount(tokens, minlength=5) / draws - p) <= 4 * np.sqrt(p * (1 - p) / draws))


def test_a_draw_depends_on_the_seed_and_its_position_alone():
    flat = np.zeros(1000)
    a, b, other = (Sampler(**OFF, seed=seed).start() for seed in (7, 7, 8))
    a.sample(flat), b.sample([1.0]), other.sample(flat)
    tokens = [[state.sample(flat) for _ in range(20)] for state in (a, b, other)]
    assert tokens[0] == tokens[1] != tokens[2]


def test_a_state_remembers_its_draws():
    state = Sampler(temperature=0, presence_penalty=10).start([0])
    assert [state.sample([4.0, 3.0, 2.0, 1.0]) for _ in range(4)] == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("logits", "words"),
    [
        ([0, np.nan], "NaN"),
        ([0, np.inf], r"\+inf"),
        ([-np.inf] * 3, "every logit is -inf"),
        ([], "shape"),
        ([[1.0]], "shape"),
    ],
)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_bad_logits_are_never_a_silent_token(logits, words, temperature):
    with pytest.raises(ValueError, match=words):
        Sampler(temperature=temperature).start().sample(logits)


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("temperature", float("nan"), ValueError),
        ("temperature", -1, ValueError),
        ("temperature", "hot", TypeError),
        ("temperature", None, TypeError),
        ("top_k", 1.5, TypeError),
        ("top_k", 2**40, ValueError),
        ("top_p", 1.1, ValueError),
        ("repeat_penalty", 0, ValueError),
        ("seed", -1, ValueError),
        ("seed", True, TypeError),
        ("logit_bias", {1: float("inf")}, ValueError),
        ("logit_bias", {"the": 1}, TypeError),
        ("logit_bias", [1], TypeError),
    ],
)
def test_wrong_fields_are_named(field, value, error):
    with pytest.raises(error, match=field):
        Sampler(**{field: value})


def test_ids_outside_the_logits():
    with pytest.raises(ValueError, match="9 in logit_bias"):
        Sampler(logit_bias={9: 1}).probabilities([1.0, 2.0])
    with pytest.raises(ValueError, match="9 in the history"):
        Sampler(repeat_penalty=2).probabilities([1.0, 2.0], [9])


def test_a_sampler_is_a_frozen_value():
    bias = {3: -np.inf}
    sampler = Sampler(top_k=np.int64(5), logit_bias=bias)
    bias[4] = 1
    assert (sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p) == (0.8, 5, 0.95, 0.05)
    assert repr(sampler) == "Sampler(top_k=5, logit_bias={3: -inf})"
    assert {sampler} == {pickle.loads(pickle.dumps(sampler))} == {dataclasses.replace(sampler)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        sampler.top_k = 1
