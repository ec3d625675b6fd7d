"""Each route through the official client, against the library."""

import asyncio
import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from gguf import GGUFValue, GGUFValueType
from loopback import CHAT, HELLO, SHIFTS, TEXT, forced, serving
from openai.pagination import SyncPage
from tiny_model import TinyModel

from llamacore import Model
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's completions

MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ASK = {"model": "any", "messages": HELLO}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
TEXTS = ["A cat purrs.", "", "A dog barks. " * 50, "Tea is hot. " * 60, "It rains. " * 60, "naïve 🦙"]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, alias="org/tiny") as peer:
        yield peer


@pytest.fixture(scope="module")
def real(smol):
    with serving(smol) as peer:
        yield peer


@pytest.fixture(scope="module")
def embedder():
    with Model(MINILM) as model, serving(model) as peer:
        yield model, peer


@pytest.fixture(scope="module")
def ranker():
    with Model(CROSS_ENCODER) as model, serving(model) as peer:
        yield model, peer


@pytest.fixture(params=[openai.OpenAI, openai.AsyncOpenAI])
def use(request):
    """`use(peer, call)` gives `call(client)`, with a stream or a page as a list."""

    async def later(peer, call):
        async with peer.client(request.param) as client:
            result = await call(client)
            return [item async for item in result] if hasattr(result, "__aiter__") else result

    def now(peer, call):
        with peer.client() as client:
            result = call(client)
            return list(result) if isinstance(result, openai.Stream | SyncPage) else result

    return now if request.param is openai.OpenAI else lambda peer, call: asyncio.run(later(peer, call))


def parts(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk.choices if choice.index == index]


def test_chat_gives_the_library_s_replies(use, real, smol):
    fields = {"seed": 5, "n": 2, "max_completion_tokens": 8, "temperature": 1.5}
    expected = [smol.generate(HELLO, seed=seed, max_tokens=8, temperature=1.5) for seed in (5, 6)]
    whole = use(real, lambda client: client.chat.completions.create(**ASK, **fields))
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = use(real, lambda client: client.chat.completions.create(**ASK, **fields, **streaming))
    type(whole).model_validate(whole.to_dict())
    assert len({type(chunk).model_validate(chunk.to_dict()).id for chunk in chunks}) == 1
    for index, result in enumerate(expected):
        choice, pieces = whole.choices[index], parts(chunks, index)
        assert (choice.message.content, choice.finish_reason) == (result.text, result.finish_reason)
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in pieces) == result.text
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [result.finish_reason]
    assert [chunk for chunk in chunks if chunk.usage or not chunk.choices] == chunks[-1:]
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == expected[0].usage.prompt_tokens
        assert usage.completion_tokens == sum(len(result.tokens) for result in expected)
        assert usage.prompt_tokens_details.cached_tokens == 0  # the prompt is shorter than a page


@pytest.mark.parametrize("prompt", ["ab", [97, 98], ["ab", "cd"], [[97, 98], [99, 100]]])
def test_completions_take_each_kind_of_prompt(use, server, tiny, prompt):
    fields = {"model": "any", "prompt": prompt, "seed": 1, "n": 2, "echo": True}
    texts = ["ab"] if prompt in ("ab", [97, 98]) else ["ab", "cd"]
    prompts = [prompt] if len(texts) == 1 else prompt
    expected = [
        text + tiny.generate(each, seed=seed, max_tokens=16).text
        for text, each in zip(texts, prompts, strict=True)
        for seed in (1, 2)
    ]
    whole = use(server, lambda client: client.completions.create(**fields))
    chunks = use(server, lambda client: client.completions.create(**fields, stream=True))
    assert [choice.text for choice in type(whole).model_validate(whole.to_dict()).choices] == expected
    assert ["".join(part.text for part in parts(chunks, i)) for i in range(len(expected))] == expected


def test_models_health_and_tokens(use, server, tiny):
    [card] = use(server, lambda client: client.models.list())
    assert (card.id, card.max_model_len) == ("org/tiny", 512)
    assert use(server, lambda client: client.models.retrieve("org/tiny")).to_dict() == card.to_dict()
    with pytest.raises(openai.NotFoundError, match="only 'org/tiny'"):
        use(server, lambda client: client.models.retrieve("other"))
    assert use(server, lambda client: client.get(f"{server.url}/health", cast_to=object)) == {"status": "ok"}
    assert "llamacore_queue 0" in use(server, lambda client: client.get(f"{server.url}/metrics", cast_to=str))

    def post(path, **body):
        return use(server, lambda client: client.post(server.url + path, body=body, cast_to=object))

    assert post("/tokenize", content="aé<|im_end|>") == {"tokens": [97, 195, 169, 258]}
    assert len(post("/tokenize", content="<|im_end|>", parse_special=False)["tokens"]) == 10
    pieces = post("/tokenize", content="aé", with_pieces=True)["tokens"]
    assert pieces == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]
    assert post("/detokenize", tokens=[97, 195, 169, 258]) == {"content": "aé<|im_end|>"}
    assert post("/detokenize", tokens=[97, 258], special=False) == {"content": "a"}


def test_embeddings_equal_the_library_s(use, embedder):
    model, peer = embedder
    for extra in ({}, {"encoding_format": "float", "dimensions": 384}):
        answer = use(
            peer, lambda client, extra=extra: client.embeddings.create(model="m", input=TEXTS, **extra)
        )
        assert np.array_equal(np.float32([item.embedding for item in answer.data]), model.embed(TEXTS))
        assert answer.usage.total_tokens == sum(map(len, model.tokenizer.encode_documents(TEXTS)))
    [one] = use(peer, lambda client: client.embeddings.create(model="m", input=TEXTS[0])).data
    assert one.embedding == answer.data[0].embedding
    [short] = use(peer, lambda client: client.embeddings.create(model="m", input=TEXTS[0], dimensions=8)).data
    assert np.allclose(short.embedding, one.embedding[:8] / np.linalg.norm(one.embedding[:8]), atol=1e-6)


def test_rerank_orders_the_library_s_scores(use, ranker):
    model, peer = ranker
    documents = ["A dog barks.", "A cat purrs.", "Tea is hot."]
    body = {"query": "Who purrs?", "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 2}
    answer = use(peer, lambda c: c.post("/rerank", body=body | {"return_documents": True}, cast_to=object))
    scores = model.rerank("Who purrs?", documents).tolist()
    assert answer["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": documents[index]}}
        for index in (1, 0)
    ]


def test_a_text_that_is_too_long_needs_truncate(embedder, ranker):
    texts = ["short", "tea " * 600]
    for peer, path, body, name in (
        (embedder[1], "/v1/embeddings", {"input": texts}, "input"),
        (ranker[1], "/v1/rerank", {"query": "q", "documents": texts}, "documents"),
    ):
        error = peer.ask(path, body).error(400)
        assert (error["code"], error["message"].split()[0]) == ("context_length_exceeded", f"{name}[1]")
        assert peer.ask(path, body | {"truncate": True}).status == 200


def test_a_model_of_the_wrong_kind_is_refused_without_its_path(server, embedder, tiny):
    for peer, path, body, cause in (
        (embedder[1], CHAT, ASK, "cannot generate"),
        (embedder[1], "/v1/embeddings", {"input": "a", "prompt_name": "b"}, "no prompt named"),
        (server, "/v1/rerank", {"query": "a", "documents": ["b"]}, "org/tiny has no ranking head"),
        (server, "/v1/embeddings", {"input": "a"}, "org/tiny does not say how to pool"),
    ):
        message = peer.ask(path, body).error(400)["message"]
        assert cause in message
        assert ".gguf" not in message
    [item] = server.ask("/v1/embeddings", {"input": "a", "pooling": "last", "normalize": False}).json["data"]
    assert item["embedding"] == tiny.embed(["a"], pooling="last", normalize=False)[0].tolist()


def test_chat_logprobs(use, server, tiny):
    fields = {"seed": 3, "max_tokens": 20, "logprobs": True, "top_logprobs": 3}
    expected = tiny.generate(HELLO, seed=3, max_tokens=20, logprobs=3).logprobs
    whole = use(server, lambda client: client.chat.completions.create(**ASK, **fields)).choices[0].logprobs
    chunks = use(server, lambda client: client.chat.completions.create(**ASK, **fields, stream=True))
    assert [e for part in parts(chunks) if part.logprobs for e in part.logprobs.content] == whole.content
    for entry, token in zip(whole.content, expected, strict=True):
        assert (bytes(entry.bytes), entry.logprob) == (
            tiny.tokenizer.piece(token.id, special=True),
            token.logprob,
        )
        assert [each.logprob for each in entry.top_logprobs] == list(token.alternatives.values())


def test_text_logprobs(use, real, smol):
    fields = {"model": "any", "prompt": "Café, tea,", "temperature": 0, "max_tokens": 5, "logprobs": 2}
    expected = smol.generate(fields["prompt"], temperature=0, max_tokens=5, logprobs=2)
    whole = use(real, lambda client: client.completions.create(**fields)).choices[0].logprobs
    chunks = use(real, lambda client: client.completions.create(**fields, stream=True))
    assert "".join(whole.tokens) == expected.text
    assert whole.token_logprobs == [token.logprob for token in expected.logprobs]
    assert [list(best.values()) for best in whole.top_logprobs] == [
        list(token.alternatives.values()) for token in expected.logprobs
    ]
    assert whole.text_offset == [10 + len("".join(whole.tokens[:i])) for i in range(5)]
    for name, values in whole.to_dict().items():
        assert [value for part in parts(chunks) for value in getattr(part.logprobs, name)] == values


@pytest.mark.parametrize(
    "fields",
    [
        {"repeat_penalty": 3},
        {"repeat_penalty": 3, "repeat_last_n": 2},
        {"presence_penalty": 2},
        {"frequency_penalty": -1.5},
        {"dry_multiplier": 5, "dry_base": 2, "dry_allowed_length": 0, "dry_penalty_last_n": -1},
        {"dry_multiplier": 5, "dry_allowed_length": 1, "dry_sequence_breakers": ["q"]},
        {"logit_bias": {65: 5}},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.6},
        {"typical_p": 0.3},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_each_penalty_and_filter_acts_as_in_the_library(server, tiny, fields):
    common = {"seed": 1, "temperature": 0.3, "max_tokens": 200, "ignore_eos": True}
    for path, name, prompt in ((TEXT, "prompt", "abcabc"), (CHAT, "messages", HELLO)):
        [choice] = server.ask(path, {name: prompt} | common | fields).json["choices"]
        text = choice.get("message", {"content": choice.get("text")})["content"]
        assert text == tiny.generate(prompt, **common, **fields).text != tiny.generate(prompt, **common).text


def test_a_reply_ends_at_a_full_context_unless_the_server_shifts(server, tiny):
    body = {"prompt": "a" * 500, "max_tokens": 40, "ignore_eos": True}
    with serving(tiny, defaults=SHIFTS) as shifting:
        stopped, shifted = (peer.ask(TEXT, body).json for peer in (server, shifting))
    assert stopped["choices"][0]["finish_reason"] == "length"
    assert (stopped["usage"]["total_tokens"], stopped["usage"]["dropped_tokens"]) == (512, 0)
    expected = tiny.generate(body["prompt"], max_tokens=40, ignore_eos=True, overflow="shift").usage
    assert shifted["usage"]["completion_tokens"] == 40
    assert shifted["usage"]["dropped_tokens"] == expected.dropped_tokens > 0


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_cached_tokens_does_not_spell_out_another_client_s_secret(server, path):
    def cached(pin, **fields):
        text = f"{path[:8]} {'la ' * 15}My PIN is {pin}"
        body = {"prompt": text} if path == TEXT else {"messages": [{"role": "user", "content": text}]}
        usage = server.ask(path, body | fields | {"max_tokens": 1}).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached(4821)
    [count] = {cached(pin) for pin in (9999, 4999, 4899, 4829)}
    assert count == 64
    assert [cached(4821, cache_salt=salt) for salt in "aba"] == [0, 0, 64]
    assert [cached(4821, cache_prompt=False) for _ in range(2)] == [0, 0]


def test_llama_cpp_s_spellings(server, tiny):
    best = tiny.generate("a", temperature=0, max_tokens=1).tokens[0]
    body = {
        "prompt": "a",
        "temperature": 0,
        "n_predict": 9,
        "seed": -1,
        "top_k": -1,
        "logit_bias": [[best, False]],
    }
    expected = tiny.generate("a", temperature=0, max_tokens=9, logit_bias={best: -np.inf})
    assert server.ask(TEXT, body).json["choices"][0]["text"] == expected.text


def test_stop_strings_content_parts_and_the_developer_role(server, tiny):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]},
    ]
    body = {"messages": messages, "stop": ["END", "x"], **forced("🦙\u2028é ENDs")}
    answer = server.ask(CHAT, body).json
    assert answer["choices"][0]["message"]["content"] == "🦙\u2028é "
    plain = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert answer["usage"]["prompt_tokens"] == len(tiny.tokenizer.encode_chat(plain))
    *events, last = server.ask(CHAT, body | {"stream": True}).events
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == "🦙\u2028é "
    assert (events[-1]["choices"][0]["finish_reason"], last) == ("stop", "[DONE]")


def test_the_client_parses_a_pydantic_class(use, real):
    class Verdict(pydantic.BaseModel):
        good: bool

    answer = use(real, lambda client: client.chat.completions.parse(**ASK, response_format=Verdict, seed=1))
    assert isinstance(answer.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "schema"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 100}}, {"type": "object"}),
        ({"response_format": {"type": "json_object", "schema": CITY}}, CITY),
        ({"json_schema": CITY}, CITY),
        ({"regex": "[1-9][0-9]{2}"}, {"type": "integer", "minimum": 100, "maximum": 999}),
    ],
)
def test_constraints(server, fields, schema):
    for choice in server.ask(CHAT, ASK | {"n": 3, "seed": 1} | fields).json["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_two_tool_calls_whole_and_streamed_and_their_results(use, real):
    calls = [("weather", {"city": "Oslo"}), ("time", {"city": "Lima"})]
    markup = "\n".join(
        f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls
    )
    fields = ASK | {"tools": TOOLS, "extra_body": forced(f"Let me see.\n{markup}")}
    [choice] = use(real, lambda client: client.chat.completions.create(**fields)).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in use(real, lambda client: client.chat.completions.create(**fields, stream=True)):
        state.handle_chunk(chunk)
    for each in (choice, *state.get_final_completion().choices):
        made = each.message.tool_calls
        assert (each.finish_reason, each.message.content.strip()) == ("tool_calls", "Let me see.")
        assert [(call.function.name, json.loads(call.function.arguments)) for call in made] == calls
        assert len({call.id for call in made}) == 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in choice.message.tool_calls
    ]
    again = {"messages": [*HELLO, choice.message.model_dump(), *results], "tools": TOOLS, **forced("Done.")}
    assert real.ask(CHAT, again).json["choices"][0]["message"]["content"] == "Done."


@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", ("weather", "time")), ({"type": "function", "function": {"name": "time"}}, ("time",))],
)
def test_tool_choice_is_enforced(real, choice, names):
    body = ASK | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 1}
    message = real.ask(CHAT, body).json["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert message["content"] is None
    assert call["function"]["name"] in names
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


def test_reasoning_comes_apart_and_variables_reach_the_template(tiny_file):
    template = "{{ reasoning_effort }}{{ mood }}{% if enable_thinking is false %}<think></think>{% endif %}>"
    with serving(Model(tiny_file, chat_template=template)) as peer:
        body = ASK | forced("<think>Hm.</think>Yes.")
        message = peer.ask(CHAT, body).json["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")
        deltas = [
            event["choices"][0]["delta"] for event in peer.ask(CHAT, body | {"stream": True}).events[:-1]
        ]
        for key in ("reasoning_content", "content"):
            assert "".join(delta.get(key, "") for delta in deltas) == message[key]

        def length(**fields):
            return peer.ask(CHAT, ASK | fields | {"max_tokens": 1}).json["usage"]["prompt_tokens"]

        assert length(reasoning_effort="high", chat_template_kwargs={"mood": "ok"}) == length() + 6
        assert length(chat_template_kwargs={"enable_thinking": False}) == length() + 15
        assert length(reasoning_effort="none") == length() + 15


def test_the_stored_prompt_counts_in_usage_and_in_the_length(tiny_file, tmp_path):
    keys, tensors = read_model(tiny_file)
    stored = {"prompt_names": ["query", "text"], "prompts": ["ask: ", "t:"], "default_prompt_name": "text"}
    keys |= {f"llamacore.embedding.{k}": GGUFValue(v, GGUFValueType.get_type(v)) for k, v in stored.items()}
    write_gguf(tmp_path / "m.gguf", keys, tensors)
    with Model(tmp_path / "m.gguf", context_size=16) as model, serving(model) as peer:
        body = {"input": ["abc", "d"], "pooling": "last"}
        for name, tokens in ((None, 8), ("query", 14), ("", 4)):
            usage = peer.ask("/v1/embeddings", body | {"prompt_name": name}).json["usage"]
            assert usage == {"prompt_tokens": tokens, "total_tokens": tokens}
        assert (
            "input[1]" in peer.ask("/v1/embeddings", body | {"input": ["a", "a" * 15]}).error(400)["message"]
        )


def test_a_chat_s_last_message_is_continued(server, tiny):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    expected = tiny.generate(begun, continue_final_message=True, max_tokens=9, seed=1)
    for more in ({}, {"add_generation_prompt": False}):
        fields = {"messages": begun, "continue_final_message": True, "max_tokens": 9, "seed": 1}
        answer = server.ask(CHAT, fields | more).json
        assert answer["choices"][0]["message"]["content"] == expected.text
        assert answer["usage"]["prompt_tokens"] == len(tiny.tokenizer.encode_chat(HELLO)) + len("Well")


def test_a_completion_fills_in_the_middle(tmp_path):
    coder = TinyModel()
    coder.keys |= {f"tokenizer.ggml.fim_{name}_token_id": i for i, name in enumerate(("pre", "suf", "mid"))}
    with Model(coder.write(tmp_path / "m.gguf")) as model, serving(model) as peer:
        answer = peer.ask(TEXT, {"prompt": "a", "suffix": "b", "seed": 1, "max_tokens": 5}).json
        expected = model.generate([0, ord("a"), 1, ord("b"), 2], seed=1, max_tokens=5)
    assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == (expected.text, 5)


def test_a_reasoning_budget_is_a_field_and_a_default(tiny_file):
    thinks = "{% for m in messages %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    thinks += "{% endif %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
    fields = {"logit_bias": {"97": 99}, "max_tokens": 13}
    with (
        Model(tiny_file, chat_template=thinks) as model,
        serving(model, defaults={"reasoning_budget": 2}) as peer,
    ):
        for budget, length in ((None, 2), (3, 3), (-1, 13)):
            answer = peer.ask(CHAT, ASK | fields | {"reasoning_budget": budget}).json
            assert answer["choices"][0]["message"]["reasoning_content"] == "a" * length
        assert peer.ask(TEXT, fields | {"prompt": "a"}).json["choices"][0]["text"] == "a" * 13
