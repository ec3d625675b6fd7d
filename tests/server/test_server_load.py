"""Clients that leave, lag and crowd."""

import json
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from cache import record_steps, token_bytes
from loopback import CHAT, ENDLESS, SHIFTS, TEXT, command, finish, serving, until

from llamacore import Model


def long_prompt(seed):
    return {"prompt": random.Random(seed).choices(range(1000, 40_000), k=7000)}


def computed(steps):
    return sum(map(sum, steps))


@pytest.fixture(scope="module")
def narrow(smol):
    """Its cache holds one long prompt at a time."""
    with Model(smol.path, cache_bytes=7500 * token_bytes(smol)) as model, serving(model) as peer:
        yield peer, record_steps(model)


def assert_stops(peer, steps):
    """Half a second after the client has left, the process is idle."""
    time.sleep(0.5)
    count, busy = len(steps), time.process_time()
    time.sleep(0.2)
    assert time.process_time() - busy < 0.05
    assert (len(steps), peer.metric("queue")) == (count, 0)
    assert computed(steps) < 7000


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_in_mid_prompt_stops_the_work(narrow, stream):
    peer, steps = narrow
    steps.clear()
    with closing(peer.start(TEXT, long_prompt(stream) | {"stream": stream})):
        until(lambda: steps)
        time.sleep(0.1)
    assert_stops(peer, steps)


def test_a_client_that_leaves_the_queue_costs_nothing(narrow):
    peer, steps = narrow
    steps.clear()
    before = peer.metric("replies_total", finish_reason="cancelled")
    with closing(peer.start(TEXT, long_prompt(2))):
        until(lambda: steps)
        with closing(peer.start(TEXT, long_prompt(3))):
            until(lambda: peer.metric("queue") == 2)
            time.sleep(0.1)
        time.sleep(0.5)
        assert peer.metric("replies_total", finish_reason="cancelled") == before + 1
        assert peer.metric("queue") == 1
    assert_stops(peer, steps)
    assert {len(step) for step in steps} == {1}


def test_a_client_that_leaves_stops_its_embeddings(narrow):
    peer, steps = narrow
    steps.clear()
    before = peer.metric("prompt_tokens_total")
    with closing(peer.start("/v1/embeddings", {"input": ["tea " * 20] * 350, "pooling": "last"})):
        until(lambda: peer.metric("prompt_tokens_total") > before)
    until(lambda: peer.metric("requests_total", route="/v1/embeddings", status="499") == 1)
    assert peer.metric("prompt_tokens_total") < before + 7000


def test_eight_streams_equal_their_solo_runs_while_one_is_not_read(tiny):
    """The slow one is long enough to fill every buffer on its way."""
    lengths = [3000] + [150] * 7
    options = [{"temperature": 0, "ignore_eos": True, "max_tokens": length} for length in lengths]
    solo = [tiny.generate(f"prompt {i}", **each, **SHIFTS).text for i, each in enumerate(options)]
    bodies = [
        {"prompt": f"prompt {i}", "stream": True, "logprobs": 5} | each for i, each in enumerate(options)
    ]
    with serving(tiny, defaults=SHIFTS) as peer, ExitStack() as stack:
        slow = stack.enter_context(closing(peer.stalled(bodies[0])))
        until(lambda: peer.metric("completion_tokens_total") > 0)
        others = [stack.enter_context(closing(peer.start(TEXT, body))) for body in bodies[1:]]
        assert peer.ask("/health").json == {"status": "ok"}
        answers = list(map(finish, others))
        until(lambda: peer.metric("queue") == 1)
        assert peer.metric("completion_tokens_total") < sum(lengths)
        answers.insert(0, finish(slow))
    assert ["".join(event["choices"][0]["text"] for event in each.events[:-1]) for each in answers] == solo


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's memory")
def test_huge_texts_are_refused_without_being_tokenized(smol):
    """Tokenizing one of them whole takes seconds and a gigabyte."""
    import resource

    rng = random.Random(0)
    table = "".join(f"{row},{rng.random():.6f},n{rng.randrange(999)}\n" for row in range(190_000))
    assert len(table) > 3_600_000
    requests = [(CHAT, {"messages": [{"role": "user", "content": table}]})] * 3 + [
        (TEXT, {"prompt": table, "echo": True}),
        ("/v1/embeddings", {"input": table, "pooling": "last"}),
        ("/v1/rerank", {"query": "a", "documents": [table]}),
        ("/v1/rerank", {"query": table, "documents": ["a"]}),
    ]
    with command("-m", smol.path, "-t", 1, "--weights", "mapped") as (process, peer):
        resource.prlimit(process.pid, resource.RLIMIT_AS, (2 << 30, 2 << 30))
        with ThreadPoolExecutor(len(requests)) as pool:
            answers = list(pool.map(lambda request: peer.ask(*request), requests))
        assert {answer.error(400)["code"] for answer in answers} == {"context_length_exceeded"}
        assert peer.ask(TEXT, {"prompt": "a", "max_tokens": 1}).status == 200


def mixed_request(peer, seed):
    """Returns the status, or None if this client left."""
    rng = random.Random(seed)
    text = "".join(rng.choices("abc é🦙", k=rng.randrange(1, 60)))
    common = {"seed": seed, "max_tokens": rng.randrange(12), "n": rng.choice([1, 1, 3])}
    common["stream"] = rng.random() < 0.5
    chat = common | {"messages": [{"role": "user", "content": text}]}
    tool = {"type": "function", "function": {"name": f"f{seed}", "parameters": {"type": "object"}}}
    path, body = rng.choice(
        [
            (CHAT, chat | {"logprobs": True, "top_logprobs": 3}),
            (CHAT, chat | {"json_schema": {"enum": [text, seed]}}),
            (CHAT, chat | {"messages": [{"role": "user", "content": "a"}], "tools": [tool]}),
            (TEXT, common | {"prompt": text, "stop": ["a"]}),
            ("/v1/embeddings", {"input": [text, "b"], "pooling": "mean"}),
            ("/tokenize", {"content": text}),
        ]
    )
    fate = rng.choice(["whole", "whole", "leaves", "odd value", "damaged"])
    if fate == "leaves":
        endless = "n" in body and body.keys().isdisjoint(["json_schema", "tools"])
        data = json.dumps(body | (ENDLESS if endless else {})).encode()
        sent = data[: rng.choice([len(data), len(data), 10])]
        with closing(peer.start(path, sent, {"Content-Length": str(len(data))})):
            time.sleep(rng.random() / 50)
        return None
    if fate == "odd value":
        odd = [
            -2,
            1.5,
            10**40,
            float("nan"),
            "",
            "\ud800",
            [],
            [[]],
            [None],
            {},
            {"type": 1},
            [{"role": "tool"}],
        ]
        body |= {rng.choice([*body, "logit_bias", "tool_choice", "response_format"]): rng.choice(odd)}
    data = bytearray(json.dumps(body).encode())
    if fate == "damaged":
        data[rng.randrange(len(data))] = rng.randrange(256)
    answer = peer.ask(path, bytes(data))
    if fate == "whole":
        assert answer.status == 200, answer.data
        assert not body.get("stream") or answer.events[-1] == "[DONE]"
    return answer.status


def test_a_soak_ends_with_flat_memory_and_no_fault(tiny_file):
    with (
        command("-m", tiny_file, "-t", 1, "-c", 2048, "--context-shift") as (process, peer),
        ThreadPoolExecutor(6) as pool,
    ):

        def memory_after(seeds):
            statuses.update(pool.map(lambda seed: mixed_request(peer, seed), seeds))
            until(lambda: peer.metric("queue") == 0)
            return sum(each.value for each in peer.samples() if each.name == "process_resident_memory_bytes")

        statuses = Counter()
        warm, last = memory_after(range(400)), memory_after(range(400, 1000))
        assert set(statuses) == {None, 200, 400}
        assert min(statuses.values()) > 150
        assert not [each for each in peer.samples() if each.labels.get("status", "").startswith("5")]
        assert last - warm < 8e6  # both are 0 where the system has no /proc
        process.terminate()
        assert (process.wait(20), process.stderr.read()) == (0, "")


def test_a_long_text_being_tokenized_does_not_hold_up_embeddings(tiny, monkeypatch):
    started, embedded = threading.Event(), threading.Event()

    def encode(*_, **__):
        started.set()
        return [int(embedded.wait(20))]

    with serving(tiny) as peer:
        monkeypatch.setattr(tiny.tokenizer, "encode", encode)
        with closing(peer.start("/tokenize", {"content": "a" * 100_000})) as long:
            assert started.wait(20)
            assert peer.ask("/v1/embeddings", {"input": "a", "pooling": "last"}).status == 200
            embedded.set()
            assert finish(long).json == {"tokens": [1]}


def test_a_body_of_countless_arrays_is_refused_unparsed_and_brackets_in_text_do_not_count(tiny):
    with serving(tiny) as peer:
        error = peer.ask(TEXT, b'{"prompt": "\\\\", "metadata": [' + b"[]," * 1_300_000).error(400)
        assert "more objects and arrays than the limit of 100000" in error["message"]
        assert len(peer.ask("/tokenize", {"content": '\\"[{' * 60_000}).json["tokens"]) == 240_000
