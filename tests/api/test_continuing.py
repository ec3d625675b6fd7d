"""Replies that continue a message or fill in a text, and calls that run."""

import asyncio
import dataclasses
import json
import pickle
from datetime import date
from functools import partial

import pydantic
import pytest
from schemas import forcing
from tiny_model import END, START, TinyModel, reciter
from vocabularies import bpe, spm

from llamacore import Context, ContextOverflowError, Model
from llamacore.runtime.request import CheckedRequest

ASK = [{"role": "user", "content": "Hi"}]
BEGUN = [*ASK, {"role": "assistant", "content": "Su"}]
THINKS = (
    "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content | trim }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def sure(tmp_path_factory):
    return Model(reciter("Sure.").write(tmp_path_factory.mktemp("continuing") / "reciter.gguf"))


def test_a_reply_continues_the_last_message(sure):
    context = Context(sure)
    assert context.generate(BEGUN, continue_final_message=True).text == "re."
    assert context.tokens == sure.tokenizer.encode_chat(ASK) + list(b"Sure.")
    assert sure.generate(BEGUN, continue_final_message=False).text == "Sure."


def test_a_chat_keeps_a_continued_message_as_one(sure):
    chat, turn = sure.chat(), [*ASK, {"role": "assistant", "content": "Sure."}]
    assert chat.send(BEGUN, continue_final_message=True).text == "re."
    assert chat.send("Hi", max_tokens=3).text == "Sur"
    chat.stream([], continue_final_message=True).close()
    assert chat.messages[-1]["content"] == "Sur"
    assert chat.send([], continue_final_message=True).text == "e."
    assert chat.messages == turn * 2


def test_a_chat_that_has_forgotten_turns_can_continue(sure):
    chat = Model(sure.path, context_size=100).chat(messages=BEGUN * 9)
    reply = chat.send([], continue_final_message=True)
    assert (reply.text, reply.usage.dropped_tokens > 0, len(chat.messages)) == ("re.", True, 18)


def test_reasoning_that_was_cut_short_goes_on(tiny_file):
    chat = Model(tiny_file, chat_template=THINKS).chat(
        messages=[*ASK, {"role": "assistant", "reasoning": "A"}]
    )
    reply = chat.send([], continue_final_message=True, grammar=forcing("B</think>C"))
    assert (reply.reasoning, reply.text) == ("B", "C")
    assert chat.messages[-1] == {"role": "assistant", "content": "C", "reasoning_content": "AB"}
    assert chat.send([], continue_final_message=True, regex=" D").text == " D"


def with_vocabulary(keys, path, **options):
    tiny = TinyModel()
    tiny.keys = {key: value for key, value in tiny.keys.items() if "tokenizer" not in key} | keys
    tiny.resize(len(keys["tokenizer.ggml.tokens"]))
    return Model(tiny.write(path / "m.gguf"), **options)


def test_a_continued_reply_keeps_its_first_space(tmp_path):
    model = with_vocabulary(spm({"▁a": 0.0}), tmp_path)
    options = {"logit_bias": {len(model.tokenizer) - 1: 99}, "max_tokens": 1}
    assert [model.generate(BEGUN, continue_final_message=each, **options).text for each in (False, True)] == [
        "a",
        " a",
    ]


QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.mark.parametrize(
    ("marks", "keys", "expected"),
    [
        (QWEN, {}, "<|fim_prefix|>a(<|fim_suffix|>)\n<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], {}, "[SUFFIX])\n[PREFIX]a("),
        (["<1>", "<2>", "<3>"], {"fim_pre": 259, "fim_suf": 261, "fim_mid": 260}, "<1>a(<3>)\n<2>"),
        (["<1>", "<2>", "<3>"], {"prefix": 259, "suffix": 260, "middle": 261}, "<1>a(<2>)\n<3>"),
    ],
)
def test_a_suffix_makes_a_prompt_for_the_middle(tmp_path, marks, keys, expected):
    ids = {f"{name}_token_id": token for name, token in (keys | {"bos": START, "eos": END}).items()}
    model = with_vocabulary(bpe(["ÿ ÿ"], control=["<s>", "</s>", *marks], **ids), tmp_path, context_size=64)
    context = Context(model)
    result = context.generate("a(", suffix=")\n", logit_bias={260: 99})
    assert (model.tokenizer.decode(context.tokens, special=True), result.finish_reason) == (expected, "stop")
    quoting = CheckedRequest(model._runtime, marks[0], {"suffix": marks[0]}).prompt
    assert quoting.count(259) == 1
    with pytest.raises(ContextOverflowError, match="holds 64"):
        model.generate("a" * 40, suffix="b" * 40)


def test_sentencepiece_puts_no_space_before_a_suffix(tmp_path):
    keys = spm({"▁a": 0.0, "a": -1.0, "▁": -2.0, "P": -1.0, "S": -1.0, "M": -1.0})
    tokens = keys["tokenizer.ggml.tokens"]
    keys |= {
        f"tokenizer.ggml.fim_{key}_token_id": tokens.index(key[0].upper()) for key in ("pre", "suf", "mid")
    }
    prompt = CheckedRequest(with_vocabulary(keys, tmp_path)._runtime, "a", {"suffix": "a"}).prompt
    assert [tokens[token] for token in prompt] == ["<s>", "P", "▁a", "S", "a", "M"]


CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        (ASK, {"continue_final_message": True}, ValueError, "needs an assistant's message"),
        ([*ASK, CALLING], {"continue_final_message": True}, ValueError, "without calls"),
        ("a", {"continue_final_message": True}, ValueError, "a list of messages"),
        (BEGUN, {"continue_final_message": "yes"}, TypeError, "True or False"),
        ("a", {"suffix": "b"}, ValueError, "no tokens for filling in the middle"),
        ("a", {"suffix": [1]}, TypeError, "must be a str"),
        (ASK, {"suffix": "b"}, ValueError, "needs a text"),
    ],
)
def test_wrong_options(tiny, prompt, options, error, words):
    with pytest.raises(error, match=words):
        tiny.stream(prompt, **options)


class Trip(pydantic.BaseModel):
    leaves: date


def plan(owner: str, trip: Trip, tags: set[str], nights: int = 2):
    return {"owner": owner, "weekday": trip.leaves.strftime("%a"), "tags": sorted(tags | {"z"}), "n": nights}


async def wait(seconds: float):
    await asyncio.sleep(seconds)
    return "done"


def call_of(tiny, tools, name, arguments, **options):
    source = Model(tiny.path, context_size=2000)
    text = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    options = {"grammar": forcing(text), "max_tokens": 400} | options
    reply = source.chat(tools=tools).send("Hi", **options)
    assert reply == source.generate(ASK, tools=iter(tools), seed=reply.seed, **options)
    return reply.tool_calls[0]


def test_a_call_runs_with_the_function_s_own_types(tiny):
    arguments = {"trip": {"leaves": "2024-02-29"}, "tags": ["a", "a"]}
    call = call_of(tiny, [wait, partial(plan, owner="Ann")], "plan", arguments)
    value = {"owner": "Ann", "weekday": "Thu", "tags": ["a", "z"], "n": 2}
    assert call.run() == asyncio.run(call.arun()) == call.result(value)
    assert call_of(tiny, [Trip], "Trip", arguments["trip"]).run()["content"] == '{"leaves": "2024-02-29"}'
    assert dataclasses.asdict(call) == vars(call)
    assert pickle.loads(pickle.dumps(call)) == call


def test_an_asynchronous_tool_is_awaited(tiny):
    call = call_of(tiny, [wait], "wait", {"seconds": 0})
    assert asyncio.run(call.arun())["content"] == "done"
    with pytest.raises(TypeError, match="arun"):
        call.run()


def test_a_call_that_cannot_run_says_why(tiny):
    with pytest.raises(pydantic.ValidationError, match="seconds"):
        call_of(tiny, [wait], "wait", {"seconds": "long"}).run()
    with pytest.raises(ValueError, match="cut short"):
        call_of(tiny, [wait], "wait", {"seconds": 12345678}, max_tokens=55).run()
    with pytest.raises(ValueError, match="given as a dict"):
        call_of(tiny, [{"name": "wait"}], "wait", {}).run()


def test_render_shows_what_generate_sends(tiny):
    messages = [
        {"role": "developer", "content": "Be brief."},
        *ASK,
        CALLING,
        {"role": "tool", "content": None},
    ]
    for turns, continues in ((messages, False), (messages + BEGUN, True)):
        options = {"tools": [plan, Trip, {"name": "f"}], "continue_final_message": continues}
        model = Model(tiny.path, context_size=4000)
        sent = CheckedRequest(model._runtime, turns, options).prompt
        assert model.tokenizer.decode(sent, special=True) == model.tokenizer.render(turns, **options)
