"""Routing, convolutions, Mamba-2 and matrices by head against float64, on the CPU and on each GPU driver."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import doubles, error
from units import open_unit

from llamacore import _core, kernels

EPS = float(np.finfo(np.float32).eps)
rngs = st.integers(0, 2**32).map(np.random.default_rng)
# Three sequences, each of which takes a few tokens in each step.
schedules = st.lists(st.tuples(*[st.sampled_from([1, 1, 2, 3, 19])] * 3), min_size=1, max_size=4)


@pytest.fixture(params=[*_core.instruction_sets(), "opencl", "cuda", "metal-portable"])
def unit(request):
    return open_unit(request.param)


def examples(count, **strategies):
    """Like `given`. A GPU gets fewer, since it compiles and tests its kernels for each."""

    def decorate(test):
        def run(unit):
            many = settings(max_examples=count if isinstance(unit, _core.Cpu) else 4)
            many(given(unit=st.just(unit), **strategies)(test))()

        return run

    return decorate


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def whole_and_the_same_in_steps(operation, inputs, weights, steps):
    """The result for one text. Sequences that read it in those steps must get the same bits."""
    whole = operation(inputs, **weights, steps=[[len(inputs[0])]])
    ends = np.cumsum(steps, 0).ravel()
    rows = np.concatenate([np.arange(end - n, end) for end, n in zip(ends, np.ravel(steps), strict=True)])
    assert np.array_equal(operation([x[rows] for x in inputs], **weights, steps=steps), whole[rows])
    return whole


def convolution(x, filter, bias):
    padded = np.pad(doubles(x), ((len(filter) - 1, 0), (0, 0)))
    return sum(padded[i : i + len(x)] * row for i, row in enumerate(filter)) + (bias if len(bias) else 0)


@examples(
    15,
    rng=rngs,
    steps=schedules,
    channels=st.integers(1, 70),
    taps=st.sampled_from([2, 3, 4, 16]),
    biased=st.booleans(),
    silu=st.booleans(),
)
def test_convolution(unit, rng, steps, channels, taps, biased, silu):
    x, filter = floats(rng, np.sum(steps, 0).max(), channels), floats(rng, taps, channels)
    bias = floats(rng, channels * biased)
    ours = whole_and_the_same_in_steps(
        unit.convolve, [x], {"filter": filter, "bias": bias, "silu": silu}, steps
    )
    expected = convolution(x, filter, bias)
    bound = (taps + 8) * EPS * convolution(abs(x), abs(filter), abs(bias))
    assert np.all(abs(ours - (reference.silu(expected) if silu else expected)) <= bound)


@examples(
    12,
    rng=rngs,
    steps=schedules,
    # Groups, heads, head size and state size: published heads, padded ones, and ones smaller than a strip.
    shape=st.sampled_from([(1, 2, 64, 128), (2, 4, 80, 16), (3, 3, 5, 6)]),
    taps=st.sampled_from([1, 4]),
)
def test_mamba(unit, rng, steps, shape, taps):
    (groups, heads, size, state_size), tokens = shape, np.sum(steps, 0).max()
    inner, channels = heads * size, heads * size + 2 * groups * state_size
    mixed, gate, step = (floats(rng, tokens, width) for width in (channels, inner, heads))
    filter, bias, norm = floats(rng, taps, channels), floats(rng, channels), floats(rng, inner)
    decay, step_bias, skip = -np.exp(2 * floats(rng, heads)), 3 * floats(rng, heads), floats(rng, heads)
    weights = {"filter": filter, "bias": bias, "by_head": (decay, step_bias, skip), "norm": norm}
    weights |= {"groups": groups, "epsilon": 0.01}
    ours = whole_and_the_same_in_steps(unit.scan, [mixed, gate, step], weights, steps)

    x, b, c = np.split(reference.silu(convolution(mixed, filter, bias)), [inner, (inner + channels) // 2], 1)
    b, c = (np.repeat(each.reshape(tokens, groups, -1), heads // groups, 1) for each in (b, c))
    x, step = x.reshape(tokens, heads, size), np.logaddexp(0, doubles(step) + step_bias)[..., None]
    state, y = np.zeros((heads, size, state_size)), x * skip[:, None]
    for t in range(tokens):
        state = (
            state * np.exp(step[t] * decay[:, None])[..., None] + (step[t] * x[t])[..., None] * b[t, :, None]
        )
        y[t] += np.einsum("hpn,hn->hp", state, c[t])
    gated = (y.reshape(tokens, -1) * reference.silu(doubles(gate))).reshape(tokens, groups, -1)
    assert max(map(error, ours, reference.rms_norm(gated, 1, 0.01).reshape(tokens, -1) * norm)) < 2**-16


@examples(
    20,
    rng=rngs,
    tokens=st.integers(1, 9),
    # Experts, and then all groups, the used ones, and how many experts give a group its score.
    shape=st.sampled_from([(6, (1, 1, 2)), (64, (8, 4, 2)), (15, (5, 2, 1))]),
    used=st.integers(1, 6),
    sigmoid=st.booleans(),
    normalized=st.booleans(),
    biased=st.booleans(),
)
def test_routing(unit, rng, tokens, shape, used, sigmoid, normalized, biased):
    count, (groups, used_groups, summed) = shape
    scores, bias = 2 * floats(rng, tokens, count), (floats(rng, count * biased) - 3) / 4  # mostly below 0
    weights = 1 / (1 + np.exp(-doubles(scores))) if sigmoid else np.exp(reference.log_softmax(scores))
    merits = (weights + (bias if biased else 0)).reshape(tokens, groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(merits)[..., -summed:].sum(-1)))
    merits = np.where(ranks[..., None] < used_groups, merits, -np.inf).reshape(tokens, -1)
    expected = weights * (np.argsort(np.argsort(-merits)) < used)
    expected /= expected.sum(1, keepdims=True) if normalized else 1
    ours = unit.route(scores, used=used, sigmoid=sigmoid, normalized=normalized, bias=bias, groups=shape[1])
    np.testing.assert_allclose(ours, expected, rtol=(count + 32) * EPS)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing_takes_the_earlier_of_equals_and_survives_extreme_scores(unit, sigmoid):
    scores = np.float32([[1] * 8, [-200] * 8, [0, 0, 0, 0, 0, 0, 300, 300]])
    ours = unit.route(scores, used=2, sigmoid=sigmoid, normalized=True, bias=[], groups=(4, 2, 2))
    np.testing.assert_allclose(ours[[0, 2]], [[0.5, 0.5] + [0] * 6, [0] * 6 + [0.5, 0.5]], rtol=4 * EPS)
    assert np.isfinite(ours).all()


@examples(
    10,
    rng=rngs,
    tokens=st.sampled_from([1, 2, 13]),
    heads=st.integers(1, 5),
    rows=st.integers(1, 50),
    rest=st.integers(0, 5),
    format=st.sampled_from(["F32", "Q5_0"]),
)
def test_each_head_is_multiplied_by_its_own_matrix(unit, rng, tokens, heads, rows, rest, format):
    raw, x = kernels.quantize(floats(rng, heads * rows, 96), format), floats(rng, tokens, heads, 96 + rest)
    ours = unit.matmul_heads(x.reshape(tokens, -1), raw, format, heads).reshape(tokens, heads, -1)
    expected = np.einsum(
        "thc,hrc->thr", x[..., :96], kernels.dequantize(raw, format).reshape(heads, rows, -1)
    )
    # Inputs may be rounded to 8 bits: by 1/254 of at most 5 deviations, in each of 96 products.
    assert np.all(abs(ours[..., :rows] - expected) < (0.3 if format == "Q5_0" else 0.03))
    assert np.array_equal(ours[..., rows:], x[..., 96:])
