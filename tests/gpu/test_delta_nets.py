"""Gated delta nets on each GPU back end: the operation against numpy, and the state's life in a model."""

from bisect import bisect_left
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from cache import busy_bytes, used_bytes
from reference import error
from test_models import passed_through
from units import GPUS, device_of, open_unit

import llamacore
from llamacore import Context, Model, _core

TOKENS = np.random.default_rng(0).integers(5, 256, 200).tolist()
# These kernels use no instruction of a device's own, so one unit of each driver is enough.
DRIVERS = list({device.split(":")[0]: name for name, (device, _) in reversed(GPUS.items())}.values())
# Key heads, value heads, head size and taps: Qwen3.5's heads, padded ones, and ones too large for one group.
SHAPES = [(1, 2, 128, 4), (3, 6, 38, 3), (1, 1, 162, 1)]
# PoCL takes many seconds to compile each shape.
CASES = [
    case for case in product(["scalar", *DRIVERS], SHAPES) if case[0] != "opencl" or case[1] == SHAPES[1]
]
EPSILON = 1e-6
BOUND = 2**-7  # of whole models, in which tensor cores round to float16


def problem(shape, tokens):
    key_heads, heads, size, taps = shape
    channels, random = (2 * key_heads + heads) * size, np.random.default_rng(size)
    widths = channels, heads * size, heads, heads
    inputs = [2 * random.standard_normal((tokens, width), np.float32) for width in widths]
    weights = {
        "filter": random.standard_normal((taps, channels), np.float32),
        "decay": -np.geomspace(0.01, 16, heads, dtype=np.float32),
        "alpha_bias": random.uniform(-8, 0, heads).astype(np.float32),
        "norm": random.standard_normal(size, np.float32),
    }
    return inputs, weights


def in_numpy(inputs, weights):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def unit_length(x):
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + EPSILON)

    qkv, gate, beta, alpha = map(np.float64, inputs)
    (tokens, heads), size, taps = beta.shape, len(weights["norm"]), len(weights["filter"])
    padded = np.pad(qkv, ((taps - 1, 0), (0, 0)))
    mixed = sum(padded[i : i + tokens] * row for i, row in enumerate(weights["filter"]))
    mixed = (mixed * sigmoid(mixed)).reshape(tokens, -1, size)
    q, k = (np.tile(unit_length(x), (heads // x.shape[1], 1)) for x in np.split(mixed[:, :-heads], 2, 1))
    decay = np.exp(weights["decay"] * np.logaddexp(0, alpha + weights["alpha_bias"]))
    state, out = np.zeros((heads, size, size)), np.zeros((tokens, heads, size))
    for t in range(tokens):
        state *= decay[t, :, None, None]
        change = sigmoid(beta[t, :, None]) * (mixed[t, -heads:] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t, :, :, None] * change[:, None]
        out[t] = np.einsum("hkv,hk->hv", state, q[t]) / size**0.5
    out *= weights["norm"] / np.sqrt((out * out).mean(-1, keepdims=True) + EPSILON)
    return out.reshape(tokens, -1) * gate * sigmoid(gate)


def in_steps(unit, inputs, weights, steps):
    """Every sequence reads the same text. Returns the results of each."""
    done, rows, owners = np.zeros(len(steps[0]), int), [], []
    for counts in steps:
        for sequence, count in enumerate(counts):
            rows += range(done[sequence], done[sequence] + count)
            owners += [sequence] * count
        done += counts
    out = open_unit(unit).delta_rule([x[rows] for x in inputs], **weights, epsilon=EPSILON, steps=steps)
    return [out[np.equal(owners, sequence)] for sequence in range(len(done))]


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_the_rule_matches_numpy_with_the_same_bits_in_any_steps(name, shape):
    inputs, weights = problem(shape, 50)
    [whole] = in_steps(name, inputs, weights, [[50]])
    assert max(map(error, whole, in_numpy(inputs, weights))) < 2**-16
    steps = [[1, 0, 1], [1, 17, 2], [1, 1, 1], [16, 0, 1], [0, 1, 1], [2, 31, 3], [1, 0, 0], [5, 0, 33]]
    for cut in in_steps(name, inputs, weights, steps):
        assert np.array_equal(cut, whole[: len(cut)])


@pytest.mark.parametrize("name", DRIVERS)
def test_many_sequences_share_a_step(name):
    inputs, weights = problem(SHAPES[1], 3)
    [whole] = in_steps(name, inputs, weights, [[3]])
    steps = [[1, 0] * 20, [1] * 40, [1] * 40]  # the pool of states grows on the way
    for cut in in_steps(name, inputs, weights, steps):
        assert np.array_equal(cut, whole[: len(cut)])


@pytest.fixture(params=DRIVERS)
def load(request, family, monkeypatch):
    monkeypatch.setenv("LLAMACORE_KERNELS", "portable")
    monkeypatch.setenv("LLAMACORE_GEMM", "own")

    def load(**options):
        return Model(family("qwen35").path, device=device_of(request.param).id, **options)

    load.unit = open_unit(request.param)
    return load


def test_a_saved_state_opens_on_any_device(load, tmp_path):
    models = [load(gpu_layers=layers) for layers in (4, 2, 0)]
    context = Context(models[0])
    context.eval(TOKENS[:20])
    opened = passed_through(models, context, tmp_path)
    expected = context.eval(TOKENS[20:21])
    for index, loaded in enumerate(opened):
        assert len(loaded._state.sequence) == 20
        assert error(loaded.eval(TOKENS[20:21]), expected) <= (BOUND if index else 0)


@pytest.mark.parametrize("layers", [4, 2])
def test_forks_drafts_and_abandoned_passes_leave_a_state_alone(load, layers):
    model = load(gpu_layers=layers)
    core = model._runtime.engine.core

    def step(sequence, tokens):
        return core.step([_core.Span(sequence, tokens, 1)], 0, lambda: None, None)[0]

    sequence = core.new_sequence(512, 0, ("f16", "f16"))
    step(sequence, TOKENS[:10])
    twin = sequence.fork()
    state, expected = core.read_state(sequence), step(twin, TOKENS[10:11])
    step(sequence, TOKENS[50:54])
    assert sequence.truncate(12) == 10
    assert np.array_equal(core.read_state(sequence), state)
    assert np.array_equal(step(sequence, TOKENS[10:11]), expected)

    def interrupt():
        raise KeyboardInterrupt

    samples = _core.SampleStream(_core.Sampler(_core.SamplerSettings(), []), None)
    with pytest.raises(KeyboardInterrupt):  # the step goes on generating until its first poll
        core.step([_core.Span(sequence, [7], 1, samples, 10**6)], 60, interrupt, None)
    for token in [7, *(sample[0] for sample in samples.since(0))][:-1]:
        step(twin, [token])
    assert len(sequence) == len(twin)
    assert np.array_equal(core.read_state(sequence), core.read_state(twin))


@pytest.mark.parametrize("load", ["opencl"], indirect=True)
@pytest.mark.parametrize("layers", [4, 2])
def test_a_device_that_barely_holds_its_layers_has_room_for_their_states(load, layers, monkeypatch):
    def with_spare(spare):
        with monkeypatch.context() as patch:
            patch.setattr(
                _core, "Gpu", lambda *args, **options: gpu(*args, **options | {"host_spare": spare})
            )
            return load(context_size=64)

    def holds(spare):
        with suppress(llamacore.DeviceError), with_spare(spare) as model:
            return model.device.gpu_layers >= layers
        return False

    gpu = _core.Gpu
    if not load.unit.shares_memory:
        pytest.skip("only a device that shares the host's memory can be made small")
    spares = range(0, 1 << 23, 1 << 15)
    with with_spare(spares[bisect_left(spares, True, key=holds)]) as model:
        assert model.device.gpu_layers == layers
        assert model._runtime.engine.core.cache_bytes >= Context(model)._state.sequence.bytes_for(64)


def test_states_count_in_the_budget_and_are_given_back(load):
    before = load.unit.used_bytes
    with load() as model:
        context = Context(model)
        context.eval(TOKENS[:5])
        state, held = context._state.sequence.state_bytes, used_bytes(model)
        assert held == state + 32 * context._state.sequence.page_tables[0][0]
        assert model._runtime.engine.core.host_cache_bytes_used == held * load.unit.shares_memory
        model.generate_many([TOKENS[:3], TOKENS[3:9]], max_tokens=6, ignore_eos=True)
        del context
        assert busy_bytes(model) == 0
    with load(cache_bytes=held - 1) as model, pytest.raises(llamacore.OutOfMemoryError, match="cache_bytes"):
        Context(model).eval(TOKENS[:5])
    del model
    assert load.unit.used_bytes <= before
