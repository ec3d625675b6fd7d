"""Whole models: right against numpy, and the same to the bit however the work is cut."""

import itertools

import numpy as np
import pytest
from blocks import FORMATS
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import error
from tiny_model import VOCAB_SIZE, WIDE, TinyModel

import llamacore
from llamacore import Context, Model, _core

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 300).tolist()
# The reference rounds the cache as the engine does. Float32's error tips about one rounding in a thousand the
# other way, by 2^-10, and a model has a few such stages.
FLOAT_ERROR = 4 * 2**-10 / 1000**0.5
F16 = ("f16", "f16")


def all_logits(path, tokens=TOKENS, **options):
    return Context(Model(path, **options)).eval(tokens, all_logits=True)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return TinyModel(FORMATS, **WIDE).write(tmp_path_factory.mktemp("mixed") / "mixed.gguf")


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tied": True, "kv_heads": 6},
        {"kv_heads": 1, "heads": 7, "head_size": 6, "width": 33, "layers": 1},
    ],
)
def test_float_models_match_numpy(isa, tmp_path, shape):
    model = TinyModel(["F32", "F16", "BF16"], **shape)
    assert error(all_logits(model.write(tmp_path / "m.gguf")), model.logits(TOKENS)) < FLOAT_ERROR


def test_partial_rope(tmp_path):
    model = TinyModel()
    model.keys["llama.rope.dimension_count"] = 8
    assert error(all_logits(model.write(tmp_path / "m.gguf")), model.logits(TOKENS)) < FLOAT_ERROR


@pytest.mark.parametrize(
    "formats",
    [*([name] for name in FORMATS), FORMATS, FORMATS[::-1]],
    ids=[*FORMATS, "mixed", "others mixed"],
)
def test_every_format_runs_packed_and_mapped(isa, tmp_path, formats):
    model = TinyModel(formats, tied=len(formats) == 1, layers=2, **WIDE)
    path, tokens = model.write(tmp_path / "m.gguf"), TOKENS[:35]
    packed = all_logits(path, tokens, weights="packed")
    assert np.array_equal(packed, all_logits(path, tokens, weights="mapped"))
    # An input with a peak of 4 deviations gets noise of 4 / 127 / sqrt(12), or 0.9%. There are nine in a row.
    assert error(packed, model.logits(tokens)) < 0.009 * 9**0.5 * 2


@pytest.mark.parametrize("size", [512, 70])
def test_threads_and_batch_sizes_change_no_bit(isa, mixed, size):
    expected = all_logits(mixed, threads=1, context_size=size)
    for threads, batch_size in [(2, 1), (3, 2), (4, 7), (9, 33), (2, 1000)]:
        assert np.array_equal(
            all_logits(mixed, threads=threads, batch_size=batch_size, context_size=size), expected
        )


@settings(max_examples=25)
@given(cuts=st.sets(st.integers(1, 299), max_size=12), size=st.integers(5, 330))
def test_any_chunking_gives_the_same_bits(tiny, cuts, size):
    expected = Context(tiny, size=size).eval(TOKENS, all_logits=True)
    context = Context(tiny, size=size)
    for start, end in itertools.pairwise([0, *sorted(cuts), 300]):
        assert np.array_equal(context.eval(TOKENS[start:end]), expected[end - 1])


@pytest.mark.parametrize(("size", "keep"), [(40, 4), (16, 0), (100, 37), (2, 1)])
def test_a_shifted_window_matches_numpy(tiny, size, keep):
    logits = Context(tiny, size=size, keep=keep).eval(TOKENS, all_logits=True)
    assert error(logits, TinyModel().logits(TOKENS, size, keep)) < FLOAT_ERROR


def test_sequences_share_a_step_without_touching(mixed):
    model = Model(mixed)
    engine = model._runtime.engine
    texts = [TOKENS[:50], TOKENS[50:51], TOKENS[60:200], TOKENS[200:203]]
    sequences = [engine.core.new_sequence(size, 4, F16) for size in (512, 512, 64, 512)]
    engine.step([_core.Span(sequences[2], texts[2][:100], 0)])
    spans = zip(sequences, [texts[0], texts[1], texts[2][100:], texts[3]], [1, 0, 2, 3], strict=True)
    logits = np.concatenate(engine.step([_core.Span(*span) for span in spans]))
    alone = [
        Context(model, size=size).eval(texts[i], all_logits=True) for i, size in [(0, 512), (2, 64), (3, 512)]
    ]
    assert np.array_equal(logits, np.concatenate([alone[0][-1:], alone[1][-2:], alone[2]]))


def test_spans_with_different_outputs_share_a_step(mixed):
    engine = Model(mixed)._runtime.engine
    wishes = [(TOKENS[:40], 3, "hidden"), (TOKENS[40:45], 2, "logits"), (TOKENS[50:70], 20, "hidden")]

    def step(wishes):
        sequences = [engine.core.new_sequence(512, 0, F16) for _ in wishes]
        spans = [_core.Span(s, *wish[:2], output=wish[2]) for s, wish in zip(sequences, wishes, strict=True)]
        return engine.step(spans)

    together = step(wishes)
    assert [rows.shape for rows in together] == [(3, 256), (2, VOCAB_SIZE), (20, 256)]
    assert all(np.array_equal(rows, step([wish])[0]) for rows, wish in zip(together, wishes, strict=True))
    assert np.array_equal(together[1], all_logits(mixed, TOKENS[40:45])[-2:])


def test_the_default_budget_follows_the_hosts_limit_and_a_given_one_stays(tiny_file):
    following, fixed = (Model(tiny_file, cache_bytes=n)._runtime.engine for n in (None, 1 << 20))
    sequence = following.core.new_sequence(512, 0, F16)
    sequence.reserve(40)
    used = 64 * sequence.page_tables[0][0]
    assert following.core.host_cache_bytes_used == used
    for engine in (following, fixed):
        engine.core.limit_host_cache(used)
    assert (following.core.cache_bytes, fixed.core.cache_bytes) == (used, 1 << 20)
    with pytest.raises(llamacore.OutOfMemoryError):
        sequence.reserve(65)


def test_a_step_refuses_spans_that_cannot_run(tiny, tiny_file):
    engine = tiny._runtime.engine
    own, foreign = (model._runtime.engine.core.new_sequence(8, 0, F16) for model in (tiny, Model(tiny_file)))
    for spans, words in [
        ([(own, [VOCAB_SIZE], 1)], "outside the vocabulary"),
        ([(own, [1], 2)], "cannot have 2 outputs"),
        ([(own, [1], 1), (own, [2], 1)], "only one span"),
        ([(foreign, [1], 1)], "another model"),
    ]:
        with pytest.raises(ValueError, match=words):
            engine.step([_core.Span(*span) for span in spans])
    assert len(own) == 0


def test_fused_qkv_equals_separate(tmp_path, tiny_file):
    model = TinyModel()
    for block in ("blk.0.", "blk.1."):
        parts = [model.tensors.pop(f"{block}attn_{name}.weight")[0] for name in "qkv"]
        model.tensors[f"{block}attn_qkv.weight"] = (np.concatenate(parts), "F32")
    assert np.array_equal(all_logits(model.write(tmp_path / "m.gguf")), all_logits(tiny_file))


def test_activations_beyond_float16_stay_right(isa, tmp_path):
    model = TinyModel(["F16"])
    raw, _ = model.tensors["blk.0.ffn_up.weight"]
    raw.view(np.float16)[:] *= 60_000
    assert error(all_logits(model.write(tmp_path / "m.gguf")), model.logits(TOKENS)) < FLOAT_ERROR


def test_damaged_weights_are_an_error_and_not_a_token(isa, tmp_path):
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_down"):
        model = TinyModel()
        model.tensors[f"blk.0.{name}.weight"][0][3, 5] = np.nan
        with pytest.raises(llamacore.ModelFileError, match="NaN"):
            Model(model.write(tmp_path / f"{name}.gguf")).generate("abc")


def test_python_code_within_a_step_has_the_callers_float_mode(tiny):
    """Signal handlers run there. The engine's own mode takes subnormal numbers for zeros."""

    def poll():
        raise InterruptedError(np.float32(1e-38) * np.float32(0.01))

    core = tiny._runtime.engine.core
    samples = _core.SampleStream(_core.Sampler(_core.SamplerSettings(), []), None)
    span = _core.Span(core.new_sequence(64, 0, F16), [5], 1, samples, max_samples=10**9)
    with pytest.raises(InterruptedError) as caught:
        core.step([span], 1e9, poll, None)
    assert caught.value.args[0] > 0
