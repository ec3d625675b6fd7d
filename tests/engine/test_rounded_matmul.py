"""The image encoders' matmul, which rounds 16-bit floats to 16-bit integers, against float64."""

import gguf
import numpy as np
import pytest
from blocks import decode, kind
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import doubles

from llamacore import _core

SLAB, NORM = 256, 32700
EPS = float(np.finfo(np.float32).eps)


@pytest.fixture(scope="module", params=_core.instruction_sets())
def cpus(request):
    return [_core.Cpu(request.param, threads, rounded=True) for threads in (1, 3)]


def encode(w, name):
    return gguf.quantize(np.float32(w), kind(name)).view(np.uint8)


def bound(x, w):
    """In a slab each number is off by half a step at most, and the step is the norm over NORM."""
    total = (x.shape[1] + 8) * EPS * (abs(x) @ abs(w).T)  # where it stays in float32
    for first in range(0, x.shape[1], SLAB):
        a, b = (abs(each[:, first : first + SLAB]) for each in (x, w))
        da, db = (0.501 * (np.linalg.norm(each, axis=1, keepdims=True) + 2**-40) / NORM for each in (a, b))
        total += (a + da) @ (b + db).T - a @ b.T
    return total


@settings(max_examples=40)
@given(
    rng=st.integers(0, 2**32).map(np.random.default_rng),
    name=st.sampled_from(["F16", "BF16"]),
    tokens=st.integers(1, 20),
    rows=st.integers(1, 300),
    cols=st.integers(1, 70) | st.sampled_from([255, 256, 257, 800]),
    size=st.sampled_from([0, 1e-6, 1, 1e12]),
    tails=st.sampled_from([1, 30]),
)
@example(rng=np.random.default_rng(0), name="F16", tokens=13, rows=1000, cols=530, size=1, tails=30)
def test_it_is_within_its_rounding_whatever_the_batch(cpus, rng, name, tokens, rows, cols, size, tails):
    x = np.float32(rng.standard_t(tails, (tokens, cols)) * size)
    raw = encode(rng.standard_t(tails, (rows, cols)).clip(-6e4, 6e4), name)
    w, ours = doubles(decode(raw, name)), cpus[1].matmul(x, raw, name)
    assert np.all(abs(ours - doubles(x) @ w.T) <= bound(doubles(x), w))
    assert np.array_equal(cpus[0].matmul(x[-1:], raw[-1:], name), ours[-1:, -1:])


def test_no_sum_overflows_and_a_nan_stays(cpus):
    """A product is largest where the rows are parallel, and a number where it is alone."""
    w = np.vstack([np.ones(512), -np.ones(512), np.eye(512)[:2] * [[65504], [-65504]]])
    assert np.all(abs(cpus[0].matmul(np.float32(w), encode(w, "F16"), "F16") - w @ w.T) <= bound(w, w))
    x = np.float32(w)
    x[0, 300] = np.nan
    assert np.isnan(cpus[0].matmul(x, encode(w, "F16"), "F16")).tolist() == [[True] * 4] + [[False] * 4] * 3
