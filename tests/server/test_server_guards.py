"""What is refused, and in which shape."""

import json
import logging
import threading
from contextlib import closing

import openai
import pytest
from cache import record_steps, token_bytes
from fastapi import FastAPI
from loopback import CHAT, ENDLESS, HELLO, SHIFTS, TEXT, finish, hosting, serving, until

from llamacore import Model
from llamacore.server import Limits, create_app

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's completions

ASK = {"messages": HELLO, "max_tokens": 8, "seed": 1}
LIMITS = Limits(body_bytes=100_000, n=4, items=8, queue=6, stall_seconds=1)
SITE = "https://site.example"


@pytest.fixture(scope="module")
def guarded(tiny_file):
    model = Model(tiny_file)
    with serving(model, limits=LIMITS, defaults=SHIFTS) as peer:
        yield peer, record_steps(model)


@pytest.fixture
def server(guarded):
    return guarded[0]


@pytest.fixture
def idle(guarded):
    """The same server, for a test in which the model must do no work."""
    peer, steps = guarded
    steps.clear()
    yield peer
    assert steps == []
    assert peer.metric("queue") == 0


def nested(levels):
    return {"items": nested(levels - 1)} if levels > 1 else {}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"audio": {"voice": "a"}}),
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"web_search_options": {}}),
        (CHAT, {"functions": [{"name": "f"}]}),
        (CHAT, {"thinking": {"type": "always"}}),
        (CHAT, {"timings_per_token": True}),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}),
        (CHAT, {"response_format": {"type": "text", "schema": {}}}),
        (CHAT, {"temprature": 0}),
        (CHAT, {"temperature": -1}),
        (CHAT, {"temperature": "hot"}),
        (CHAT, {"top_logprobs": 2}),
        (CHAT, {"top_logprobs": 21, "logprobs": True}),
        (CHAT, {"max_completion_tokens": 9}),
        (CHAT, {"max_tokens": 10**30}),
        (CHAT, {"n": 0}),
        (CHAT, {"n": 5}),
        (CHAT, {"n": True}),
        (CHAT, {"seed": 2**64}),
        (CHAT, {"stop": ["a"] * 65}),
        (CHAT, {"stop": "a" * 1025}),
        (CHAT, {"stop": [1]}),
        (CHAT, {"logit_bias": {"259": 1}}),
        (CHAT, {"logit_bias": {"word": 1}}),
        (CHAT, {"logit_bias": dict.fromkeys(range(9), 1)}),
        (CHAT, {"mirostat_tau": 1}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": None}),
        (CHAT, {"messages": HELLO * 9}),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"continue_final_message": True}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"reasoning_budget": -2}),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": nested(47)}}]}),
        (CHAT, {"response_format": {"type": "yaml"}}),
        (CHAT, {"response_format": {"type": "json_schema"}}),
        (CHAT, {"json_schema": nested(49)}),
        (CHAT, {"json_schema": {}, "regex": "a"}),
        (CHAT, {"regex": "(a"}),
        (CHAT, {"grammar": "root ::= missing"}),
        (TEXT, {"suffix": "end"}),
        (TEXT, {"best_of": 2}),
        (TEXT, {"suffix": "a", "echo": True, "logprobs": 1}),
        ("/completion", {"samplers": ["temperature", "top_k"], "prompt": "a"}),
        ("/completion", {"n_probs": 21, "prompt": "a"}),
        ("/completion", {"post_sampling_probs": True, "prompt": "a"}),
        ("/infill", {"input_extra": [{"filename": "a"}]}),
        (TEXT, {"prompt": [259]}),
        (TEXT, {"prompt": []}),
        (TEXT, {"prompt": HELLO}),
        (TEXT, {"prompt": ["a"] * 7}),
        (TEXT, {"prompt": ["a", "a" * 600], "stream": True}),
        ("/v1/embeddings", {"dimensions": 49, "input": "a", "pooling": "last"}),
        ("/v1/embeddings", {"input": [[1, 2]]}),
        ("/v1/embeddings", {"input": ["a"] * 9}),
        ("/v1/rerank", {"documents": ["a"] * 9, "query": "a"}),
        ("/v1/rerank", {"documents": [{"text": "a", "title": "b"}], "query": "a"}),
        ("/detokenize", {"tokens": ["a"]}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_refusal_names_its_field(idle, path, fields):
    error = idle.ask(path, {CHAT: ASK, TEXT: {"prompt": "a"}}.get(path, {}) | fields).error(400)
    name = next(iter(fields))
    assert name in error["message"]
    assert error["param"].startswith(name)


def test_harmless_fields_change_nothing(server):
    labels = {"model": "gpt", "user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}
    labels |= {"id_slot": 1, "n_cache_reuse": 256, "cache_prompt": True}
    nulls = dict.fromkeys(["audio", "stop", "n", "tools", "stream", "response_format", "unheard_of"])
    defaults = {"modalities": ["text"], "presence_penalty": 0, "logit_bias": {}, "logprobs": False}
    defaults |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "max_completion_tokens": 8}
    defaults |= {"response_format": {"type": "text"}, "grammar": "", "mirostat_tau": 5, "dry_base": 1.75}
    expected = server.ask(CHAT, ASK).json["choices"]
    for fields in (labels, nulls, defaults):
        assert server.ask(CHAT, ASK | fields).json["choices"] == expected


def called_with(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return json.dumps({"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"user": "\xff"}', "not valid JSON"),
        (b'{"user": "\\ud800"}', "not valid JSON"),
        (b'{"\\udc00": 1}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"logit_bias": {"1": -Infinity}}', "not valid JSON"),
        (b'{"json_schema": {"maximum": 1e999}}', "too large"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[" * 90_000, "not valid JSON"),
        (b'{"user": ' + b"[" * 64 + b"]" * 64 + b"}", "limit of 64 levels"),
        (b"[]", "must be a JSON object"),
        (called_with("[" * 90_000), "the context holds"),  # arguments that do not parse stay text
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400(idle, data, cause):
    assert cause in idle.ask(CHAT, data).error(400)["message"]


def test_a_message_s_audio_is_not_ignored(idle):
    message = {"role": "user", "content": "a", "audio": {"id": "b"}}
    assert "audio" in idle.ask(CHAT, {"messages": [message]}).error(400)["message"]


def test_a_prompt_beyond_the_context_has_openai_s_code(idle):
    with idle.client() as client, pytest.raises(openai.BadRequestError, match=r"600 tokens.* 512") as caught:
        client.completions.create(model="m", prompt=[1] * 600, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_the_size_of_a_body_is_limited_however_it_comes(idle):
    most = json.dumps({"content": "a"}).encode().ljust(LIMITS.body_bytes)
    assert idle.ask("/tokenize", most).status == idle.ask("/tokenize", iter([most])).status == 200
    for body, headers in (
        (iter([most, b" "]), {}),
        (most + b" ", {}),
        (b"", {"Content-Length": str(10**12)}),
    ):
        assert "100000 bytes" in idle.ask("/tokenize", body, headers).error(413)["message"]


def test_a_body_that_never_comes_times_out(idle):
    assert "1 s" in idle.ask(CHAT, b"{", {"Content-Length": "10"}).error(408)["message"]


def test_a_stream_that_is_never_read_is_dropped(server):
    before = server.metric("replies_total", finish_reason="cancelled")
    with closing(server.stalled({"prompt": "a", **ENDLESS})):
        until(lambda: server.metric("replies_total", finish_reason="cancelled") == before + 1)
        assert server.metric("queue") == 0


def test_a_full_queue_is_a_429_until_there_is_room(server):
    with closing(server.start(CHAT, ASK | ENDLESS | {"n": 4})):
        until(lambda: server.metric("queue") == 4)
        refused = server.ask(CHAT, ASK | {"n": 3})
        assert (refused.error(429)["code"], refused.headers["retry-after"]) == ("queue_full", "1")
        assert server.ask(CHAT, ASK | {"n": 2}).status == 200
    until(lambda: server.metric("queue") == 0)
    assert server.ask(CHAT, ASK | {"n": 3}).status == 200


def test_unknown_paths_and_methods_add_no_labels(idle):
    assert idle.ask(CHAT).headers["allow"] == "POST"
    for index in range(3):
        assert f"/nothing/{index}" in idle.ask(f"/nothing/{index}").error(404)["message"]
        idle.ask(f"/v1/models/nothing{index}").error(404)
        idle.ask(CHAT, method="PUT").error(405)
    idle.ask("/docs").error(404)
    assert idle.metric("requests_total", route="other", status="404") >= 4
    assert not any("nothing" in str(sample.labels) for sample in idle.samples())


def test_an_error_in_mid_stream_is_an_event(tiny, tiny_file):
    with serving(Model(tiny_file, cache_bytes=200 * token_bytes(tiny))) as peer, peer.client() as client:
        *events, last = peer.ask(TEXT, {"prompt": "a", "stream": True, **ENDLESS}).events
        assert len(events) > 10
        assert last["error"]["code"] == "out_of_memory"
        with pytest.raises(openai.APIError, match="cache"):
            list(client.completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS))
        assert peer.ask(TEXT, {"prompt": "a", **ENDLESS}).error(400)["code"] == "out_of_memory"
        assert peer.ask(TEXT, {"prompt": "a"}).status == 200


def test_a_fault_of_the_server_is_a_500_with_its_details_in_the_log(idle, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("private")

    monkeypatch.setattr(Model, "astream", fail)
    with caplog.at_level(logging.ERROR, "llamacore"):
        error = idle.ask(CHAT, ASK).error(500)
    assert error["type"] == "server_error"
    assert "private" not in error["message"]
    assert "private" in caplog.text


def test_the_key_guards_all_but_the_page_and_health(tiny):
    with serving(tiny, api_key="sesame") as peer:
        for path in (CHAT, TEXT, "/v1/embeddings", "/v1/rerank", "/tokenize", "/detokenize", "/infill"):
            assert peer.ask(path, b"{").error(401)["code"] == "invalid_api_key"
        for path in ("/v1/models", "/v1/models/tiny", "/metrics", "/props"):
            for wrong in ("", "sesame", "Basic sesame", "Bearer sesam", "Bearer sesame1", "Bearer sésame"):
                peer.ask(path, headers={"Authorization": wrong}).error(401)
            peer.ask(path, headers={"x-api-key": "sesam"}).error(401)
            assert peer.ask(path, headers={"x-api-key": "sesame"}).status == 200
        assert peer.ask("/").status == peer.ask("/health").status == 200
        with peer.client(key="sesame") as client:
            assert client.models.list().data[0].id == "tiny"


def test_only_local_and_allowed_names_are_answered(idle, tiny):
    for host in ("localhost", f"LOCALHOST:{idle.port}", "[::1]:80", "app.localhost"):
        assert idle.ask("/health", headers={"Host": host}).status == 200
    for host in ("site.example", "localhost.site.example:80", "127.0.0.1.site.example"):
        assert idle.ask(CHAT, ASK, {"Host": host}).error(403)["code"] == "host_not_allowed"
    for allowed, other in (("Site.example", 403), ("*", 200)):
        with serving(tiny, allowed_hosts=[allowed]) as peer:
            assert peer.ask("/health", headers={"Host": "site.example:8080"}).status == 200
            assert peer.ask("/health", headers={"Host": "other.example"}).status == other


def preflight(peer, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    return peer.ask(CHAT, headers={"Origin": origin, **asked}, method="OPTIONS")


def test_other_sites_get_nothing_by_default(idle):
    for answer in (preflight(idle, SITE), idle.ask("/v1/models", headers={"Origin": SITE})):
        assert "access-control-allow-origin" not in answer.headers
    for origin in (SITE, "null", "http://127.0.0.1"):
        for kind in ("text/plain", "text/plain; application/json", "multipart/form-data", ""):
            error = idle.ask(CHAT, ASK, {"Origin": origin, "Content-Type": kind}).error(403)
            assert error["code"] == "origin_not_allowed"
    for own in ({}, {"Origin": idle.url}):  # as curl sends it without -H
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert idle.ask("/tokenize", {"content": "a"}, form | own).status == 200


def test_a_site_that_is_allowed_can_read_answers_and_errors(tiny):
    with serving(tiny, cors_origins=[SITE + "/"], api_key="k") as peer:
        headers = {"Origin": SITE, "Authorization": "Bearer k"}
        answers = [preflight(peer, SITE), peer.ask(CHAT, ASK | {"stream": True}, headers)]
        answers += [peer.ask(CHAT, b"{", headers), peer.ask(CHAT, ASK, {"Origin": SITE})]
        assert [answer.status for answer in answers] == [200, 200, 400, 401]
        assert {answer.headers["access-control-allow-origin"] for answer in answers} == {SITE}
        assert preflight(peer, "https://other.example").error(403)["code"] == "origin_not_allowed"


def test_two_apps_mount_in_a_host_s_own(tiny):
    host = FastAPI()
    host.mount("/llm", create_app(tiny, defaults=SHIFTS | {"temperature": 0, "max_tokens": 5}))
    host.mount("/locked", create_app(tiny, api_key="k"))

    @host.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-host"] = "yes"
        return response

    with hosting(host, "/llm") as peer, peer.client() as client:
        chunks = client.completions.create(model="m", prompt="a", stream=True)
        expected = tiny.generate("a", temperature=0, max_tokens=5)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
        assert peer.metric("completion_tokens_total") == len(expected.tokens)
        assert peer.metric("requests_total", route=TEXT, status="200") == 1
        assert peer.ask("/nothing").error(404)
        assert peer.ask("/").headers["x-host"] == "yes"
        with closing(peer.start(TEXT, {"prompt": "a", **ENDLESS})):
            until(lambda: peer.metric("queue") == 1)
        until(lambda: peer.metric("queue") == 0)
        with closing(peer.connect()) as connection:
            connection.request("GET", "/locked/v1/models")
            finish(connection).error(401)


def test_a_request_s_fields_combine_with_the_defaults(tiny):
    defaults = {"seed": 7, "max_tokens": 60, "ignore_eos": True}
    defaults |= {"dry_multiplier": 1, "dry_base": 9, "dry_allowed_length": 1, "temperature": 0.3}
    with serving(tiny, defaults=defaults) as peer:

        def texts(**fields):
            return [choice["text"] for choice in peer.ask(TEXT, {"prompt": "a"} | fields).json["choices"]]

        def expected(**options):
            return tiny.generate("a", **defaults | options).text

        assert texts(n=2) == [expected(), expected(seed=8)]
        assert texts(seed=-1, temperature=5) != texts(seed=-1, temperature=5)
        assert texts(dry_allowed_length=2) == [expected(dry_allowed_length=2)] != [expected()]
        assert texts(logit_bias=[[65, 3], [65, 1]]) == [expected(logit_bias={65: 4})]


def test_no_thread_outlives_the_server(tiny):
    app, before = create_app(tiny), set(threading.enumerate())
    with hosting(app) as peer:
        assert peer.ask("/v1/embeddings", {"input": "a", "pooling": "mean"}).status == 200
    until(lambda: set(threading.enumerate()) <= before, seconds=5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_key": ""}, "API key"),
        ({"cors_origins": SITE}, "not one str"),
        ({"cors_origins": ["site.example"]}, "CORS origin"),
        ({"defaults": {"temperature": -1}}, "temperature"),
    ],
)
def test_wrong_settings_raise_at_once(tiny, settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        create_app(tiny, **settings)
