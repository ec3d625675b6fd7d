"""Norms, gating, RoPE and attention against float64, on every instruction set and GPU back end."""

import functools

import numpy as np
import pytest
import reference
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import doubles
from units import GPUS, open_unit, rounds_to_halves

EPS = float(np.finfo(np.float32).eps)
TINY = float(np.finfo(np.float32).tiny)
HALF_EPS = 2.0**-11  # the most that rounding to float16 moves a value, relative to it
rngs = st.integers(0, 2**32).map(np.random.default_rng)


@given(
    rng=rngs,
    tokens=st.integers(1, 5),
    width=st.integers(1, 700),
    size=st.sampled_from([0, 1e-30, 1e-3, 1, 7e4, 1e18, 1e30]),
    epsilon=st.sampled_from([2.0**-40, 2.0**-17]),
)
def test_rms_norm(unit, rng, tokens, width, size, epsilon):
    x, weight = np.float32(rng.standard_t(3, (tokens, width)) * size), np.float32(rng.normal(1, 1, width))
    expected = reference.rms_norm(x, weight, epsilon)
    # No partial sum has more than width / 16 + 41 roundings, and the square root halves their effect.
    bound = (width / 64 + 14) * EPS * abs(expected) + 4 * TINY
    assert np.all(abs(unit.rms_norm(x, weight.tolist(), epsilon) - expected) <= bound)


@given(
    rng=rngs,
    tokens=st.integers(1, 9),
    rows=st.integers(1, 70),
    size=st.sampled_from([1e-20, 0.1, 5, 60, 1e4, 1e30]),
)
def test_swiglu(unit, rng, tokens, rows, size):
    gate, up = np.float32(rng.normal(0, size, (rows, 1))), np.float32(rng.normal(0, 1, (rows, 1)))
    x = np.float32(2.0 ** rng.integers(-2, 3, (tokens, 1)))  # so that the products are exact
    expected = reference.silu(doubles(x @ gate.T)) * (x @ up.T)
    # The exponential is within 2 ulp and counts at most 1.5 times, four roundings follow, and e^-87 is 0.
    bound = 5 * EPS * abs(expected) + 90 * np.exp(-87) * abs(x @ up.T) + TINY
    assert np.all(abs(unit.glu(x, gate.view(np.uint8), up.view(np.uint8), "F32") - expected) <= bound)


def attend(unit, q, k, v, scale, frequencies, size=1 << 20, keep=0, types=("f16", "f16")):
    flat = (np.float32(x).reshape(len(x), -1) for x in (q, k, v))
    out = unit.attention(
        *flat,
        heads=q.shape[1],
        kv_heads=k.shape[1],
        scale=scale,
        frequencies=list(frequencies),
        size=size,
        types=types,
        keep=keep,
    )
    return out.reshape(len(q), q.shape[1], -1)


def attention_bound(unit, q, k, v, scale, key_error):
    """If each score is off by at most e, each weight is off by a factor within exp(2e)."""
    reach = scale * np.linalg.norm(q, axis=-1, keepdims=True) * np.linalg.norm(k, axis=-1).max()
    # Tensor cores take queries and keys in float16, and then weights and values.
    rounding = 2 * HALF_EPS * rounds_to_halves(unit)
    score_error = reach * (key_error + rounding + (q.shape[-1] + 8) * EPS)
    return (np.expm1(2 * np.minimum(score_error, 1)) + rounding + (len(q) + 8) * EPS) * abs(v).max() + TINY


def halves(rng, size, shape):
    return doubles(np.float16(rng.normal(0, size, shape)))


@settings(max_examples=40)
@given(
    rng=rngs,
    tokens=st.integers(1, 70) | st.sampled_from([257, 300]),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    key_size=st.sampled_from([1, 7, 16, 64, 80, 256]),
    value_size=st.sampled_from([1, 17, 48, 64]),
    sharpness=st.sampled_from([0, 1, 30, 300]),
    value=st.sampled_from([1e-6, 1, 1e4]),
    size=st.integers(1, 320),
    kept=st.floats(0, 0.99),
)
def test_attention(unit, rng, tokens, kv_heads, group, key_size, value_size, sharpness, value, size, kept):
    """Keys and values that float16 holds exactly, and no RoPE, so only float32 rounding is left."""
    q = doubles(np.float32(rng.normal(0, sharpness, (tokens, kv_heads * group, key_size))))
    k, v = halves(rng, 1, (tokens, kv_heads, key_size)), halves(rng, value, (tokens, kv_heads, value_size))
    arguments = (q, k, v, float(np.float32(key_size**-0.5)), [], size, int(kept * size))
    assert np.all(
        abs(attend(unit, *arguments) - reference.attention(*arguments))
        <= attention_bound(unit, *arguments[:4], 0)
    )


@settings(max_examples=40)
@given(
    rng=rngs,
    tokens=st.integers(2, 90),
    pairs=st.integers(1, 20),
    unturned=st.integers(0, 5),
    base=st.sampled_from([2, 1e4, 1e7]),
    size=st.integers(2, 100),
    kept=st.floats(0, 0.99),
)
def test_rope_in_a_window_that_shifts(unit, rng, tokens, pairs, unturned, base, size, kept):
    """With one-hot values the output is the weights, so the log of each can be held to the scores' error."""
    q, k = (doubles(np.float32(rng.normal(0, 1, (tokens, 1, 2 * pairs + unturned)))) for _ in "qk")
    arguments = (
        q,
        k,
        np.eye(tokens)[:, None],
        0.25,
        base ** (-np.arange(pairs) / pairs),
        size,
        int(kept * size),
    )
    ours, expected = attend(unit, *arguments), reference.attention(*arguments)
    assert np.array_equal(ours == 0, expected == 0)
    assert np.all(abs(ours - expected) <= expected * attention_bound(unit, *arguments[:4], HALF_EPS))


def test_rope_holds_far_from_the_start(unit):
    """Scores depend on distance alone, so a text that repeats gives the same output 200,000 positions on."""
    rng = np.random.default_rng(0)
    q, k, v = (np.tile(halves(rng, 1, (8, 1, 4)), (25_000, 1, 1)) for _ in "qkv")
    out = attend(unit, q, k, v, 0.5, [0.987654321, 0.0123], size=8)
    assert np.all(abs(out[-8:] - out[8:16]) <= 2 * attention_bound(unit, q[:8], k, v, 0.5, HALF_EPS))


def test_the_cache_rounds_to_nearest_and_saturates(unit):
    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (every[1:] + every[:-1]) / 2
    values = np.concatenate(
        [every, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), np.float32([7e4, 1e30])]
    )
    values = np.resize(np.concatenate([values, -values]), (250, 1024))
    out = attend(unit, np.ones((1, 250, 1)), np.ones((1, 250, 1)), values[None], 1, [])
    assert np.array_equal(out[0], np.float16(values.clip(-65504, 65504)))


def as_stored(rng, kind, shape, *, keys):
    """Numbers that a cache of this type holds exactly. It holds the Hadamard transform of a key's blocks."""
    if kind == "f16":
        return halves(rng, 1, shape)
    extreme = -127 if kind == "q8_0" else -8
    codes = rng.integers(extreme + 1, -extreme, (*shape[:-1], -(-shape[-1] // 32), 32))
    codes[..., 0] = extreme
    blocks = codes * np.float16(
        rng.uniform(1, 2, (*codes.shape[:-1], 1)) * rng.choice([-1, 1]) / extreme
    ).astype(float)
    if keys:
        blocks = blocks @ functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 5) / 32**0.5
    return doubles(np.float32(blocks.reshape(*shape[:-1], -1)[..., : shape[-1]]))


KINDS = st.sampled_from(["f16", "q8_0", "q4_0"])


@settings(max_examples=40)
@given(
    rng=rngs,
    tokens=st.integers(1, 70) | st.just(300),
    group=st.sampled_from([1, 2, 3, 7]),
    key_size=st.sampled_from([32, 64, 96, 128, 256]),
    value_size=st.sampled_from([5, 64, 80, 96, 128, 256]),
    types=st.tuples(KINDS, KINDS),
    size=st.integers(5, 320),
)
def test_a_quantized_cache_is_read_exactly(unit, rng, tokens, group, key_size, value_size, types, size):
    q = doubles(np.float32(rng.normal(0, 1, (tokens, 2 * group, key_size))))
    k = as_stored(rng, types[0], (tokens, 2, key_size), keys=True)
    v = as_stored(rng, types[1], (tokens, 2, value_size), keys=False)
    arguments = (q, k, v, 0.125, [], size, 4)
    error = abs(attend(unit, *arguments, types) - reference.attention(*arguments))
    assert np.all(error <= attention_bound(unit, *arguments[:4], 16 * EPS))


@settings(max_examples=10)
@given(
    rng=rngs,
    tokens=st.integers(1, 70),
    shape=st.sampled_from(
        [(2, 32, 40, "f16"), (16, 64, 512, "f16"), (5, 64, 96, "q8_0"), (1, 32, 64, "q4_0")]
    ),
    size=st.integers(5, 80),
)
@example(rng=np.random.default_rng(0), tokens=270, shape=(2, 32, 40, "f16"), size=320)
def test_latent_attention(unit, rng, tokens, shape, size):
    """It is attention whose keys have their values appended, which RoPE leaves alone."""
    heads, key_size, latent_size, kind = shape
    k = as_stored(rng, kind, (tokens, 1, key_size), keys=True)
    v = as_stored(rng, kind, (tokens, 1, latent_size), keys=False)
    q = doubles(np.float32(rng.normal(0, 1, (tokens, heads, latent_size + key_size))))
    rest = (0.0625, [0.9, 0.1] if kind == "f16" and key_size == 32 else [], size, 4)
    plain = (np.roll(q, key_size, -1), np.dstack([k, v]), v)
    error = abs(attend(unit, q, k, v, *rest, (kind, kind)) - reference.attention(*plain, *rest))
    assert np.all(error <= attention_bound(unit, *plain, rest[0], HALF_EPS if rest[1] else 16 * EPS))


@pytest.mark.parametrize("size", range(32, 257, 32))
@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("gpu", [name for name in GPUS if name.startswith("metal")])
def test_each_head_size_compiles_with_each_cache_type(gpu, size, kind):
    rng, unit = np.random.default_rng(size), open_unit(gpu)
    k, v = as_stored(rng, kind, (140, 1, size), keys=True), as_stored(rng, kind, (140, 1, size), keys=False)
    q = doubles(np.float32(rng.normal(0, 1, (140, 4, size))))
    for count in (3, 140):  # each has a kernel of its own
        arguments = (q[:count], k[:count], v[:count], 0.125, [], 999, 0)
        error = abs(attend(unit, *arguments, (kind, kind)) - reference.attention(*arguments))
        assert np.all(error <= attention_bound(unit, *arguments[:4], 16 * EPS))


@pytest.mark.parametrize("size", [20, 64, 80, 96, 128, 256])
@pytest.mark.parametrize(("kind", "levels"), [("q8_0", 127), ("q4_0", 8)])
def test_a_quantized_cache_rounds_to_the_nearest_code(unit, size, kind, levels):
    """A code is off by half a step at most, or by a whole one at 4 bits, where +8 is missing."""
    rng = np.random.default_rng(size)
    q, k, v = (doubles(np.float32(rng.normal(0, 1, (40, 1, size)))) for _ in "qkv")
    alone = attend(unit, q, k, v, 1, [], size=1, types=("f16", kind))
    steps = (1.01 if levels == 8 else 0.51) + levels * HALF_EPS * rounds_to_halves(unit)
    assert np.all(abs(alone - v) <= abs(v).max(-1, keepdims=True) / levels * steps)

    # One-hot values give the weights, and so the scores. A block peaks at under 3 deviations on average.
    arguments = (q, k, np.eye(40)[:, None], size**-0.5, [0.9, 0.1], 99, 0)
    ours, expected = attend(unit, *arguments, (kind, "f16")), reference.attention(*arguments)
    assert np.log(ours[expected > 0] / expected[expected > 0]).std() < 3 / levels / 12**0.5
