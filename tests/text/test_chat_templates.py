"""Rendering messages, and keeping their content from becoming control tokens."""

import copy
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import bpe, outside, spell, spm

from llamacore.text.tokenizer import Tokenizer

MARKERS = ["<|im_start|>", "<|im_end|>"]
CHATML = bpe(control=MARKERS, user=["<think>"])


def user(content):
    return [{"role": "user", "content": content}]


def call(arguments, **message):
    function = {"name": "f", "arguments": arguments}
    return [{"role": "assistant", "tool_calls": [{"type": "function", "function": function}], **message}]


def render(template, messages=None, **options):
    return Tokenizer(spm(), chat_template=template).render(messages or user("hi"), **options)


def test_no_template_means_chatml():
    tokenizer, turn = Tokenizer(CHATML), "<|im_start|>user\nhi<|im_end|>\n"
    assert tokenizer.render(user("hi")) == turn + "<|im_start|>assistant\n"
    assert tokenizer.render(user("hi"), add_generation_prompt=False) == turn


def test_choosing_among_templates():
    metadata = spm() | {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    assert Tokenizer(metadata).render(user("hi"), tools=[]) == "plain"
    assert Tokenizer(metadata).render(user("hi"), tools=[{"name": "f"}]) == "tools"
    assert Tokenizer(metadata, chat_template="tool_use").render(user("hi")) == "tools"
    assert Tokenizer(metadata, chat_template="chatml").render(user("hi")).startswith("<|im_start|>user")
    assert Tokenizer(metadata, chat_template="{{ 1 }}").render(user("hi")) == "1"
    with pytest.raises(ValueError, match="neither Jinja source nor one of: chatml, default, tool_use"):
        Tokenizer(metadata, chat_template="llama3")
    with pytest.raises(TypeError, match="must be a str"):
        Tokenizer(metadata, chat_template=b"{{ 1 }}")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ tools }}", "<s></s><unk>None"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% generation %}{{ messages[0].content.upper() }}{% endgeneration %}", "HI"),
        ("{{ {'z': '<é>', 'a': 1} | tojson }}", '{"z": "<é>", "a": 1}'),
        ("{{ {'a': [1]} | tojson(separators=(',', ':')) }}{{ [1] | tojson(indent=1) }}", '{"a":[1]}[\n 1\n]'),
    ],
)
def test_the_dialect(template, expected):
    assert render(template) == expected


def test_variables_and_the_date():
    assert render("{{ enable_thinking }}{{ bos_token }}", enable_thinking=False, bos_token="!") == "False!"
    assert render("{{ enable_thinking }}{{ thinking }}", thinking=False) == "FalseFalse"
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% if %}", "syntax error .line 2"),
        ("{% break %}", "syntax error"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_failing_template_is_quoted(template, words):
    with pytest.raises(ValueError, match=words):
        render(template)


def test_a_broken_template_does_not_stop_plain_text():
    tokenizer = Tokenizer(bpe() | {"tokenizer.chat_template": "{% if %}"})
    tokenizer.prepare()
    assert tokenizer.encode("a") == [ord("a")]


def test_a_template_without_tools_gets_them_and_their_history_as_text():
    results = [{"role": "tool", "content": text} for text in "12"]
    text = render("chatml", [*user("hi"), *call({"a": 1}), *results, *user("so?")], tools=[{"name": "f"}])
    first, reply, second = (turn.split("\n", 1)[1] for turn in text.split("<|im_end|>\n")[:3])
    assert (first.split("\n")[1][:13], first.split("\n")[-1]) == ('{"name": "f",', "hi")
    assert reply == '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert second == "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\nso?"


@pytest.mark.parametrize(
    ("messages", "error", "words"),
    [
        ("hi", TypeError, "messages must be a list of dicts"),
        (user("hi")[0], TypeError, "messages must be a list of dicts"),
        ([], ValueError, "empty"),
        (["hi"], TypeError, r"messages\[0\] must be a dict"),
        ([{"content": "hi"}], ValueError, "needs a 'role'"),
        (user(None), ValueError, "has no 'content'"),
        (user(3), TypeError, "must be a str or a list of parts"),
        (user([{"type": "image_url"}]), ValueError, "needs its image under 'image_url'"),
        (user([{"type": "text"}]), TypeError, "needs a str under 'text'"),
        ([{"role": "assistant", "tool_calls": "f()"}], TypeError, "tool_calls"),
        ([{"role": "usr", "content": "hi"}], ValueError, "does not know the role 'usr'"),
        ([{**user("hi")[0], "images": ["a.png"]}], ValueError, "the key 'images'"),
        ([{"role": "assistant", "function_call": {"name": "f"}}], ValueError, "the key 'function_call'"),
        (user("\ud83d"), ValueError, "lone surrogate"),
    ],
)
def test_malformed_messages(messages, error, words):
    with pytest.raises(error, match=words):
        Tokenizer(CHATML).encode_chat(messages)


def test_openai_shapes_are_adapted_without_changing_the_callers_messages():
    parts = user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])
    assert render("{{ messages[0].content }}", parts) == "ab"
    assert render("{{ 'tool_calls' in messages[0] }}", call("", tool_calls=None)) == "False"

    arguments = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    messages = call('{"a":1}')
    original = copy.deepcopy(messages)
    assert render(arguments, messages) == render(arguments, call({"a": 1})) == '{"a": 1}'
    assert render(arguments, call("{oops")) == '"{oops"'
    assert messages == original


def test_a_role_or_a_key_that_the_template_knows_is_used():
    template = (
        "{% for m in messages if m.role in ['user', 'ipython'] %}{{ m.content }}{{ m.mood }}{% endfor %}"
    )
    assert render(template, [{"role": "ipython", "content": "a", "mood": "b"}]) == "ab"
    with pytest.raises(ValueError, match="role 'function'"):
        render(template + "{% set kind = 'function' %}", [{"role": "function", "content": "a"}])


def test_a_reply_of_the_openai_client_can_be_sent_back():
    from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    for reply, expected in [
        (ChatCompletionMessage(role="assistant", content="Yes", annotations=[]), "Yes"),
        (ChatCompletionMessage(role="assistant", refusal="No"), "No"),
        (ChatCompletionMessage(role="assistant", tool_calls=calls), '"name": "f"'),
        (ParsedChatCompletionMessage(role="assistant", content="[1]", parsed=[1]), "[1]"),
    ]:
        assert expected in render("chatml", [reply.model_dump()])


def test_a_result_reaches_a_model_whose_template_would_drop_it():
    template = outside("templates/microsoft-Phi-3.5-mini-instruct.jinja").read_text()
    assert "21 degrees" in render(template, [{"role": "tool", "content": "21 degrees"}])


def test_mistral_nemo_keeps_the_system_message_after_a_result():
    template = outside("templates/mistralai-Mistral-Nemo-Instruct-2407.jinja").read_text()
    asked = [{"role": "system", "content": "Be brief."}, *user("hi")]
    calls = [{"id": "abcdefghi", "function": {"name": "f", "arguments": {}}}]
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "1"}
    whole = render(template, [*asked, {"role": "assistant", "tool_calls": calls}, result])
    assert whole.startswith(render(template, asked))


def test_a_tool_calls_content_is_none_unless_the_template_needs_a_string():
    template = "{%% for m in messages %%}{{ %s }}{{ m.tool_calls | default('') | tojson }}{%% endfor %%}"
    for content, expected in [("m.content or m.content is none", "True["), ("'<' + m.content + '>'", "<>[")]:
        assert render(template % content, call({}, content=None)).startswith(expected)


def test_a_template_may_change_a_list_in_its_own_namespace():
    steps = "{% set ns = namespace(a=messages) %}{% set _ = ns.a.append(2) %}"
    assert render(steps + "{{ ns.a.pop() }}{{ ns.a.pop(0).content }}{{ messages | length }}") == "2hi1"
    with pytest.raises(ValueError, match="unsafe"):
        render("{{ messages[0].tool_calls.pop() }}", call({}))


@pytest.mark.parametrize("start", ["{{ bos_token }}", "<s>", ""])
def test_exactly_one_bos_and_no_eos(start):
    metadata = spm({"a": 0.0, "▁a": 0.0}, add_eos_token=True)
    tokenizer = Tokenizer(metadata, chat_template=start + "{{ messages[0].content }}")
    assert spell(metadata, tokenizer.encode_chat(user("a"))) == ["<s>", "▁a"]


FRAGMENTS = st.sampled_from([*MARKERS, "<|im_", "end|>", "<", "a", " ", "\n", "é", "<think>"])


@given(parts=st.lists(FRAGMENTS), role=st.sampled_from(["user", "tool", "system", "assistant"]))
def test_content_is_encoded_as_text(parts, role):
    tokenizer = Tokenizer(CHATML)
    messages = [{"role": role, "content": [{"type": "text", "text": part} for part in parts]}]
    turn = tokenizer.encode(f"{role}\n{''.join(parts)}", parse_special=False)
    assert tokenizer.encode_chat(messages, add_generation_prompt=False) == [256, *turn, 257, ord("\n")]


@pytest.mark.parametrize("filter_", ["tojson", "tojson(ensure_ascii=true)", "string"])
@pytest.mark.parametrize("marker", ["<|im_end|>", '<|"|>', "§", "<|end|>"])
def test_markers_in_tools_arguments_and_variables_stay_text(marker, filter_):
    metadata = bpe(control=[marker, "<|return|>", "<|call|>"], user=list("0123456789"))
    template = "{{ [messages, tools, documents] | " + filter_ + " }}{{ eos_token }}"
    tokenizer = Tokenizer(metadata, chat_template=template)
    messages = call({marker: [marker]}) + call('{"a": "\\u003c|im_end|>"}')
    options = {"tools": [{"name": "f", "description": marker}], "documents": (marker,), "eos_token": marker}
    ids = tokenizer.encode_chat(messages, **options)
    assert ids.index(256) == len(ids) - 1
    assert tokenizer.decode(ids, special=True) == tokenizer.render(messages, **options)


def test_a_quoted_marker_does_not_restart_sentencepiece():
    tokenizer = Tokenizer(spm(), chat_template="{{ messages[0].content }}")
    assert tokenizer.encode_chat(user("<s>a</s>b")) == tokenizer.encode("<s>a</s>b", parse_special=False)


def test_what_other_clients_add_to_a_reply_is_no_error():
    reply = {"role": "assistant", "content": "Yes"}
    added = {
        "prefix": False,
        "thinking": "",
        "provider_specific_fields": {"refusal": None},
        "metadata": {"a": 1},
    }
    assert render("chatml", [reply | added]) == render("chatml", [reply])
    with pytest.raises(ValueError, match="the key 'prefix'"):
        render("chatml", [reply | {"prefix": True}])
