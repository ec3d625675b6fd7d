"""What LangChain's standard tests leave out. The library's own calls give the expected results."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Literal

import numpy as np
import pydantic
import pytest
from tiny_model import TinyModel

import llamacore

os.environ["LANGSMITH_TRACING_V2"] = "false"  # the first of the variables that LangSmith reads
pytest.importorskip("langchain_core")

from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import HumanMessage, trim_messages
from langchain_core.runnables import ConfigurableField

from llamacore.langchain import ChatLlamacore, LlamacoreEmbeddings

HELLO = [{"role": "user", "content": "Hello"}]
THINKS = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"] = pydantic.Field(description="How the writer feels")


@pytest.fixture
def llm(tiny_file):
    return ChatLlamacore(model=tiny_file, chat_template=THINKS, context_size=2048, seed=1)


@pytest.fixture
def prompts(monkeypatch):
    """Those that the library is given."""
    seen, stream = [], llamacore.Model.stream
    monkeypatch.setattr(llamacore.Model, "stream", lambda m, p, **o: seen.append(p) or stream(m, p, **o))
    return seen


def every_way(runnable, prompt, **options):
    async def asynchronously():
        return await runnable.ainvoke(prompt, **options), [
            c async for c in runnable.astream(prompt, **options)
        ]

    whole, chunks = asyncio.run(asynchronously())
    streams = (list(runnable.stream(prompt, **options)), chunks)
    return [runnable.invoke(prompt, **options), whole, *(sum(each[1:], each[0]) for each in streams)]


def test_arguments_reach_the_model_and_calls_override_them(tiny_file):
    llm = ChatLlamacore(model=tiny_file, context_size=99, min_p=0.3, ignore_eos=True, seed=5, max_tokens=20)
    assert llm.model.context_size == llm.profile["max_input_tokens"] == 99
    expected = llm.model.generate(HELLO, min_p=0.3, ignore_eos=True, seed=5, max_tokens=9, logprobs=0)
    for reply in every_way(llm, "Hello", max_tokens=9, logprobs=0):
        assert (reply.text, reply.response_metadata["finish_reason"]) == (expected.text, "length")
        assert [token["id"] for token in reply.response_metadata["logprobs"]] == expected.tokens
        assert (
            reply.usage_metadata["total_tokens"]
            == llm.get_num_tokens_from_messages([HumanMessage("Hello")]) + 9
        )
    configurable = llm.configurable_fields(max_tokens=ConfigurableField("length"))
    assert configurable.invoke("Hello", {"configurable": {"length": 9}}).text == expected.text


def test_arguments_that_would_take_no_effect_are_refused(tiny):
    with pytest.raises(TypeError, match="temprature"):
        ChatLlamacore(model=tiny, temprature=0)
    with pytest.raises(ValueError, match="threads cannot change a Model"):
        ChatLlamacore(model=tiny, threads=1)
    with pytest.raises(TypeError, match="poling"):
        LlamacoreEmbeddings(model=tiny, poling="mean")


def test_the_cache_of_replies_tells_options_apart(tiny):
    cache = InMemoryCache()
    llms = [ChatLlamacore(model=tiny, cache=cache, max_tokens=9, seed=seed) for seed in (1, 2)]
    assert len({llm.invoke("Hello").text for llm in llms}) == 2


@pytest.mark.parametrize("version", ["v0", "v1"])
def test_reasoning_comes_apart_and_goes_back(llm, version):
    llm.output_version = version
    for reply in every_way(llm, "Hello", grammar='root ::= "<think>Hm.</think>Hi."'):
        blocks = [(block["type"], block[block["type"]]) for block in reply.content_blocks]
        assert blocks == [("reasoning", "Hm."), ("text", "Hi.")]
        count = llm.get_num_tokens_from_messages([HumanMessage("Hello"), reply, HumanMessage("Bye")])
        assert count == len(
            llm.get_token_ids("user: Hello\nassistant: <think>Hm.</think>Hi.\nuser: Bye\nassistant: ")
        )


def test_a_call_that_is_cut_short_is_not_one_to_run(llm):
    bound = llm.bind_tools([Verdict], tool_choice="Verdict", parallel_tool_calls=False)
    whole = bound.invoke("Hello")
    assert Verdict(**whole.tool_calls[0]["args"])
    lengths = reversed(range(whole.usage_metadata["output_tokens"]))
    longest = next(n for n in lengths if bound.invoke("Hello", max_tokens=n).tool_calls != whole.tool_calls)
    for reply in every_way(bound, "Hello", max_tokens=longest):
        assert (reply.tool_calls, [call["name"] for call in reply.invalid_tool_calls]) == ([], ["Verdict"])


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_structured_output_is_whole_or_an_error(llm, prompts, method):
    chain = llm.with_structured_output(Verdict, method=method)
    assert (
        chain.invoke("Hello")
        == list(chain.stream("Hello"))[-1]
        in (Verdict(mood="glad"), Verdict(mood="sad"))
    )
    assert ("How the writer feels" in json.dumps(prompts[0])) == (method == "json_schema")
    cut = llm.with_structured_output(Verdict.model_json_schema(), method=method, max_tokens=11)
    for run in (cut.invoke, lambda text: list(cut.stream(text))):
        with pytest.raises(OutputParserException, match="cut short"):
            run("Hello")
    raw = llm.with_structured_output(Verdict, method=method, include_raw=True, max_tokens=11).invoke("Hello")
    assert (raw["parsed"], type(raw["parsing_error"]), raw["raw"].type) == (None, OutputParserException, "ai")


def test_a_long_conversation_is_langchains_error_and_can_be_trimmed(tiny):
    llm, messages = ChatLlamacore(model=tiny, max_tokens=1), [HumanMessage("a" * 200)] * 3
    for kind in (ContextOverflowError, llamacore.ContextOverflowError):
        with pytest.raises(kind):
            llm.invoke(messages)
    assert len(trim_messages(messages, max_tokens=500, token_counter=llm)) == 2


def test_queries_and_documents_get_their_stored_prompts(tmp_path):
    file = TinyModel()
    file.keys["llamacore.embedding.prompt_names"] = ("query", "document", "passage", "topic")
    file.keys["llamacore.embedding.prompts"] = ("q: ", "", "p: ", "t: ")
    embeddings = LlamacoreEmbeddings(model=file.write(tmp_path / "m.gguf"), pooling="mean")
    topics = LlamacoreEmbeddings(model=embeddings.model, pooling="mean", query_prompt_name="topic")
    vectors = [embeddings.embed_query("a"), *embeddings.embed_documents(["a"]), topics.embed_query("a")]
    np.testing.assert_array_equal(vectors, embeddings.model.embed(["q: a", "p: a", "t: a"], pooling="mean"))


def test_without_the_extra_the_error_names_it():
    program = "import sys; sys.modules['langchain_core'] = None; import llamacore.langchain"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "`langchain` extra" in done.stderr.splitlines()[-1]
