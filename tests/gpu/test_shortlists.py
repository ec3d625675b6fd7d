"""A GPU sends the host only the best logits where that gives the same tokens."""

# ruff: noqa: F811 (the fixture is imported)
import numpy as np
import pytest
from cache import record_steps
from test_models import gpu  # noqa: F401
from tiny_model import TinyModel
from vocabularies import bpe

from llamacore import Context, Model, ModelFileError, _core

SIZE, PADDING = 16_000, 300
SETTINGS = [
    {},
    {"temperature": 0},
    {"top_k": 5, "temperature": 2, "top_p": 1, "min_p": 0, "xtc_probability": 0.5, "xtc_threshold": 0.1},
    {"temperature": 0, "presence_penalty": 9, "repeat_penalty": 1.5, "repeat_last_n": 20},
    {"temperature": 0, "presence_penalty": -9, "repeat_last_n": 8},
    {"temperature": 0, "logit_bias": {700: 9}},
    {"top_k": 0, "temperature": 2, "top_p": 1, "min_p": 0},
]


def wide_model():
    """Many tokens tie, and the padding, which is banned, has large logits."""
    tiny = TinyModel(layers=1)
    tiny.keys |= bpe(["a b"], normal=[f"t{i}" for i in range(257, SIZE)])
    tiny.keys = {key: value for key, value in tiny.keys.items() if not key.endswith("_token_id")}
    tiny.resize(SIZE + PADDING)
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 0.2, (3000, 48)).astype(np.float32)[rng.integers(0, 3000, SIZE + PADDING)]
    rows[SIZE:] *= 3
    tiny.tensors["output.weight"] = (rows, "F32")
    return tiny


def test_the_tokens_are_those_that_all_logits_give(gpu, tmp_path):
    model = Model(wide_model().write(tmp_path / "m.gguf"), device=gpu.id)
    prompts = [[1, 2], [3, 4, 3, 4, 3]]
    best = np.argsort(Context(model).eval(prompts[0]))[-12:].tolist()
    for settings in [*SETTINGS, {"temperature": 0, "logit_bias": dict.fromkeys(best, -5)}]:
        options = settings | {"max_tokens": 6, "seed": 1}
        whole = model.generate_many(prompts, logprobs=0, **options)  # which needs every logit
        listed = model.generate_many(prompts, **options)
        assert [reply.tokens for reply in listed] == [reply.tokens for reply in whole], settings


def test_draft_tokens_are_verified_against_shortlists(gpu, tmp_path):
    path = wide_model().write(tmp_path / "m.gguf")
    model, options = Model(path, device=gpu.id), {"max_tokens": 12, "temperature": 0}
    steps = record_steps(model)
    drafted = model.generate([1, 2], draft=Model(path, device="cpu"), **options)
    assert len(steps) < 12
    assert max(steps[1:]) > [1]
    assert drafted.tokens == model.generate([1, 2], draft=None, logprobs=0, **options).tokens


def test_a_greedy_step_gets_one_run_of_logits(gpu, tmp_path):
    model = Model(wide_model().write(tmp_path / "m.gguf"), device=gpu.id)
    logits, core, settings = Context(model).eval([1]), model._runtime.engine.core, _core.SamplerSettings()
    settings.temperature = 0
    samples = _core.SampleStream(_core.Sampler(settings, []), None)
    span = _core.Span(core.new_sequence(8, 0, ("f16", "f16")), [1], 1, samples)
    ((row,),), run = core.step([span], 0, lambda: None, None), logits.argmax() // 128
    padded = np.pad(logits, (0, 128), constant_values=-np.inf)
    assert row[:129].tolist() == [run, *padded[128 * run :][:128]]


def test_a_nan_among_the_logits_is_still_found(gpu, tmp_path):
    tiny = wide_model()
    tiny.tensors["output.weight"][0][7777, 5] = np.nan
    with pytest.raises(ModelFileError, match="NaN"):
        Model(tiny.write(tmp_path / "m.gguf"), device=gpu.id).generate([1], max_tokens=1)
