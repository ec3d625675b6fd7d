"""Whatever a conversation holds reaches the model, through any publisher's template."""

import copy
import json
import random
import re
from functools import cache
from typing import Annotated, Literal

import pydantic
import pytest
from vocabularies import DATA, bpe, outside, spm

from llamacore import Tokenizer

PUBLISHED = sorted(DATA.glob("templates/**/*.jinja"))
# Phi-4-mini's way: tools are a string in the system message.
TOOLS_IN_SYSTEM = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'system' and 'tools' in m %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}"
    "<|end|>{% endfor %}"
)


class Harbour(pydantic.BaseModel):
    berth: Annotated[int, pydantic.Field(description="Counted from the lighthouse")]
    side: Literal["larboard", "starboard"]


class Route(pydantic.BaseModel):
    waypoint: str
    onward: "Route | None" = None


def moor(at: Harbour, backups: list[Harbour], type: Literal["ketch", "yawl"], level: Literal[1, 2] = 2):
    """Tie up a boat."""


def sail(
    description: Annotated[str, pydantic.Field(description="For the logbook")], plan: Route | None = None
):
    """Leave the quay."""


@cache
def opened(file):
    return Tokenizer(spm(), chat_template=file.read_text(encoding="utf-8"))


def published(name):
    return opened(outside(f"templates/{name}.jinja"))


def said(*turns):
    return [dict(zip(("role", "content"), turn.split(" ", 1), strict=True)) for turn in turns]


def calling(*ids, arguments="{}", **message):
    calls = [
        {"id": id, "type": "function", "function": {"arguments": arguments, "name": "sail"}} for id in ids
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **message}


def random_conversation(rng):
    """Each text that must reach the model is a word such as w3x."""
    words = (f"w{number}x" for number in range(999))
    messages = []
    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"])
        if role != "calls":
            is_silent = role == "assistant" and rng.random() < 0.2
            messages.append({"role": role, "content": None if is_silent else next(words)})
            continue
        ids = [f"call_{next(words)[1:]}" for _ in range(rng.randint(1, 3))]
        turn = calling(*ids, content=rng.choice([None, "", next(words)]), reasoning=rng.choice([None, "Hm."]))
        for call in turn["tool_calls"]:
            call["function"]["arguments"] = rng.choice(["", "{cut", *[json.dumps({"to": next(words)})] * 3])
        rng.shuffle(ids)
        contents = (rng.choice([None, next(words), [{"type": "text", "text": next(words)}]]) for _ in ids)
        messages.append(turn)
        messages += [{"role": "tool", "tool_call_id": id, "content": next(contents)} for id in ids]
    return messages if messages[-1]["role"] == "tool" else [*messages, *said(f"user {next(words)}")]


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_no_text_of_a_conversation_or_a_tool_is_lost(file):
    rng, tokenizer = random.Random(0), opened(file)
    for _ in range(12):
        messages = random_conversation(rng)
        original = copy.deepcopy(messages)
        prompt = tokenizer.render(messages, tools=rng.choice([None, [sail]]))
        assert set(re.findall(r"w\d+x", prompt)) == set(re.findall(r"w\d+x", str(messages))), messages
        assert messages == original
    prompt = tokenizer.render(said("user Go"), tools=[moor, sail])
    words = "moor|Tie up|berth|lighthouse|larboard|backups|ketch|sail|quay|logbook|waypoint|onward"
    assert set(re.findall(words, prompt)) == set(words.split("|"))
    assert "#/$defs/Harbour" not in prompt


GEMMA = "<s><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n"


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        ("openai-gpt-oss-120b", ["system A", "developer B", "user C"], "# Instructions\n\nA\n\nB\n\n<|end|>"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", ["system A", "system B", "user C"], "A\n\nB<｜User｜>C"),
        ("google-gemma-2-2b-it", ["system A", "user B"], GEMMA.format("A\n\nB")),
        ("google-gemma-2-2b-it", ["user A", "user B"], GEMMA.format("A\n\nB")),
        ("Qwen3.5-4B", ["user A", "assistant B", "system C", "user D"], "<|im_start|>user\nC\n\nD<|im_end|>"),
        ("Qwen-Qwen3-0.6B", ["user A", "user B"], "user\nA<|im_end|>\n<|im_start|>user\nB<|im_end|>"),
        ("Qwen-Qwen3-0.6B", ["developer A", "user B"], "<|im_start|>system\nA<|im_end|>"),
    ],
)
def test_messages_are_merged_only_where_the_template_needs_it(name, turns, expected):
    assert expected in published(name).render(said(*turns))


def test_foreign_call_ids_become_mistral_s():
    history = [*said("user Go"), calling("call_a", "toolu_b", arguments="")]
    history += [{"role": "tool", "tool_call_id": id, "content": id and None} for id in ("toolu_b", "call_a")]
    prompt = published("mistralai-Mistral-Nemo-Instruct-2407").render(history)
    calls = json.loads(re.search(r"\[TOOL_CALLS\](.*)</s>", prompt)[1])
    assert [list(call.values())[:2] for call in calls] == [["sail", {}]] * 2
    assert re.findall(r'"call_id": "(\w{9})"', prompt) == [call["id"] for call in calls]
    assert calls[0]["id"] != calls[1]["id"]


def test_two_calls_take_turns_with_their_results_where_a_message_holds_one():
    results = [{"role": "tool", "tool_call_id": id, "content": f"done {id}"} for id in "ba"]
    prompt = published("meta-llama-Llama-3.2-3B-Instruct").render(
        [*said("user Go"), calling(*"ab"), *results]
    )
    call = '{"name": "sail", "parameters": {}}'
    assert re.findall(r'\{"name.*?\}\}|done \w', prompt) == [call, "done a", call, "done b"]


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning": "Hm."},
        {"thinking": "Hm."},
        {"reasoning_content": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}]},
    ],
)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nHm.\n</think>"),
        ("openai-gpt-oss-120b", "analysis<|message|>Hm.<|end|>"),
        ("more/mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK][TOOL_CALLS]"),
    ],
)
def test_reasoning_is_replayed_wherever_a_client_keeps_it(name, expected, thought):
    assert expected in published(name).render([*said("user Go"), calling("a", **thought), *said("tool 1")])


def test_a_missing_content_is_not_printed_as_none():
    prompt = published("more/GLM-4.7-Flash").render([*said("user Go"), calling("a"), *said("tool 1")])
    assert "</think><tool_call>sail" in prompt


def test_tools_go_where_the_template_reads_them():
    prompt = Tokenizer(spm(), chat_template=TOOLS_IN_SYSTEM).render(said("user Go"), tools=[sail])
    assert json.loads(re.search(r"<\|tool\|>(.*)<\|/tool\|>", prompt)[1])[0]["name"] == "sail"
    assert prompt.count("Leave the quay") == prompt.count("<tool_call>") == 1


def test_a_form_of_call_that_the_template_explains_is_not_explained_again():
    form = '<tool_call>\n{"name": ...}'
    tokenizer = Tokenizer(spm(), chat_template=TOOLS_IN_SYSTEM + form)
    assert tokenizer.render(said("user Go"), tools=[sail]).count("<tool_call>") == 1


def test_tools_that_a_template_leaves_out_come_with_its_own_form_of_call():
    prompt = published("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B").render(said("user Go"), tools=[sail])
    assert "form:\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n" in prompt
    assert "<｜tool▁calls▁end｜>\n\nGo" in prompt


def test_only_the_arguments_that_a_template_would_hide_are_described_again():
    prompt = published("google-gemma-4-31B-it").render(said("user Go"), tools=[moor])
    assert re.findall(r"The argument (\w+) has", prompt) == ["type", "level"]
    assert "at:{properties:{berth:{" in prompt


def test_references_that_would_multiply_are_left_as_they_are():
    twice = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 9} for i in range(40)} | {"40": {}}
    tool = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": twice}}
    assert json.dumps(twice) in Tokenizer(spm()).render(said("user Go"), tools=[tool])


def test_a_text_that_cannot_reach_the_model_is_an_error():
    tokenizer = Tokenizer(spm(), chat_template="{{ messages[-1].content }}")
    assert tokenizer.render(said("system A", "user B")) == "A\n\nB"
    with pytest.raises(ValueError, match=r"leaves out messages\[0\]"):
        tokenizer.render(said("user A", "assistant B", "user C"))


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("<start_of_turn> <end_of_turn>", GEMMA[3:].format("A\n\nB")),
        (
            "<|start_header_id|> <|end_header_id|> <|eot_id|>",
            "<|start_header_id|>system<|end_header_id|>\n\nA<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nB<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ("[INST] [/INST]", "[INST]A\n\nB[/INST]"),
        (
            "<|start_header_id|> <|im_start|>",
            "<|im_start|>system\nA<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_file_without_a_template_gets_the_format_of_its_turn_marks(marks, expected):
    assert Tokenizer(bpe(control=marks.split())).render(said("system A", "user B")) == expected


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("google-gemma-2-2b-it", "<start_of_turn> <end_of_turn>"),
        ("microsoft-Phi-3.5-mini-instruct", "<|user|> <|assistant|> <|end|>"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[INST] [/INST]"),
    ],
)
def test_such_a_format_is_the_publisher_s(name, marks):
    turns = said("user A", "assistant B", "user C")
    assert Tokenizer(bpe(control=marks.split())).render(turns) == published(name).render(turns).removeprefix(
        "<s>"
    )


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_a_continued_message_ends_the_prompt(file):
    tokenizer = opened(file)
    turns = said("system Be brief", "user It is", "assistant It is ")
    prompt = tokenizer.render(turns, continue_final_message=True)
    assert (prompt.endswith("It is "), prompt.count("It is"), "Be brief" in prompt) == (True, 2, True)
