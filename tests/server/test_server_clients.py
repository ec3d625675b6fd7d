"""Four clients with only their address changed, and a model that must choose to call the tool."""

import asyncio
import json

import anthropic
import openai
import pytest
from loopback import serving

from llamacore import Model

MODEL = "ibm-granite/granite-4.0-350m"
CAPITAL, WEATHER = "What is the capital of France?", "What is the weather in Oslo?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city."}

pytestmark = [pytest.mark.real_model, pytest.mark.clients]


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return "17 degrees" if city == "Oslo" else "unknown"


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module", autouse=True)
def server(private_cache):
    defaults = {"temperature": 0, "max_tokens": 48}
    with (
        Model(MODEL) as model,
        serving(model, api_key="sesame", defaults=defaults) as peer,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("OPENAI_BASE_URL", f"{peer.url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", peer.url)
        patch.setenv("OPENAI_API_KEY", "sesame")
        patch.setenv("ANTHROPIC_API_KEY", "sesame")
        yield peer


def test_openai_s_chat_completions():
    with openai.OpenAI() as client:
        with client.chat.completions.stream(model=MODEL, messages=[user(CAPITAL)]) as stream:
            assert "Paris" in "".join(event.delta for event in stream if event.type == "content.delta")
        fields = {"model": MODEL, "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]}
        message = client.chat.completions.create(messages=[user(WEATHER)], **fields).choices[0].message
        [call] = message.tool_calls
        content = get_weather(**json.loads(call.function.arguments))
        messages = [user(WEATHER), message, {"role": "tool", "tool_call_id": call.id, "content": content}]
        assert "17" in client.chat.completions.create(messages=messages, **fields).choices[0].message.content


def test_openai_s_responses():
    with openai.OpenAI() as client:
        fields = {"model": MODEL, "tools": [TOOL | {"type": "function", "parameters": SCHEMA}]}
        first = client.responses.create(input=WEATHER, **fields)
        [call] = first.output
        output = get_weather(**json.loads(call.arguments))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        with client.responses.stream(input=[result], previous_response_id=first.id, **fields) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert "17" in text == stream.get_final_response().output_text


def test_anthropic():
    with anthropic.Anthropic() as client:
        fields = {"model": MODEL, "max_tokens": 48, "tools": [TOOL | {"input_schema": SCHEMA}]}
        first = client.messages.create(messages=[user(WEATHER)], **fields)
        [call] = first.content
        assert first.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
        messages = [user(WEATHER), {"role": "assistant", "content": first.content}, user([result])]
        with client.messages.stream(messages=messages, **fields) as stream:
            assert "17" in "".join(stream.text_stream) == stream.get_final_text()


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(provider):
    import pydantic_ai

    async def ask():
        agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[get_weather])
        async with agent, agent.run_stream(WEATHER) as stream:
            return "".join([piece async for piece in stream.stream_text(delta=True)])

    assert "17" in asyncio.run(ask())


def test_openai_agents():
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="forecaster", tools=[agents.function_tool(get_weather)])

    async def ask():
        run = agents.Runner.run_streamed(agent, WEATHER)
        events = [each.data async for each in run.stream_events() if each.type == "raw_response_event"]
        return run.final_output, "".join(e.delta for e in events if e.type == "response.output_text.delta")

    whole, streamed = asyncio.run(ask())
    assert "17" in streamed == whole
