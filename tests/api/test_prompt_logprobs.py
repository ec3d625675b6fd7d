"""The option `prompt_logprobs`."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from draft_heads import write_with_head
from pictures import picture, question, write_image_model
from tiny_model import END, TinyModel

from llamacore import Context, Model, ModelFileError, Request, Token

PROMPT = np.random.default_rng(0).integers(5, 256, 70).tolist()
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 2}


def check(model, tokens, prompt, count):
    logits = np.float64(Context(model).eval(prompt[:-1], all_logits=True))
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert tokens[0] == Token(prompt[0])
    assert [token.id for token in tokens] == prompt
    for token, row in zip(tokens[1:], expected, strict=True):
        best = np.argsort(-row)[:count].tolist()
        assert list(token.alternatives) == best
        assert [token.logprob, *token.alternatives.values()] == pytest.approx(
            row[[token.id, *best]], abs=1e-5
        )


@pytest.mark.parametrize("name", ["qwen2", "gemma2", "qwen35", "phi3-longrope", "gpt2"])
def test_they_are_those_of_the_logits_and_change_no_reply(family, name):
    model = Model(family(name).path, batch_size=24)
    plain = model.generate(PROMPT, **OPTIONS)  # which leaves the prompt in the prefix cache
    result = model.generate(PROMPT, prompt_logprobs=3, **OPTIONS)
    check(model, result.prompt_logprobs, PROMPT, 3)
    assert (result.logprobs, result.usage.cached_tokens, plain.prompt_logprobs) == (plain.logprobs, 0, None)


def test_every_kind_of_call_gives_the_same(tiny_file):
    model = Model(tiny_file, batch_size=16)
    options = {"prompt_logprobs": 0, "max_tokens": 0}
    result = model.generate(PROMPT, **options)
    expected = result.prompt_logprobs
    check(model, expected, PROMPT, 0)
    assert (result.tokens, result.finish_reason) == ([], "length")
    assert sum(token.logprob for token in expected[1:]) == pytest.approx(
        model.score(PROMPT[:1], [PROMPT[1:]])[0]
    )
    assert asyncio.run(model.agenerate(PROMPT, **options)).prompt_logprobs == expected
    items = [Request(PROMPT[:n], max_tokens=n % 3) for n in (1, 2, 17, 33, 70)]
    for item, each in zip(items, model.generate_many(items, **options), strict=True):
        assert each.prompt_logprobs == expected[: len(item.prompt)]
    context = Context(model)
    for _ in range(2):
        assert context.generate(PROMPT, **options).prompt_logprobs == expected
    stream = model.stream(PROMPT, prompt_logprobs=0, ignore_eos=True)
    assert stream.prompt_logprobs is None
    next(stream.events())
    assert stream.prompt_logprobs == expected


def test_preemption_and_a_draft_head_change_nothing(tmp_path):
    path = write_with_head("qwen35moe", tmp_path / "small", often_right=True)
    prompts, options = [PROMPT, PROMPT[::-1], PROMPT[9:]], OPTIONS | {"prompt_logprobs": 1, "max_tokens": 40}
    expected = [Model(path, draft_head=None).generate(prompt, **options) for prompt in prompts]
    budget = 2 * Context(Model(path))._state.sequence.bytes_for(110)
    assert Model(path, batch_size=24, cache_bytes=budget).generate_many(prompts, **options) == expected


def test_the_rows_of_an_image_have_none(tmp_path):
    model = Model(write_image_model(tmp_path, "gemma3"), batch_size=8)
    result = model.generate(question("a", picture(1), "b"), prompt_logprobs=1, max_tokens=1)
    assert len(result.prompt_logprobs) == result.usage.prompt_tokens
    assert {(token.id < 0, token.logprob is None) for token in result.prompt_logprobs[1:]} == {
        (True, True),
        (False, False),
    }


def test_only_a_batch_of_logits_is_held(tmp_path):
    tiny = TinyModel()
    tiny.resize(20_000)
    model = Model(tiny.write(tmp_path / "wide.gguf"), batch_size=16)
    model.generate([1], max_tokens=1)
    tracemalloc.start()
    model.generate(PROMPT * 7, prompt_logprobs=1, max_tokens=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 16 * 20_000 * 4


def test_damaged_weights_and_wrong_counts_are_errors(tiny, tmp_path):
    damaged = TinyModel()
    damaged.tensors["output.weight"][0][3, 0] = np.nan
    with pytest.raises(ModelFileError, match="NaN"):
        Model(damaged.write(tmp_path / "nan.gguf")).generate(PROMPT, prompt_logprobs=0, max_tokens=0)
    with pytest.raises(ValueError, match="prompt_logprobs must be at most"):
        tiny.stream(PROMPT, prompt_logprobs=260)


def test_the_token_that_ends_a_turn_has_its_log_probability(tiny):
    result = tiny.generate(PROMPT, logit_bias={END: 1000}, logprobs=0)
    assert (result.tokens, result.end_token.id) == ([], END)
    assert result.end_token.logprob == pytest.approx(tiny.score(PROMPT, [[END]])[0])
    assert tiny.generate(PROMPT, **OPTIONS).end_token is None
