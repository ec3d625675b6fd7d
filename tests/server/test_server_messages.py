"""The Messages API through Anthropic's client, against the library."""

from itertools import groupby

import pydantic
import pytest
from cache import token_bytes
from loopback import ENDLESS, HELLO, forced, serving
from pictures import question, write_image_model
from scripted import CALLS, CITY, EVERYTHING, TOOLS, named_events, png, reasoner, record_prompts, round_trip

from llamacore import Model

anthropic = pytest.importorskip("anthropic")

PATH = "/v1/messages"
OWN = [{"name": name, "input_schema": CITY, "cache_control": {"type": "ephemeral"}} for name, _ in CALLS]
ASK = {"model": "any", "max_tokens": 300, "messages": HELLO}


def connect(peer, key="none"):
    return anthropic.Anthropic(base_url=peer.url, api_key=key, max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def model(tiny_file):
    return reasoner(tiny_file)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as peer:
        yield peer


@pytest.fixture(scope="module")
def messages(server):
    with connect(server) as client:
        yield client.messages


@pytest.fixture
def reply(messages):
    """It is the same whole and streamed."""

    def both(script=None, extra=None, **fields):
        fields = (
            ASK | fields | {"extra_body": {"seed": 1} | (extra or {}) | (forced(script) if script else {})}
        )
        whole = messages.create(**fields)
        with messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        kept = {"content", "stop_reason", "stop_sequence"}
        assert streamed.model_dump(include=kept, exclude_none=True) == whole.model_dump(
            include=kept, exclude_none=True
        )
        anthropic.types.Message.model_validate(whole.to_dict())
        return streamed

    return both


def error_of(answer, status):
    assert (answer.status, answer.json["type"]) == (status, "error"), answer.data
    assert list(answer.json["error"]) == ["type", "message"]
    return answer.json["error"]


def test_a_reply_is_the_library_s(reply, model):
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("Be", "brief.")
    ]
    chat = [{"role": "system", "content": "Be\nbrief."}, *HELLO]
    expected = model.generate(chat, seed=1, max_tokens=9, temperature=1.5)
    message = reply(extra={"temperature": 1.5}, system=system, max_tokens=9)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    usage = message.usage  # of the second request, which found a page of the first
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (32, 9)
    assert usage.input_tokens == expected.usage.prompt_tokens - 32


def test_the_events_have_anthropic_s_order_and_shapes(server, messages):
    events = named_events(server.ask(PATH, ASK | {"tools": OWN, "stream": True} | forced(EVERYTHING)))
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    kinds = (event.get("delta", {}).get("type", event["type"]) for event in events)
    blocks = (
        ["thinking_delta", "signature_delta"],
        ["text_delta"],
        ["input_json_delta"],
        ["input_json_delta"],
    )
    inner = [kind for deltas in blocks for kind in ("content_block_start", *deltas, "content_block_stop")]
    assert [kind for kind, _ in groupby(kinds)] == ["message_start", *inner, "message_delta", "message_stop"]
    count = messages.count_tokens(model="any", messages=HELLO, tools=OWN).input_tokens
    assert events[0]["message"]["usage"]["input_tokens"] == count


def test_a_round_trip_gives_the_library_s_prompt(reply, model, monkeypatch):
    first = reply(EVERYTHING, tools=OWN)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    results = [
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No", "is_error": True},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Sun"}]},
        {"type": "text", "text": "Well?"},
    ]
    prompts = record_prompts(monkeypatch)
    turns = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert reply("OK", messages=turns, tools=OWN).stop_reason == "end_turn"
    chat = [*round_trip("Sun", "Error: No"), {"role": "user", "content": "Well?"}]
    assert prompts[0] == model.tokenizer.render(chat, tools=TOOLS)


def test_the_other_stop_reasons(reply):
    for script, stop in (("One, two", ", t"), ("One", "<|im_end|>")):
        stopped = reply(
            extra={"grammar": f'root ::= "{script}"', "logit_bias": {258: 99}}, stop_sequences=["x", stop]
        )
        assert (stopped.content[0].text, stopped.stop_reason) == ("One", "stop_sequence")
        assert stopped.stop_sequence == stop
    full = reply(extra={"ignore_eos": True}, messages=[{"role": "user", "content": "a" * 1000}])
    assert full.stop_reason == "model_context_window_exceeded"
    cut = reply(EVERYTHING, tools=OWN, max_tokens=88)
    assert (cut.stop_reason, cut.content[-1].name, cut.content[-1].input) == ("max_tokens", "weather", {})


def test_a_number_that_no_float_holds_does_not_fail_the_reply(messages):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1e999, "b": 1.5}}\n</tool_call>'
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    [block] = messages.create(**ASK, tools=tools, extra_body=forced(call)).content
    assert block.input == {"a": None, "b": 1.5}


def test_a_last_message_of_the_assistant_is_continued(reply, model):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    expected = model.generate(begun, continue_final_message=True, max_tokens=9, seed=1)
    assert reply(messages=begun, max_tokens=9).content[0].text == expected.text


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "time"}])
def test_tool_choice_is_enforced(reply, choice):
    [call] = reply(tools=OWN, tool_choice=choice | {"disable_parallel_tool_use": True}).content
    assert call.name == choice.get("name", call.name)
    assert call.input["city"] in ("Oslo", "Lima")


def test_a_tool_s_examples_reach_the_model(reply, monkeypatch):
    prompts = record_prompts(monkeypatch)
    reply(tools=[OWN[0] | {"input_examples": [{"city": "Lima"}]}], tool_choice={"type": "any"}, max_tokens=1)
    assert '"examples": [{"city": "Lima"}]' in prompts[0]


def test_the_client_parses_a_pydantic_class(messages):
    class Verdict(pydantic.BaseModel):
        good: bool

    assert isinstance(
        messages.parse(**ASK, output_format=Verdict, extra_body={"seed": 1}).parsed_output, Verdict
    )


def test_thinking_has_a_switch_and_a_budget(messages, tiny_file):
    def count(kind):
        return messages.count_tokens(model="any", messages=HELLO, thinking={"type": kind}).input_tokens

    assert count("disabled") == count("adaptive") + len("<think>\n\n</think>\n\n")
    template = "{{ messages[0].content }}{# </think> #}{% if add_generation_prompt %}<think>{% endif %}"
    with serving(Model(tiny_file, chat_template=template)) as peer:
        fields = {
            "thinking": {"type": "enabled", "budget_tokens": 3},
            "logit_bias": {97: 99},
            "max_tokens": 20,
        }
        message = peer.ask(PATH, ASK | fields).json
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    assert message["content"][0]["thinking"] == "aaa"
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 3}


def test_hints_that_the_model_cannot_act_on_change_nothing(tiny):
    hints = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "max"}}
    hints |= {"metadata": {"user_id": "u"}, "cache_control": {"type": "ephemeral"}, "service_tier": "auto"}
    hints |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    with serving(tiny) as peer, connect(peer) as client:
        message = client.beta.messages.create(**ASK | {"max_tokens": 8}, **hints, extra_body={"seed": 1})
    assert message.content[0].text == tiny.generate(HELLO, seed=1, max_tokens=8).text


def test_an_image_gives_the_library_s_reply(tmp_path):
    data, text = png()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}
    fields = {
        "model": "any",
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}],
    }
    with Model(write_image_model(tmp_path)) as model, serving(model) as peer, connect(peer) as client:
        expected = model.generate(question(data, "What?"), max_tokens=8, temperature=0)
        message = client.messages.create(**fields, max_tokens=8, extra_body={"temperature": 0})
        assert message.content[0].text == expected.text
        assert client.messages.count_tokens(**fields).input_tokens == expected.usage.prompt_tokens


def said(block, role="user"):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "no built-in tools"),
        ({"tools": OWN, "tool_choice": {"type": "tool"}}, "tool_choice must have a name"),
        ({"tools": OWN, "tool_choice": {"type": "tool", "name": "other"}}, "not 'other'"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits no conversation"),
        ({"output_config": {"format": {"type": "yaml"}}}, "output_config.format"),
        (
            {"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"enable_thinking": False}},
            "contradict",
        ),
        ({"system": 1}, "system must be a string or a list"),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "prompt is too long"),
        (said({"type": "text", "text": "a"}, "tool"), "messages[0].role"),
        (said({"type": "document", "source": {}}), "messages[0].content[0] has the type 'document'"),
        (
            said({"type": "image", "source": {"type": "url", "url": "photo.png"}}),
            "no address or file is fetched",
        ),
        (said({"type": "tool_result", "content": "a"}), "tool_use_id"),
        (said({"type": "tool_use", "id": "a", "name": "f"}, "assistant"), "an object as its input"),
    ],
)
def test_a_refusal_comes_before_the_stream_in_anthropic_s_shape(server, fields, cause):
    error = error_of(server.ask(PATH, ASK | {"stream": True} | fields), 400)
    assert error["type"] == "invalid_request_error"
    assert cause in error["message"]


def test_the_guards_answer_in_anthropic_s_shape(tiny):
    with serving(tiny, api_key="sesame") as peer:
        key = {"x-api-key": "sesame"}
        for answer, status, kind in (
            (peer.ask(PATH, ASK), 401, "authentication_error"),
            (peer.ask(PATH, ASK, key | {"Host": "site.example"}), 403, "permission_error"),
            (peer.ask(f"{PATH}/batches", {}, key), 404, "not_found_error"),
            (peer.ask(PATH, b"", key | {"Content-Length": str(1 << 30)}), 413, "request_too_large"),
        ):
            assert error_of(answer, status)["type"] == kind
        peer.ask("/v1/responses/a").error(401)
        peer.ask("/v1/responses/a", method="DELETE").error(401)


def test_an_error_in_mid_stream_is_an_event(tiny, tiny_file):
    with serving(Model(tiny_file, cache_bytes=200 * token_bytes(tiny))) as peer, connect(peer) as client:
        *events, error = named_events(peer.ask(PATH, ASK | ENDLESS | {"stream": True}))
        assert (events[-1]["type"], error["type"]) == ("content_block_delta", "error")
        with pytest.raises(anthropic.APIStatusError, match="cache"):
            list(client.messages.create(**ASK, stream=True, extra_body=ENDLESS))
