"""Several models in one server: which one a request gets, and which are loaded."""

import gc
import os
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
from loopback import CHAT, ENDLESS, HELLO, SHIFTS, TEXT, finish, serving, until
from tiny_model import TinyModel

from llamacore import DeviceError, Model
from llamacore.server import Limits, OnDemand, create_app, models

GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Three models that answer differently."""
    folder = tmp_path_factory.mktemp("models")
    return {name: TinyModel(layers=i + 1).write(folder / f"{name}.gguf") for i, name in enumerate("abc")}


@pytest.fixture(scope="module")
def texts(files):
    found = {name: Model(file).generate("hi", **GREEDY).text for name, file in files.items()}
    assert len(set(found.values())) == 3
    return found


def on_demand(files, **arguments):
    return {name: OnDemand(file, **arguments) for name, file in files.items()}


def text(peer, name):
    answer = peer.ask(TEXT, {"model": name, "prompt": "hi"} | GREEDY)
    assert (answer.status, answer.json.get("model")) == (200, name), answer.data
    return answer.json["choices"][0]["text"]


def loaded(peer):
    return "".join(card["id"] for card in peer.ask("/v1/models").json["data"] if card["loaded"])


@pytest.fixture
def gate(monkeypatch):
    """Holds each load until `gate.open` is set, as if its weights were slow to read."""

    class Gated(Model):
        entered, open, faults = threading.Event(), threading.Event(), []

        def __init__(self, source, *, progress, **arguments):
            def wait(*counts):
                self.entered.set()
                try:
                    until(lambda: progress(*counts) or self.open.is_set())
                except InterruptedError as error:
                    self.faults.append(error)
                    raise

            super().__init__(source, progress=wait, **arguments)

    monkeypatch.setattr(models, "Model", Gated)
    return Gated


def test_clients_default_names_find_the_one_model_for_each_route(tiny, family):
    embedder, ranker = family("bert-sentence").path, family("bert-cross").path
    served = {"ranker": OnDemand(ranker), "embedder": OnDemand(embedder), "chat": tiny}
    with serving(served, defaults=GREEDY) as peer, peer.client() as client:
        cards = [(card.id, card.task, card.loaded, card.max_model_len) for card in client.models.list()]
        assert cards == [
            ("ranker", "rerank", False, None),
            ("embedder", "embed", False, None),
            ("chat", "generate", True, 512),
        ]
        reply = client.chat.completions.create(model="gpt-4o", messages=HELLO)
        assert (reply.model, reply.choices[0].message.content) == (
            "chat",
            tiny.generate(HELLO, **GREEDY).text,
        )
        vectors = client.embeddings.create(model="text-embedding-3-small", input="a b")
        assert vectors.model == "embedder"
        assert np.array_equal(np.float32(vectors.data[0].embedding), Model(embedder).embed(["a b"])[0])
        [ranked] = peer.ask("/v1/rerank", {"query": "a", "documents": ["b"]}).json["results"]
        assert ranked["relevance_score"] == Model(ranker).rerank("a", ["b"])[0]
        assert client.models.retrieve("embedder").max_model_len == 128
        assert peer.metric("prompt_tokens_total", model="embedder") == vectors.usage.prompt_tokens
        assert peer.metric("completion_tokens_total", model="chat") == reply.usage.completion_tokens
        assert peer.metric("loaded") == 3
        refusal = peer.ask(CHAT, {"model": "embedder", "messages": HELLO}).error(400)
        assert refusal["message"].startswith("embedder is an encoder")


def test_where_several_fit_a_request_must_name_one(files, texts):
    with serving(on_demand(files)) as peer:
        assert [text(peer, name) for name in "ca"] == [texts["c"], texts["a"]]
        unknown = peer.ask(TEXT, {"model": "gpt-4o", "prompt": "a"}).error(404)
        assert (unknown["code"], unknown["param"]) == ("model_not_found", "model")
        assert unknown["message"] == "there is no model 'gpt-4o'. Give one of 'a', 'b', 'c'"
        assert "model is missing" in peer.ask(TEXT, {"prompt": "a"}).error(400)["message"]
        peer.ask(TEXT, {"model": ["a"], "prompt": "a"}).error(404)
        assert "made to embed" in peer.ask("/v1/embeddings", {"input": "a"}).error(404)["message"]
        assert loaded(peer) == "ac"


def test_a_model_s_own_defaults_add_to_the_server_s(files, texts):
    served = {"a": OnDemand(files["a"], defaults={"logit_bias": {120: 99}}), "b": OnDemand(files["b"])}
    with serving(served, defaults=GREEDY) as peer:
        replies = [
            peer.ask(TEXT, {"model": name, "prompt": "hi"}).json["choices"][0]["text"] for name in "ab"
        ]
    assert replies == ["x" * 8, texts["b"]]


def test_the_least_recently_used_gives_way_when_memory_is_short(files, texts, monkeypatch):
    alive = set()

    class Counted(Model):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            alive.add(self)

        def close(self):
            super().close()
            alive.remove(self)

    monkeypatch.setattr(models, "Model", Counted)
    monkeypatch.setattr(models, "system_info", lambda: {"available_memory": (len(alive) < 2) << 30})
    with serving(on_demand(files)) as peer:
        for name, expected in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            assert (text(peer, name), loaded(peer)) == (texts[name], expected)
        assert [peer.metric("loads_total", model=name) for name in "abc"] == [1, 2, 1]
    assert not alive


def test_a_model_in_use_stays_until_its_requests_end(files, texts):
    with serving(on_demand(files), defaults=SHIFTS, limits=Limits(models=2)) as peer:
        assert loaded(peer) == ""
        with closing(peer.stalled({"model": "a", "prompt": "a", **ENDLESS})):
            until(lambda: peer.metric("completion_tokens_total") > 0)
            assert (text(peer, "b"), text(peer, "c"), loaded(peer)) == (texts["b"], texts["c"], "ac")
            with closing(peer.stalled({"model": "c", "prompt": "a", **ENDLESS})):
                until(lambda: peer.metric("completion_tokens_total", model="c") > 8)
                waiting = peer.start(TEXT, {"model": "b", "prompt": "hi"} | GREEDY)
                until(lambda: peer.metric("queue") == 3)
                assert (loaded(peer), peer.metric("replies_total", finish_reason="cancelled")) == ("ac", 0)
            with closing(waiting):  # either of the two makes room by ending
                assert finish(waiting).json["choices"][0]["text"] == texts["b"]
            assert loaded(peer) == "ab"


def test_a_busy_model_takes_no_new_request_while_another_waits_for_its_room(files, texts, caplog):
    caplog.set_level("INFO", "llamacore")
    with serving(on_demand(files), defaults=SHIFTS, limits=Limits(models=1)) as peer, ExitStack() as stack:
        waiting = {}
        with closing(peer.stalled({"model": "a", "prompt": "a", **ENDLESS})):
            until(lambda: peer.metric("completion_tokens_total") > 0)
            waiting["b"] = stack.enter_context(
                closing(peer.start(TEXT, {"model": "b", "prompt": "hi"} | GREEDY))
            )
            until(lambda: "waiting for a to become idle" in caplog.text)
            waiting["a"] = stack.enter_context(
                closing(peer.start(TEXT, {"model": "a", "prompt": "hi"} | GREEDY))
            )
            until(lambda: peer.metric("queue") == 3)
        for name, connection in waiting.items():
            assert finish(connection).json["choices"][0]["text"] == texts[name]
        assert peer.metric("loads_total", model="a") == 2


@pytest.mark.parametrize("asked", [(TEXT, {"model": "b", "prompt": "hi"}), ("/props?model=b",)])
def test_a_load_whose_clients_have_left_holds_back_and_unloads_nothing(files, texts, caplog, asked):
    caplog.set_level("INFO", "llamacore")
    with serving(on_demand(files), defaults=SHIFTS, limits=Limits(models=1)) as peer:
        with closing(peer.stalled({"model": "a", "prompt": "a", **ENDLESS})):
            until(lambda: peer.metric("completion_tokens_total") > 0)
            with closing(peer.start(*asked)):
                until(lambda: "waiting for a to become idle" in caplog.text)
            assert text(peer, "a") == texts["a"]
            assert peer.metric("replies_total", finish_reason="cancelled") == 0
        assert (loaded(peer), peer.metric("loads_total")) == ("a", 1)


@pytest.fixture
def small_gpu(monkeypatch):
    """It holds one model. Another runs on the CPU, or fails if it names the device. Returns the open ones."""
    alive = {}

    class Placed(Model):
        def __init__(self, source, *, device="auto", gpu_layers=None, **arguments):
            fits = not any(alive.values())
            if device == "cuda" and not fits:
                raise DeviceError("no room")
            super().__init__(source, device="cpu", **arguments)
            self._device = SimpleNamespace(gpu_layers=int(fits), on_cpu={} if fits else {0: "no room"})
            alive[self] = fits

        def close(self):
            super().close()
            alive.pop(self, None)

    monkeypatch.setattr(models, "Model", Placed)
    return alive


@pytest.mark.parametrize(
    ("arguments", "chat", "embedder"),
    [({}, "b", "be"), ({"device": "cuda"}, "b", "e"), ({"gpu_layers": 1}, "ab", "abe")],
)
def test_idle_models_give_way_on_a_full_gpu(files, texts, family, small_gpu, arguments, chat, embedder):
    with serving(on_demand(files | {"e": family("bert-sentence").path}, **arguments)) as peer:
        for name in "ab":
            assert text(peer, name) == texts[name]
            until(lambda: peer.metric("queue") == 0)
        assert loaded(peer) == chat
        assert peer.ask("/v1/embeddings", {"input": "a"}).status == 200
        assert (loaded(peer), len(small_gpu), sum(small_gpu.values())) == (embedder, len(embedder), 1)
    assert not small_gpu


def test_a_busy_model_keeps_the_gpu(files, texts, small_gpu):
    with (
        serving(on_demand(files), defaults=SHIFTS) as peer,
        closing(peer.stalled({"model": "a", "prompt": "a", **ENDLESS})),
    ):
        until(lambda: peer.metric("completion_tokens_total") > 0)
        assert (text(peer, "b"), loaded(peer)) == (texts["b"], "ab")


def test_many_clients_take_turns_at_room_for_one_model(files, texts):
    names = random.Random(0).choices("abc", k=90)
    with serving(on_demand(files, threads=1), limits=Limits(models=1)) as peer, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda name: text(peer, name), names)) == [texts[name] for name in names]
        assert len(loaded(peer)) == 1
        assert peer.metric("loads_total") > 3


def test_a_slow_load_holds_up_nothing_else_and_outlives_its_first_client(files, texts, gate):
    with serving(on_demand(files)) as peer:
        gate.open.set()
        text(peer, "a")
        gate.open.clear(), gate.entered.clear()
        body = {"model": "b", "prompt": "hi"} | GREEDY
        with closing(peer.start(TEXT, body)):
            assert gate.entered.wait(20)
            second = peer.start(TEXT, body)
            until(lambda: peer.metric("queue") == 2)
        until(lambda: peer.metric("queue") == 1)
        assert (peer.ask("/health").status, text(peer, "a"), loaded(peer)) == (200, texts["a"], "a")
        gate.open.set()
        with closing(second):
            assert finish(second).json["choices"][0]["text"] == texts["b"]
        assert peer.metric("loads_total", model="b") == 1


def test_a_failed_load_is_logged_and_tried_again(files, texts, tmp_path, caplog):
    file = shutil.copy(files["a"], tmp_path / "a.gguf")
    with serving({"a": OnDemand(file)}) as peer:
        file.write_bytes(b"damaged")
        error = peer.ask(TEXT, {"prompt": "a"}).error(500)
        assert (error["code"], str(tmp_path) in error["message"]) == ("model_not_loaded", False)
        assert str(file) in caplog.text
        shutil.copy(files["a"], file)
        assert text(peer, "a") == texts["a"]


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the engine's threads in /proc")
def test_shutdown_abandons_a_load_and_leaves_no_thread(files, texts, gate):
    def threads():
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208

    gc.collect()
    before = threads()
    gate.open.set()
    with serving(on_demand(files, threads=3), limits=Limits(models=2)) as peer:
        for name in "abc":
            text(peer, name)
        assert peer.ask("/v1/embeddings", {"model": "c", "input": "a", "pooling": "mean"}).status == 200
        assert peer.ask("/tokenize", {"model": "c", "content": "a" * 70_000}).status == 200
        gate.open.clear(), gate.entered.clear()
        with closing(peer.start(TEXT, {"model": "a", "prompt": "a"})):
            assert gate.entered.wait(20)
        assert threads() - before
    assert len(gate.faults) == 1
    until(lambda: threads() <= before, seconds=5)


def test_wrong_models_raise_at_once(tiny, tiny_file, family):
    for served, settings, cause in (
        ({}, {}, "empty"),
        (
            dict.fromkeys("ab", OnDemand(family("bert-sentence").path)),
            {"defaults": GREEDY},
            "none of the models",
        ),
        ({"a": tiny_file}, {}, "a Model or an OnDemand"),
        ([tiny], {}, "dict of models"),
        ({"a": tiny}, {"alias": "b"}, "keys are the names"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            create_app(served, **settings)
    with pytest.raises(TypeError, match="n_threads"):
        OnDemand(tiny_file, n_threads=1)
    with pytest.raises(FileNotFoundError):
        OnDemand(tiny_file.with_name("missing.gguf"))
