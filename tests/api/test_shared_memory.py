"""Idle pages give way, and all models draw on one account of the host's memory."""

import numpy as np
import pytest
from cache import token_bytes, used_bytes

from llamacore import Context, Model, OutOfMemoryError
from llamacore.hardware import memory

TOKENS = np.random.default_rng(0).integers(0, 256, 2000).tolist()
SHORT = {"max_tokens": 8, "ignore_eos": True, "seed": 1}


def test_embed_beside_open_streams(tiny, tiny_file):
    model = Model(tiny_file, cache_bytes=8 * 32 * token_bytes(tiny))
    options, texts = SHORT | {"max_tokens": 30}, ["x" * 200, "y" * 150]
    streams = [model.stream(TOKENS[n : n + 30], **options) for n in range(4)]
    for stream in streams:
        next(stream.events())
    assert np.array_equal(model.embed(texts, pooling="mean"), tiny.embed(texts, pooling="mean"))
    assert [each.result for each in streams] == [
        tiny.generate(TOKENS[n : n + 30], **options) for n in range(4)
    ]


def test_idle_chats_and_forks_give_way_and_lose_nothing(tiny, tiny_file):
    model = Model(tiny_file, cache_bytes=8 * 32 * token_bytes(tiny))
    chats, roomy = ([each.chat(str(n)) for n in range(5)] for each in (model, tiny))
    for message in ("One", "Two"):
        assert [chat.send(message, **SHORT) for chat in chats] == [
            chat.send(message, **SHORT) for chat in roomy
        ]
        twin = chats[-1].context.fork()
        assert model.generate(TOKENS[:240], **SHORT) == tiny.generate(TOKENS[:240], **SHORT)
    assert np.array_equal(twin.eval([1]), roomy[-1].context.eval([1]))


@pytest.fixture
def host(tiny, monkeypatch):
    """`host(pages)` has room in the account for so many pages. Its free memory shrinks as they are taken."""

    def make(pages):
        account, total = memory.HostMemory(), pages * 32 * token_bytes(tiny) * 10 // 8 + 1
        monkeypatch.setattr(memory, "available_memory", lambda: total - account.cache_bytes())
        monkeypatch.setattr(memory, "HOST", account)

    return make


def test_models_share_one_account(tiny, tiny_file, host):
    expected = Context(tiny).eval(TOKENS[:400], all_logits=True)
    host(10)
    page, models = 32 * token_bytes(tiny), [Model(tiny_file, weights="mapped") for _ in range(3)]
    contexts = [Context(model) for model in models]
    for end in (150, 300):
        for context in contexts:
            assert np.array_equal(context.eval(TOKENS[end - 150 : end]), expected[end - 1])
            assert sum(map(used_bytes, models)) <= 10 * page
    with pytest.raises(OutOfMemoryError, match="KV cache of 400 tokens"):
        contexts[0].eval(TOKENS[300:400])


def test_models_that_load_at_once_count_each_others_weights(tiny_file, monkeypatch):
    size = tiny_file.stat().st_size
    monkeypatch.setattr(memory, "available_memory", lambda: size * 3 // 2)
    with memory.HOST.reservation() as reserve:
        reserve(size)
        assert "mapped" in repr(Model(tiny_file))
    assert "packed" in repr(Model(tiny_file))
