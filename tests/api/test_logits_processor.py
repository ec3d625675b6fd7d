"""The option `logits_processor`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cache import record_steps
from draft_heads import write_with_head

from llamacore import Context, Model, Request

PROMPT = np.random.default_rng(0).integers(5, 256, 40).tolist()
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "logprobs": 2}


def unchanged(tokens, logits):
    return logits


def counting(tokens, logits):
    """Forces the letters a to e, again and again, so that drafts are often right."""
    logits[np.arange(len(logits)) != ord("a") + len(tokens) % 5 + (len(tokens) % 13 == 0)] = -np.inf
    return logits


def counted(length, count):
    return [ord("a") + n % 5 + (n % 13 == 0) for n in range(length, length + count)]


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_penalty": 1.3, "dry_multiplier": 0.5, "prompt_logprobs": 1},
        {"regex": "the same words [a-c]{9}, the same words", "ignore_eos": False},
        {"max_tokens": 0, "prompt_logprobs": 0},
        {"overflow": "shift", "max_tokens": 90, "temperature": 0},
    ],
)
def test_one_that_changes_nothing_gives_the_plain_reply(tiny_file, options):
    model, options = Model(tiny_file, context_size=96, batch_size=16), OPTIONS | options
    assert model.generate(PROMPT, logits_processor=unchanged, **options) == model.generate(PROMPT, **options)


@pytest.mark.parametrize("name", ["qwen2", "gemma2", "gpt2", "qwen35"])
def test_it_sees_each_token_once_with_the_models_logits_whatever_is_drafted(family, name):
    model = Model(family(name).path)
    steps = record_steps(model)
    for draft in (Model(family(name).path), None, "auto"):
        calls, context = [], Context(model)

        def record(tokens, logits, calls=calls):
            calls.append((tokens, logits.copy(), threading.get_ident()))
            return counting(tokens, logits)

        steps.clear()
        result = context.generate(PROMPT, logits_processor=record, draft=draft, **OPTIONS)
        assert result.tokens == counted(40, 40)
        assert len(steps) < 40 or draft != "auto" or name == "qwen35"  # which is recurrent
        tokens, logits, threads = zip(*calls, strict=True)
        assert list(tokens) == [PROMPT + result.tokens[:n] for n in range(40)]
        expected = Context(model).eval([*context.tokens, 1], all_logits=True)
        assert np.array_equal(logits, expected[39:79])
        assert np.array_equal(context.eval([1]), expected[-1])
        assert set(threads) == {threading.get_ident()}
        own = expected[39, result.tokens[0]] - np.logaddexp.reduce(np.float64(expected[39]))
        assert result.logprobs[0].logprob == pytest.approx(own, abs=1e-5)


def test_it_runs_for_no_token_after_a_stop_and_may_use_the_model(tmp_path):
    model, lengths = Model(write_with_head("qwen35moe", tmp_path / "small", often_right=True)), []

    def guided(tokens, logits):
        lengths.append(len(tokens))
        logits -= Context(model).eval(tokens[-3:])
        logits[letters[len(tokens) - 40]] = 1e9
        return logits

    letters = [model.tokenizer.encode(letter, add_special=False)[0] for letter in "abcd"]
    assert model.generate(PROMPT, logits_processor=guided, stop="d", **OPTIONS).text == "abc"
    assert lengths == [40, 41, 42, 43]


def test_batches_threads_and_tasks_and_an_exception_that_fails_one_call(tiny_file):
    def failing(tokens, logits):
        return logits + 1 // (len(tokens) - 45)

    model, processors = Model(tiny_file), [counting, failing, None, unchanged]
    plain = model.generate(PROMPT, **OPTIONS).tokens

    def check(results):
        assert isinstance(results.pop(1), ZeroDivisionError)
        assert [each.tokens for each in results] == [counted(40, 40), plain, plain]

    async def tasks():
        calls = (model.agenerate(PROMPT, logits_processor=each, **OPTIONS) for each in processors)
        return await asyncio.gather(*calls, return_exceptions=True)

    check(asyncio.run(tasks()))
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(model.generate, PROMPT, logits_processor=each, **OPTIONS) for each in processors
        ]
    check([each.exception() or each.result() for each in futures])
    steps, items = record_steps(model), [Request(PROMPT, logits_processor=each) for each in processors]
    check(model.generate_many(items, return_exceptions=True, **OPTIONS))
    assert len(steps) <= 45


def test_a_chat_that_forgets_within_a_reply_and_one_whose_turn_fails(tiny_file):
    replies = []
    for processor in (None, unchanged):
        chat = Model(tiny_file, context_size=160).chat()
        replies.append(
            [
                chat.send(
                    "Hi", logits_processor=processor, **OPTIONS | {"regex": "[a-z]{45}", "ignore_eos": False}
                )
                for _ in range(3)
            ]
        )
    assert replies[0] == replies[1]
    assert replies[0][-1].usage.dropped_tokens
    with pytest.raises(KeyError):
        chat.send("Hi", logits_processor=lambda *_: {}[0])
    assert len(chat.messages) == 6


@pytest.mark.parametrize(
    ("processor", "fault", "words"),
    [
        ([unchanged], TypeError, "must be a function"),
        (lambda tokens, logits: None, ValueError, r"shape \(259,\), not None"),
        (lambda tokens, logits: logits[:5], ValueError, r"not one of shape \(5,\)"),
        (lambda tokens, logits: logits + np.nan, ValueError, "returned a NaN"),
        (lambda tokens, logits: logits - np.inf, ValueError, "every logit is -inf"),
    ],
)
def test_wrong_ones(tiny, processor, fault, words):
    with pytest.raises(fault, match=words):
        tiny.generate(PROMPT, logits_processor=processor)
