"""Decoding and matmuls in every format, against `gguf.quants` and float64."""

import itertools

import gguf
import numpy as np
import pytest
from blocks import FLOATS, FORMATS, QUANTIZED, SCALES, block_values, decode, kind, peer_decode, random_blocks
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import doubles
from units import GPUS, NVIDIA, open_unit, units_of

from llamacore import _core, kernels

EPS = np.finfo(np.float32).eps
TINY = np.finfo(np.float32).tiny
rngs = st.integers(0, 2**32).map(np.random.default_rng)
odd_rows = st.integers(1, 150)
odd_tokens = st.integers(1, 15) | st.sampled_from([1, 33, 70])
CODEBOOKS = [name for name in FORMATS if name.startswith(("IQ1", "IQ2", "IQ3"))]
# On a GPU, each of these shares its layout with another format, and is left to the test of its decoding.
ALIKE = ["IQ1_S", "IQ2_XXS", "IQ2_S", "IQ3_S", "TQ1_0", "TQ2_0", "Q2_0"]
GPU_FORMATS = [name for name in FORMATS if name not in ALIKE]


def on_each_backend(names):
    cases = [(backend, name) for backend in ("cpu", "neon") for name in names]
    cases += [
        (backend, name) for backend in ("cuda", "metal", "opencl") for name in names if name in GPU_FORMATS
    ]
    return pytest.mark.parametrize(("backend", "name"), cases)


def magnitudes(raw, name):
    """Per weight, the sizes of the terms that the kernels sum apart: its scaled code and its minimum."""
    if name in FLOATS or len(SCALES[name][0]) < 2:
        return abs(doubles(decode(raw, name)))
    parts = []
    for offset in SCALES[name][0]:
        blocks = raw.reshape(-1, gguf.GGML_QUANT_SIZES[kind(name)][1]).copy()
        blocks[:, offset : offset + 2] = 0
        parts.append(abs(doubles(decode(blocks.reshape(raw.shape), name))))
    return sum(parts)


def rounding_bound(x, raw, name):
    # A block's term rounds at most 4 times on its own, counting the reference's decoding, and then once for
    # each of up to two additions a block, by eps / 2 each time. A product below TINY may become 0.
    blocks = x.shape[1] // block_values(name)
    return (blocks + 3) * EPS * (abs(doubles(x)) @ magnitudes(raw, name).T) + 256 * blocks * TINY


def device_bound(unit, x, raw, name):
    """What a GPU may add to `rounding_bound`. It sums column by column."""
    if unit not in GPUS:
        return 0
    sizes, weights = abs(doubles(x)), magnitudes(raw, name).T
    bound = x.shape[1] / 2 * EPS * sizes @ weights + x.shape[1] * TINY
    if unit not in NVIDIA or name == "F32":
        return bound
    # An input, a scale and a weight each become float16. The floor is 2^-24, where the peak is 2^14 or 2^6.
    floors = (
        2.0**-38 * sizes.max(1, keepdims=True) * weights.sum(0)
        + 2.0**-24 * weights.max() * sizes.sum(1)[:, None]
    )
    return 2 * bound + 3 * 2.0**-11 * sizes @ weights + floors


@pytest.mark.parametrize("name", FORMATS)
@given(rng=rngs, rows=st.integers(1, 5), blocks=st.integers(1, 5))
def test_any_bytes_decode_as_in_gguf(name, rng, rows, blocks):
    raw = rng.integers(0, 256, (rows, blocks * gguf.GGML_QUANT_SIZES[kind(name)][1]), np.uint8)
    np.testing.assert_array_equal(kernels.dequantize(raw, name), decode(raw, name), strict=True)


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_what_gguf_lacks_decodes_as_in_llama_cpp(name):
    pytest.importorskip("llama_cpp")
    raw = random_blocks(np.random.default_rng(0), name, 9, 512)
    np.testing.assert_array_equal(kernels.dequantize(raw, name), peer_decode(raw, name))


@pytest.mark.parametrize("name", [*CODEBOOKS, "TQ1_0", "TQ2_0"])
def test_every_entry_of_a_codebook_is_read(name):
    """2,048 entries at most are drawn 65,536 times or more. One-hot inputs give the weights back."""
    raw = random_blocks(np.random.default_rng(0), name, 2048, 256)
    expected, x = decode(raw, name), 127 * np.eye(256, dtype=np.float32)
    np.testing.assert_array_equal(kernels.dequantize(raw, name), expected)
    for cpu in units_of("cpu").values():
        np.testing.assert_allclose(cpu.matmul(x, raw, name), 127 * expected.T, rtol=2 * EPS)


@pytest.mark.parametrize("name", [*CODEBOOKS, "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"])
@pytest.mark.parametrize("gpu", ["opencl", *NVIDIA, "metal-portable"])
def test_a_gpu_decodes_the_smallest_formats_without_loss(gpu, name):
    """As above, with 32,768 draws or more. Only the tensor cores may round."""
    raw, x = random_blocks(np.random.default_rng(0), name, 1024, 256), np.eye(256, dtype=np.float32)
    bound = device_bound(gpu, x, raw, name) if gpu in NVIDIA else 0
    assert np.all(abs(open_unit(gpu).matmul(x, raw, name) - decode(raw, name).T) <= bound)


def test_every_mxfp4_scale_decodes_as_in_gguf():
    """The smallest give subnormal weights, and the largest overflow."""
    raw = np.uint8([[scale, *range(0, 256, 17)] for scale in range(256)])
    np.testing.assert_array_equal(kernels.dequantize(raw, "MXFP4"), decode(raw, "MXFP4"))


@pytest.mark.parametrize(("backend", "name"), list(itertools.product(["cpu", "neon"], ["F16", "BF16"])))
def test_every_16_bit_float_is_read_exactly(name, backend):
    raw = np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    expected = decode(raw, name)
    np.testing.assert_array_equal(kernels.dequantize(raw, name), expected)
    expected[abs(expected) < TINY] = 0
    for cpu in units_of(backend).values():
        np.testing.assert_array_equal(cpu.matmul(np.ones((1, 1), np.float32), raw, name), expected.T)


@on_each_backend(QUANTIZED)
@settings(max_examples=30)
@given(rng=rngs, rows=odd_rows, tokens=odd_tokens, blocks=st.integers(1, 19), extreme=st.booleans())
def test_integer_dots_are_exact(backend, name, rng, rows, tokens, blocks, extreme):
    """Inputs that quantizing leaves as they are. The extreme ones would overflow a sum that is too narrow."""
    size = block_values(name)
    raw = random_blocks(
        rng, name, rows, blocks * size, byte_values=[0, 0x7F, 0x80, 0xFF] if extreme else None
    )
    shape = (tokens, blocks, size)
    codes = (
        np.repeat(rng.choice([-127, 127], (*shape[:2], 1)), size, 2)
        if extreme
        else rng.integers(-127, 128, shape)
    )
    codes[..., 0] = np.where(codes[..., 0] < 0, -127, 127)
    x = np.float32(codes * 2.0 ** rng.integers(-8, 8, (*shape[:2], 1))).reshape(tokens, -1)
    expected, bound = doubles(x) @ doubles(decode(raw, name)).T, rounding_bound(x, raw, name)
    for label, unit in units_of(backend).items():
        assert np.all(
            abs(unit.matmul(x, raw, name) - expected) <= bound + device_bound(label, x, raw, name)
        ), label


@on_each_backend(FORMATS)
@settings(max_examples=30)
@given(
    rng=rngs,
    rows=odd_rows,
    tokens=odd_tokens,
    length=st.integers(1, 1300),
    x_size=st.sampled_from([0, 1e-30, 1e-6, 1, 7e4, 1e25]),
    w_size=st.sampled_from([1e-5, 0.02, 1, 3000]),
)
def test_matmul_is_within_its_quantizing_error(backend, name, rng, rows, tokens, length, x_size, w_size):
    size = block_values(name)
    cols = -(-length // size) * size
    raw = random_blocks(rng, name, rows, cols, w_size)
    x = np.float32(rng.standard_t(2, (tokens, cols)) * x_size)  # with outliers
    w = doubles(decode(raw, name))
    # An input moves by half a step at most, plus three roundings on the way to its code.
    signed_dots = backend == "neon" or "dotprod" in _core.instruction_sets()
    steps = 127 * 256 if name == "Q8_0" and not signed_dots else 127
    peaks = np.repeat(abs(doubles(x)).reshape(tokens, -1, size).max(-1), size, axis=1)
    moved = 0 * peaks if name in FLOATS else peaks * (0.5 / steps + 2 * EPS)
    bound = moved @ abs(w).T + rounding_bound(abs(x) + moved, raw, name)
    if name in QUANTIZED:  # the product of a block's two scales may also become 0
        bound += cols * 128 * steps * TINY
    for label, unit in units_of(backend).items():
        own = rounding_bound(x, raw, name) + device_bound(label, x, raw, name) if label in GPUS else bound
        assert np.all(abs(unit.matmul(x, raw, name) - doubles(x) @ w.T) <= own), label


@pytest.mark.parametrize("name", GPU_FORMATS)
@pytest.mark.parametrize("gpu", GPUS)
def test_a_product_large_enough_for_the_largest_tiles(gpu, name):
    rng = np.random.default_rng(4)
    raw, x = random_blocks(rng, name, 3001, 256), rng.standard_normal((131, 256), np.float32)
    error = abs(open_unit(gpu).matmul(x, raw, name) - doubles(x) @ doubles(decode(raw, name)).T)
    assert np.all(error <= rounding_bound(x, raw, name) + device_bound(gpu, x, raw, name))


@pytest.mark.parametrize("name", FORMATS)
def test_a_result_ignores_its_neighbours_and_the_threads(isa, name):
    rng = np.random.default_rng(1)
    cols = 600 if name in FLOATS else 768
    raw, x = random_blocks(rng, name, 171, cols), rng.standard_normal((45, cols), np.float32)
    whole = _core.Cpu(isa, 1).matmul(x, raw, name)
    threaded = _core.Cpu(isa, 5)
    for count in range(1, 10):
        assert np.array_equal(
            threaded.matmul(x[count : 2 * count], raw[count:], name), whole[count : 2 * count, count:]
        )


@pytest.mark.parametrize("name", QUANTIZED)
@settings(max_examples=10)
@given(rng=rngs, rows=st.integers(1, 600), tokens=st.integers(1, 70), blocks=st.integers(1, 19))
@example(rng=np.random.default_rng(0), rows=560, tokens=49, blocks=11)
def test_the_best_instruction_set_gives_the_bits_of_its_sibling(name, rng, rows, tokens, blocks):
    """AMX takes the steps of VNNI. Any other is held to one token at a time."""
    best = _core.instruction_sets()[-1]
    raw = random_blocks(rng, name, rows, blocks * block_values(name))
    x = np.float32(rng.standard_t(2, (tokens, blocks * block_values(name))))
    sibling = open_unit("avx512" if best == "amx" else best)
    assert np.array_equal(
        open_unit(best).matmul(x, raw, name), [sibling.matmul(row[None], raw, name)[0] for row in x]
    )


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K"])
def test_sums_near_the_limit_of_an_int16_are_exact(name):
    """VNNI takes fewer steps for small enough inputs. These cross that limit, with the worst weights."""
    raw = random_blocks(np.random.default_rng(0), name, 32, 256, byte_values=[0, 0x7F, 0x80, 0xFF])
    for level in range(-80, 81):
        x = np.full((7, 256), level, np.float32)
        x[:, ::32] = np.copysign(127, level)
        expected, bound = doubles(x) @ doubles(decode(raw, name)).T, rounding_bound(x, raw, name)
        for label, unit in units_of("cpu").items():
            assert np.all(abs(unit.matmul(x, raw, name) - expected) <= bound), (label, level)


@on_each_backend(FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_input_spoils_its_own_row_only(backend, name, bad):
    rng = np.random.default_rng(2)
    x = rng.standard_normal((5, 256), np.float32)
    x[2, 77] = bad
    raw = random_blocks(rng, name, 20, 256)
    for label, unit in units_of(backend).items():
        finite = np.isfinite(unit.matmul(x, raw, name))
        assert not finite[2].any(), label
        assert np.delete(finite, 2, axis=0).all(), label
        assert not np.isfinite(unit.matmul(x[2:3], raw, name)).any(), label


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_the_public_kernels_take_what_gguf_makes(device, monkeypatch):
    monkeypatch.setenv("LLAMACORE_KERNELS", "portable")
    monkeypatch.setenv("LLAMACORE_GEMM", "own")
    rng = np.random.default_rng(3)
    w, x = rng.standard_normal((7, 64), np.float32), rng.standard_normal((64, 3)).T  # float64, not contiguous
    halves = gguf.quantize(w, kind("F16"))
    assert np.array_equal(kernels.dequantize(halves, "F16"), halves)
    np.testing.assert_allclose(
        kernels.matmul(x, halves, "F16", device=device), x @ doubles(halves).T, atol=1e-4
    )
    assert kernels.matmul(x[:0], halves, "F16", device=device).shape == (0, 7)
    assert kernels.matmul(x, halves[:0], "F16", device=device).shape == (3, 0)


@pytest.mark.parametrize(
    ("x", "raw", "name", "error", "words"),
    [
        ((1, 32), np.zeros((1, 18), np.uint8), "Q4", ValueError, "one of F32, .*Q6_K, .*not 'Q4'"),
        ((1, 32), np.zeros((1, 19), np.uint8), "Q4_0", ValueError, "19 bytes is not whole Q4_0 blocks"),
        ((1, 64), np.zeros((1, 18), np.uint8), "Q4_0", ValueError, "64 columns, and the weights have 32"),
        ((32,), np.zeros((1, 18), np.uint8), "Q4_0", ValueError, "tokens, cols"),
        ((1, 32), np.zeros(18, np.uint8), "Q4_0", ValueError, "rows, bytes"),
        ((1, 32), np.zeros((1, 18), np.float32), "Q4_0", TypeError, "uint8"),
    ],
)
def test_wrong_arguments_are_named(x, raw, name, error, words):
    with pytest.raises(error, match=words):
        kernels.matmul(np.zeros(x), raw, name)
