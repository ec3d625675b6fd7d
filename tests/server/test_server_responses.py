"""The Responses API through OpenAI's client, against the library."""

import json
import threading
import tracemalloc
from contextlib import closing
from itertools import groupby

import openai
import pydantic
import pytest
from cache import token_bytes
from loopback import CHAT, ENDLESS, HELLO, finish, forced, serving
from openai.types.responses import Response, ResponseStreamEvent
from pictures import question, write_image_model
from scripted import CALLS, CITY, EVERYTHING, TOOLS, named_events, png, reasoner, record_prompts, round_trip

from llamacore import Model
from llamacore.server import Limits
from llamacore.server.errors import ApiError
from llamacore.server.store import Store

PATH = "/v1/responses"
FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
ASK = {"model": "any", "input": "Hello"}
OK = {"model": "any", "extra_body": forced("OK")}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def model(tiny_file):
    return reasoner(tiny_file)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as peer:
        yield peer


@pytest.fixture(scope="module")
def responses(server):
    with server.client() as client:
        yield client.responses


def without_ids(output):
    return [{key: value for key, value in item.items() if key != "id"} for item in output]


def test_a_reply_is_the_library_s(responses, model):
    messages, options = [{"role": "system", "content": "Be brief."}, *HELLO], {"seed": 3, "top_k": 9}
    expected = model.generate(messages, max_tokens=9, temperature=1.5, logprobs=2, **options)
    fields = {"instructions": "Be brief.", "max_output_tokens": 9, "temperature": 1.5, "top_logprobs": 2}
    response = responses.create(**ASK, **fields, metadata={"a": "b"}, extra_body=options)
    assert (response.output_text, response.metadata) == (expected.text, {"a": "b"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 9)
    assert [
        [best.logprob for best in each.top_logprobs] for each in response.output[0].content[0].logprobs
    ] == [list(token.alternatives.values()) for token in expected.logprobs]
    *_, last = responses.create(**ASK, **fields, extra_body=options, stream=True)
    assert (last.type, last.response.output[0].content) == ("response.incomplete", response.output[0].content)


def test_the_events_have_openai_s_order_and_shapes(server):
    body = ASK | {"tools": FLAT, "seed": 1} | forced(EVERYTHING)
    events = named_events(server.ask(PATH, body | {"stream": True}))
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(text, *, has_part=True):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    calls = item("function_call_arguments", has_part=False) * 2
    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)] == [
        *("created", "in_progress", *item("reasoning_text"), *item("output_text"), *calls, "completed")
    ]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert [
        "".join(event.get("delta", "") for event in events if event.get("item_id") == each["id"])
        for each in output
    ] == ["Hm.", "Let me see.", *(json.dumps(arguments) for _, arguments in CALLS)]
    whole = server.ask(PATH, body).json
    assert without_ids(whole["output"]) == without_ids(output)
    assert Response.model_validate(whole).usage.output_tokens_details.reasoning_tokens == len("<think>\nHm.")


@pytest.mark.parametrize("way", ["previous", "items", "references"])
def test_each_way_to_go_on_gives_the_library_s_prompt(responses, model, monkeypatch, way):
    with responses.stream(**ASK, instructions="Once.", tools=FLAT, extra_body=forced(EVERYTHING)) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(
            first.output[2:], ["Sun", [{"type": "input_text", "text": "Noon"}]], strict=True
        )
    ][::-1]
    references = [
        {"id": first.output[0].id},
        *({"type": "item_reference", "id": i.id} for i in first.output[1:]),
    ]
    fields = {
        "previous": {"previous_response_id": first.id, "input": results},
        "items": {"input": [*HELLO, *first.output, *results]},
        "references": {"input": [*HELLO, *references, *results]},
    }[way] | {"tools": FLAT}
    prompts = record_prompts(monkeypatch)
    second = responses.create(**OK, **fields)
    responses.create(**OK, previous_response_id=second.id, input="Bye")
    chat = round_trip("Sun", "Noon")
    later = [*chat, {"role": "assistant", "content": "OK"}, {"role": "user", "content": "Bye"}]
    assert prompts == [model.tokenizer.render(chat, tools=TOOLS), model.tokenizer.render(later)]
    assert responses.input_tokens.count(**OK, **fields).input_tokens == second.usage.input_tokens


def test_a_call_that_is_cut_short_is_incomplete_and_an_empty_reply_has_a_message(responses):
    cut = responses.create(**ASK, tools=FLAT, max_output_tokens=85, extra_body=forced(EVERYTHING))
    assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]
    [message] = responses.create(**ASK, extra_body=forced("")).output
    assert (message.status, message.content[0].text) == ("completed", "")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]},
    ],
)
def test_tool_choice_is_enforced(responses, choice):
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "extra_body": {"seed": 1}}
    [call] = responses.create(**ASK, tools=FLAT, **fields).output
    assert call.name == "time"
    assert json.loads(call.arguments)["city"] in CITY["properties"]["city"]["enum"]


def test_the_client_parses_a_pydantic_class(responses):
    class Verdict(pydantic.BaseModel):
        good: bool

    assert isinstance(responses.parse(**ASK, text_format=Verdict, temperature=0).output_parsed, Verdict)


def test_a_response_is_kept_until_it_is_deleted_unless_store_is_false(responses):
    first, private = responses.create(**OK, input="a"), responses.create(**OK, input="a", store=False)
    second = responses.create(**OK, input="b", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    for gone in (first, private):
        for call in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                call(gone.id)
        with pytest.raises(openai.NotFoundError, match=r"input\[0\]"):
            responses.create(**OK, input=[{"type": "item_reference", "id": gone.output[0].id}])
    for previous, cause in ((private, f"{private.id}' is not"), (second, f"{first.id}', which came before")):
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            responses.create(**OK, input="c", previous_response_id=previous.id)
        assert caught.value.code == "previous_response_not_found"


def test_reading_a_stored_response_holds_up_no_other_request(server, responses, monkeypatch):
    id, get = responses.create(**OK, input="a").id, Store.get
    entered, answered = threading.Event(), threading.Event()

    def slow(store, id):
        entered.set()
        assert answered.wait(20)
        return get(store, id)

    monkeypatch.setattr(Store, "get", slow)
    with closing(server.start(f"{PATH}/{id}")) as connection:
        assert entered.wait(20)
        assert server.ask("/health").status == 200
        answered.set()
        assert finish(connection).json["id"] == id


def test_no_id_becomes_a_label_of_the_metrics(server):
    server.ask(f"{PATH}/resp_1").error(404)
    assert server.ask(f"{PATH}/resp_1?stream=true").error(400)["param"] == "stream"
    assert server.metric("requests_total", route=PATH + "/{id}", status="400") == 1


def test_the_least_recently_used_response_gives_way(model):
    with serving(model, limits=Limits(stored_bytes=50_000)) as peer:

        def create(text):
            return peer.ask(PATH, ASK | forced("OK") | {"metadata": {"a": text}}).json

        def status(response):
            return peer.ask(f"{PATH}/{response['id']}").status

        used, idle = create("a" * 15_000), create("b" * 15_000)
        assert status(used) == 200
        newest, huge = create("c" * 15_000), create("d" * 50_000)
        assert [status(each) for each in (used, idle, newest, huge)] == [200, 404, 200, 404]
        assert (newest["store"], huge["store"]) == (True, False)
        error = peer.ask(PATH, ASK | {"previous_response_id": idle["id"]}).error(400)
        assert error["code"] == "previous_response_not_found"


def turn(index, previous):
    output = [{"id": f"msg_{index}", "text": f"{index:1000}"}]
    return {"id": str(index), "previous_response_id": previous, "tools": ["a" * 9999], "output": output}


@pytest.mark.parametrize("sends_all", [False, True])
def test_a_long_conversation_is_stored_once(sends_all):
    """200 turns of 2 kB fit in 2 MB, and would take 40 MB with the history in each."""
    store, items = Store(2_000_000), []
    for index in range(200):
        response = turn(index, str(index - 1) if index and not sends_all else None)
        items.append({"role": "user", "content": f"{index:<1000}"})
        store.save(response, items if sends_all else items[-1:])
        items += response["output"]
    assert store.expand("199", []) == (items, [])
    assert store.get("0") == turn(0, None)


def test_the_store_s_real_memory_stays_within_its_limit():
    tracemalloc.start()
    try:
        store = Store(300_000)
        for index in range(300):
            store.save(turn(index, None), [{"content": f"{index} {item}"} for item in range(index % 20)])
        assert 150_000 < tracemalloc.get_traced_memory()[0] < 300_000
    finally:
        tracemalloc.stop()
    with pytest.raises(ApiError, match="larger than the limit"):
        store.expand(None, [{"id": "msg_299"}] * 300)


def test_truncation_drops_the_oldest_turns_only_if_asked(server, model, monkeypatch):
    turns = [{"role": role, "content": f"{i:100}"} for i in range(9) for role in ("user", "assistant")]
    system, body = {"role": "system", "content": "Stay."}, {"instructions": "Stay.", "input": turns + HELLO}
    assert server.ask(PATH, body).error(400)["code"] == "context_length_exceeded"
    count = server.ask(f"{PATH}/input_tokens", body).json["input_tokens"]
    assert count == len(model.tokenizer.encode_chat([system, *turns, *HELLO])) > model.context_size
    prompts = record_prompts(monkeypatch)
    for fields in ({}, {"max_output_tokens": 2}, {"input": turns[:2] + HELLO}):
        assert server.ask(PATH, body | forced("OK") | {"truncation": "auto"} | fields).status == 200
    kept = (turns[-6:], turns[-8:], turns[:2])  # a turn has 233 tokens, and the rest 39
    assert prompts == [model.tokenizer.render([system, *each, *HELLO]) for each in kept]


def test_an_image_gives_the_library_s_reply(tmp_path):
    data, text = png()
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{text}", "detail": "auto"}
    body = {"input": [{"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}]}
    with Model(write_image_model(tmp_path)) as model, serving(model) as peer, peer.client() as client:
        expected = model.generate(question(data, "What?"), max_tokens=8, temperature=0)
        response = client.responses.create(**body, max_output_tokens=8, temperature=0)
        assert response.output_text == expected.text
        assert client.responses.input_tokens.count(**body).input_tokens == expected.usage.prompt_tokens


def test_hints_that_the_model_cannot_act_on_change_nothing(tiny):
    common = {"seed": 1, "max_tokens": 8, "metadata": {"a": "b"}}
    hints = {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}}
    hints |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "background": False}
    expected = tiny.generate(HELLO, seed=1, max_tokens=8).text
    with serving(tiny) as peer:
        assert peer.ask(PATH, ASK | common | hints).json["output"][0]["content"][0]["text"] == expected
        for fields in (
            {"store": True, "verbosity": "low", "reasoning_effort": "high", "cache_control": {}},
            {"chat_template_kwargs": {"enable_thinking": True, "thinking": True, "reasoning_effort": "low"}},
            {"thinking": {"type": "enabled"}, "reasoning_budget": 9},
            {"reasoning_effort": "none"},
        ):
            [choice] = peer.ask(CHAT, {"messages": HELLO} | common | fields).json["choices"]
            assert choice["message"]["content"] == expected


def test_an_effort_works_the_template_s_switch(model):
    with serving(model, defaults={"thinking": False}) as peer:
        default, none, minimal, high = (
            peer.ask(f"{PATH}/input_tokens", ASK | {"reasoning": {"effort": effort}}).json["input_tokens"]
            for effort in (None, "none", "minimal", "high")
        )
    assert default == none == minimal == high + len("<think>\n\n</think>\n\n")


def said(*content):
    return {"input": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [*FLAT, {"type": "web_search"}]}, "tools[2].type", "no built-in tools"),
        ({"tools": FLAT, "tool_choice": {"type": "file_search"}}, "tool_choice", "name a function"),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [1]}},
            "tool_choice",
            "not among",
        ),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"max_output_tokens": 1, "max_tokens": 2}, "max_tokens", "contradicts"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "with a schema"),
        ({"input": None}, "input", "missing"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input[0]", "takes only message"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]", "call_id"),
        ({"input": [{"role": ["user"], "content": "a"}]}, "input[0]", "as its role"),
        ({"input": [{"role": "user", "content": 1}]}, "input[0].content", "a string or a list"),
        (said("a"), "input[0].content[0]", "not an object"),
        (said({"type": "input_file", "file_id": "a"}), "input[0].content[0]", "'input_file'"),
        (said({"type": "input_image", "image_url": "photo.png"}), "input[0].content[0]", "base64"),
        (said({"type": "input_image", "file_id": "a"}), "input[0].content[0]", "base64"),
    ],
)
def test_a_refusal_comes_before_the_stream_and_names_its_place(server, fields, param, cause):
    error = server.ask(PATH, ASK | {"stream": True} | fields).error(400)
    assert error["param"] == param
    assert cause in error["message"]


def test_an_error_in_mid_stream_fails_the_response(tiny, tiny_file):
    with serving(Model(tiny_file, cache_bytes=200 * token_bytes(tiny))) as peer, peer.client() as client:
        *events, error, failed = named_events(peer.ask(PATH, ASK | ENDLESS | {"stream": True}))
        assert (EVENT.validate_python(error).code, error["sequence_number"]) == ("out_of_memory", len(events))
        assert EVENT.validate_python(failed).response.status == "failed"
        with pytest.raises(openai.APIError, match="cache"):
            list(client.responses.create(**ASK, stream=True, extra_body=ENDLESS))
