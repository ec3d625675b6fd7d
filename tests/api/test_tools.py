"""Tools and reasoning. Where a publisher's template is at hand, what it writes is what must be read."""

import json
import random
import re
from functools import cache, partial, update_wrapper
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from reply_templates import OWN
from schemas import FINISHING, accepts, forcing, random_object
from tiny_model import END, START, TinyModel
from vocabularies import bpe, outside

from llamacore import Model, Reasoning, Text, ToolCallDelta
from llamacore.runtime.request import CheckedRequest

ASK = [{"role": "user", "content": "Weather?"}]
MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>", "[ARGS]"]
MARKS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|channel|>", "<|message|>"]
MARKS += ["[THINK]", "[/THINK]", "<|calls|>", "<|/calls|>", "<|k|>"]
# For some of the templates in OWN, a call of weather(city="Rome") as a model may write it.
JSON = '{"name": "weather", "arguments": {"city": "Rome"}}'
FORMATS = {
    "object": f"<tool_call>\n{JSON}\n</tool_call>",
    "list": '<run>[{"args": {"city": "Rome"}, "tool": "weather"}]</run>',
    "header": '[TOOL_CALLS]weather[ARGS]{"city": "Rome"}',
    "bare": '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Rome"}}',
    "tags": "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function></tool_call>",
    "nested": '<invoke name="weather"><|k|><city>Rome<|k|></city></invoke>',
    "unescaped": '<|calls|>[weather(city="Rome")]<|/calls|>',
    "quoted": '<|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}',
}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
THINKS = TURNS + "{% if enable_thinking is false %}<think></think>{% elif open %}<think>\n{% endif %}"
AS_TOKENS = dict.fromkeys(range(259, 259 + len(MARKS)), 20)


class Place(pydantic.BaseModel):
    exact: bool
    spot: list[float]


def weather(city: Annotated[str, pydantic.Field(description="Its name")], unit: Literal["c", "f"] = "c"):
    """Get the weather."""


def book(days: int, note: str | None, place: Place, tags: list[str]):
    """Book a trip."""


TOOLS = [weather, book]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A random model with this template, whose marks are control tokens."""
    tiny = TinyModel()
    vocabulary = bpe(
        ["ÿ ÿ"], control=["<|im_start|>", "<|im_end|>", *MARKS], bos_token_id=START, eos_token_id=END
    )
    tiny.keys |= vocabulary | {"llama.context_length": 8192}
    tiny.resize(259 + len(MARKS))
    path = tiny.write(tmp_path_factory.mktemp("marks") / "m.gguf")
    return cache(lambda template: Model(path, chat_template=template))


def own(name):
    return OWN[name]


def published(name):
    return outside(f"templates/{name}.jinja").read_text(encoding="utf-8")


def forced(model, text, **options):
    """The result, once its events have been found to join to it."""
    options = {"grammar": forcing(text), "seed": 0, "max_tokens": 2000} | options
    stream = model.stream(ASK, **options)
    events, result = list(stream.events()), stream.result
    joined = {kind: "".join(e.text for e in events if type(e) is kind) for kind in (Text, Reasoning)}
    assert (joined[Text], joined[Reasoning]) == (result.text, result.reasoning or "")
    for index, call in enumerate(result.tool_calls):
        first, *rest = (e for e in events if type(e) is ToolCallDelta and e.index == index)
        assert (first.id, first.name, "".join(e.arguments for e in rest)) == (
            call.id,
            call.name,
            call.arguments_json,
        )
    assert result == model.generate(ASK, **options)
    return result


def named(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def allows(model, text, **options):
    matcher = CheckedRequest(model._runtime, ASK, options).matcher
    return accepts(matcher, text.encode(), END)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_and_any_cut_leaves_no_markup(load, name):
    model, text = load(own(name)), FORMATS[name]
    for bias in (dict.fromkeys(AS_TOKENS, -20), AS_TOKENS):  # its marks spelled out, and as tokens
        whole = forced(model, text, tools=TOOLS, logit_bias=bias)
        assert (whole.text, whole.reasoning, whole.finish_reason) == ("", None, "tool_calls")
        assert named(whole) == [("weather", {"city": "Rome"})]
    assert allows(model, text, tools=TOOLS)
    assert not allows(model, text.replace("city", "town"), tools=TOOLS)
    for limit in range(text.index(">") + 1 if name in ("list", "nested") else 2, len(whole.tokens), 3):
        cut = forced(model, text, tools=TOOLS, max_tokens=limit, logit_bias=AS_TOKENS)
        assert (cut.finish_reason, cut.text == "" or name == "bare") == ("length", True)
        assert all(call.arguments in (None, {"city": "Rome"}) for call in cut.tool_calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_chat_sends_a_call_back_with_its_result(load, name):
    model = load(own(name))
    chat = model.chat(tools=TOOLS)
    (call,) = chat.send("Weather?", grammar=forcing(FORMATS[name]), max_tokens=2000).tool_calls
    bias = {ord("F"): 30, ord("f"): 30, ord(" "): -30}  # in harmony, a space starts another call
    answer = chat.send([call.result({"sky": "clear"})], regex="Fine", max_tokens=999, logit_bias=bias)
    prompt = model.tokenizer.decode(chat.context.tokens, special=True)
    assert (answer.text, "clear" in prompt, "Rome" in prompt) == ("Fine", True, True)


INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize("answer", [{}, {"regex": "(?s).*"}, {"schema": {"type": "object"}}])
@pytest.mark.parametrize(
    "head",
    [
        '{"name": "weather", "parameters": ',
        '{"name":"weather","parameters":',
        '{\n  "name" : "weather",\n  "parameters": ',
        '{"type": "function", "name": "weather", "parameters": ',
        '{"name": "weather", "type": "function", "parameters": ',
        '<|python_tag|>{"name":"weather", "parameters": ',
        ' \n\x1c\u2003{  "name": "weather",\r\n"parameters": ',
    ],
)
def test_llama_s_calls_are_held_to_the_schema_however_they_begin(load, head, answer):
    model, right = load(own("bare")), head + '{"city": "Rome"}}'
    assert named(forced(model, right, tools=TOOLS)) == [("weather", {"city": "Rome"})]
    assert allows(model, right, tools=TOOLS, **answer) == (not (head[0] == " " and "schema" in answer))
    is_answer = head[0] == " " and "regex" in answer  # no call follows whitespace that a pattern may own
    assert allows(model, head + '{"city": 1}}', tools=TOOLS, **answer) == is_answer


@pytest.mark.parametrize(
    "text",
    [
        '{"name":"weather"}',
        '{"name": "weather", "age": 3}',
        '{"name": "weathers", "parameters": {}}',
        '{"parameters": {"city": 1}, "name": "weather"}',
        '{"id": 1, "name": "weather", "parameters": {"city": 1}}',
    ],
)
def test_llama_s_other_json_is_an_answer(load, text):
    model = load(own("bare"))
    result = forced(model, text, tools=TOOLS)
    assert (result.text, result.tool_calls) == (text, [])
    assert allows(model, text, tools=TOOLS)
    assert allows(model, text, tools=TOOLS, schema={"type": "object"})


FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"


def test_harmony_s_bodies_hold_no_marks_or_calls(load):
    model, call = load(own("harmony")), FORMATS["harmony"]
    assert allows(model, f"{FINAL}a <|b|> <|end", tools=TOOLS)
    for text in (
        f"{FINAL}Yes.{NEXT}{call}",
        f"{FINAL}Yes.<|message|>",
        f"<|channel|>analysis<|message|><|call|>{call}{NEXT}{FINAL}Yes.",
    ):
        assert not allows(model, text, tools=TOOLS), text
    result = forced(model, f"{FINAL}Ye<|constrain|>s.{NEXT}{call}")
    assert (result.text, result.tool_calls) == ("Yes.", [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_quoted_within_an_answer_is_text(load, name):
    text = f"Like {NEXT}{FORMATS[name]}"
    bias = {ord("L"): 60, ord("f"): 60, ord("<"): 30}
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in text)
    result = load(own(name)).generate(
        ASK, tools=TOOLS, regex=pattern, logit_bias=bias, max_tokens=999, temperature=0
    )
    assert (result.text, result.tool_calls) == (text, [])


def test_gpt_oss_shows_any_default_of_a_choice(load):
    def plan(level: Literal[1, 2] = 2, size: Literal["s", None] = None, unit: Literal["c", "f"] = "c"): ...

    choice = {"name": "f", "parameters": {"properties": {"a": {"oneOf": [INTEGER], "default": 7}}}}
    model = load(published("openai-gpt-oss-120b"))
    prompt = model.tokenizer.decode(CheckedRequest(model._runtime, ASK, {"tools": [plan, choice]}).prompt)
    assert re.findall(r"// default: (\w+)", prompt) == ["2", "null", "c", "7"]
    assert choice["parameters"]["properties"]["a"]["default"] == 7


@pytest.mark.parametrize("ids", [True, False])
def test_gpt_oss_keeps_each_call_of_a_turn_with_its_result(load, ids):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "fg"]
    results = [
        {"role": "tool", "content": name.upper()} | ({"tool_call_id": name} if ids else {}) for name in "fg"
    ]
    turn = {"role": "assistant", "content": "Both.", "tool_calls": calls}
    prompt = load(published("openai-gpt-oss-120b")).tokenizer.render(
        [*ASK, turn, *results[:: -1 if ids else 1]]
    )
    found = re.findall(r'Both|to=functions\.\w|functions\.\w to|"[FG]"', prompt)
    assert found == [
        "Both",
        "to=functions.f",
        "functions.f to",
        '"F"',
        "to=functions.g",
        "functions.g to",
        '"G"',
    ]


def test_a_sentence_and_two_calls_on_a_real_model(smol):
    call = FORMATS["object"]
    result = forced(smol, f"Let me look.\n{call}\n{call.replace('Rome', 'Oslo')}", tools=TOOLS)
    assert (result.text, result.finish_reason) == ("Let me look.", "tool_calls")
    assert named(result) == [("weather", {"city": "Rome"}), ("weather", {"city": "Oslo"})]
    assert len({call.id for call in result.tool_calls}) == 2


@pytest.mark.parametrize("name", OWN)
def test_a_required_call_fits_its_schema(load, name):
    rng, model, whole = random.Random(name), load(own(name)), 0
    # Besides, it ends bare strings and asides, and then its turn.
    bias = FINISHING["logit_bias"] | {END: 9, 259 + MARKS.index('<|"|>'): 4, ord("c"): 2}
    bias |= {ord(" "): 6} if name == "harmony" else {}
    for seed in range(8):
        schemas = {"f": random_object(rng), "fg": random_object(rng)}
        tools = [{"name": key, "parameters": schema} for key, schema in schemas.items()]
        options = FINISHING | {
            "tools": tools,
            "tool_choice": rng.choice(["required", "f"]),
            "logit_bias": bias,
        }
        try:
            stream = model.stream(ASK, seed=seed, max_tokens=300, **options)
        except ValueError as error:
            assert "cannot be enforced" in str(error)  # noqa: PT017
            continue
        if stream.result.finish_reason != "length":
            whole += 1
            assert (stream.result.text, stream.result.finish_reason) == ("", "tool_calls")
            for call in stream.result.tool_calls:
                assert options["tool_choice"] in ("required", call.name)
                jsonschema.validate(call.arguments, schemas[call.name])
    assert whole >= 2


@pytest.mark.parametrize("template", [None, "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"])
def test_a_template_that_knows_no_tools(smol, template):
    with Model(smol.path, chat_template=template and published(template)) as model:
        chat = model.chat(tools=[weather])
        result = chat.send(
            "What is the weather in Rome?", tool_choice=weather, parallel_tool_calls=False, temperature=0
        )
        (call,) = result.tool_calls
        assert (call.name, call.arguments["city"]) == ("weather", "Rome")
        assert chat.send([call.result("21 degrees")], tool_choice="none", max_tokens=3).tool_calls == []
        assert "21 degrees" in model.tokenizer.decode(chat.context.tokens)
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("name", ["object", "bare", "header"])
def test_a_schema_or_a_call(load, name):
    model, schema = load(own(name)), {"type": ["object", "array"], "required": ["name"]}
    call = FORMATS[name].replace('<|python_tag|>{"type": "function", ', "{")
    for text, right in [(call, True), ('{"name": "Bob"}', True), ("[1]", True), ("Hello", False)]:
        assert allows(model, text, tools=TOOLS, schema=schema) == right, text
    assert forced(model, '{"name": "Bob"}', tools=TOOLS).text == '{"name": "Bob"}'


@pytest.mark.parametrize("text", ["a <tool_call> is a tag ", "a < b <tool", "  spaces \n"])
def test_what_is_no_call_stays_text(load, text):
    assert forced(load(own("object")), text, tools=TOOLS).text == text
    assert forced(load(own("object")), FORMATS["object"]).text == FORMATS["object"]


@pytest.mark.parametrize(
    ("template", "text", "options"),
    [
        (THINKS, "<think>\nHm, <tool_call>.\n</think>\n\nYes.", {}),
        (THINKS, "Hm, <tool_call>.\n</think>\n\nYes.", {"template_variables": {"open": True}}),
        (own("quoted"), "<|channel>thought\nHm, <tool_call>.\n<channel|>Yes.", {}),
        (
            own("harmony"),
            "<|channel|>analysis<|message|>Hm, <tool_call>.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes.",
            {},
        ),
    ],
)
def test_reasoning_is_set_apart_and_a_constraint_follows_it(load, template, text, options):
    model = load(template)
    for tools in (None, TOOLS):
        result = forced(model, text, tools=tools, **options)
        assert (result.reasoning, result.text) == ("Hm, <tool_call>.", "Yes.")
    assert result.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm, <tool_call>."}
    assert allows(model, text, tools=TOOLS, **options)
    assert allows(model, text, regex=r"Yes\.", thinking=True, **options)
    assert not allows(model, text, regex="No", thinking=True, **options)


def test_a_constraint_turns_reasoning_off_unless_it_is_asked_for(load):
    result = load(THINKS).generate(ASK, regex="Yes", template_variables={"open": True})
    assert (result.text, result.reasoning) == ("Yes", None)


def description(load, tool, **options):
    model = load("{{ tools | tojson }}{# <tool_call> #}")
    request = CheckedRequest(model._runtime, ASK, {"tools": [tool], **options})
    return json.loads(bytes(token for token in request.prompt if token < 256))[0]["function"]


def test_a_typed_function_is_described(load):
    assert description(load, weather) == {
        "name": "weather",
        "description": "Get the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name"},
                "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    }


def lookup(key: "Unknown", place: "Place", count: int = 1):  # noqa: F821
    """Look it up."""


class Finder:
    """Look it up."""

    def __call__(self, place: Place, count: int = 1): ...


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        (partial(lookup, "secret"), "lookup"),
        (partial(lookup, key="secret"), "lookup"),
        (update_wrapper(partial(lookup, "secret"), lookup), "lookup"),
        (partial(cache(lookup), "secret"), "lookup"),
        (cache(partial(lookup, key="secret")), "lookup"),
        (Finder(), "Finder"),
    ],
)
def test_any_callable_is_described_by_the_arguments_that_it_still_takes(load, tool, name):
    found = description(load, tool, tool_choice=tool)
    assert (found["name"], found["description"]) == (name, "Look it up.")
    assert (list(found["parameters"]["properties"]), found["parameters"]["required"]) == (
        ["place", "count"],
        ["place"],
    )
    assert description(load, cache(weather)) == description(load, weather)


def test_a_class_is_described_by_its_own_docstring(load):
    class Trip(Place):
        """A trip."""

    assert [description(load, each)["description"] for each in (Place, Trip)] == ["", "A trip."]
    assert description(load, Trip)["parameters"] == description(load, Place)["parameters"]


def test_defaults_are_left_as_they_are(load):
    value = {"title": "Dr", "type": "object", "properties": {}}

    def greet(title: str, default: dict = value): ...

    properties = description(load, greet)["parameters"]["properties"]
    assert (properties["title"], properties["default"]["default"]) == (STRING, value)
    assert "title" not in properties["default"]


UNIQUE = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}


def test_a_schema_that_cannot_be_enforced_only_describes_a_call_of_the_model_s_own_choice(tiny):
    assert allows(
        tiny, '<tool_call>\n{"name": "f", "arguments": {"a": [1, 1]}}\n</tool_call>', tools=[UNIQUE]
    )


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string", "format": "path", "maxLength": 2}, "ab", "abc"),
        ({"type": "string", "pattern": "^(?=a)"}, "a", 1),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, "x"),
        ({"type": "integer", "minimum": 2, "not": {"const": 3}}, 2, 1),
        ({"$ref": "#/$defs/tags"}, ["x"], [1]),
        ({"type": "object", "patternProperties": {"^(?=a)": {}}, "additionalProperties": False}, {"a": 1}, 1),
        ({"$ref": "#/$defs/missing"}, 1, ...),
    ],
)
def test_only_the_keywords_that_cannot_be_enforced_are_dropped(tiny, schema, right, wrong):
    tags = {"type": "array", "items": STRING, "uniqueItems": True}
    parameters = {"properties": {"a": schema, "b": INTEGER}, "$defs": {"tags": tags}}
    cases = [{"a": right, "b": 1}, {"a": right, "b": "x"}, {"c": 1} if wrong is ... else {"a": wrong}]
    texts = [f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': each})}\n</tool_call>" for each in cases]
    tools = [{"name": "f", "parameters": parameters}]
    assert [allows(tiny, text, tools=tools) for text in texts] == [True, False, False]


def test_the_definitions_of_other_clients_are_used(load):
    import openai

    parameters = {"type": "object", "properties": {"a": INTEGER}}
    for key in ("input_schema", "inputSchema"):
        assert description(load, {"name": "f", key: parameters})["parameters"] == parameters
    mcp = {"title": "F", "annotations": {"readOnlyHint": True}, "outputSchema": INTEGER, "_meta": {"a": 1}}
    assert description(load, {"name": "f", "inputSchema": parameters, **mcp})["parameters"] == parameters
    flat = {"type": "function", "name": "f", "parameters": parameters, "strict": None}
    assert description(load, flat)["parameters"] == parameters
    assert list(description(load, openai.pydantic_function_tool(Place))["parameters"]["properties"]) == [
        "exact",
        "spot",
    ]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("text", {"tools": TOOLS}, ValueError, "list of messages"),
        (ASK, {"tools": [UNIQUE], "tool_choice": "required"}, ValueError, "uniqueItems"),
        (ASK, {"tools": [UNIQUE | {"strict": True}]}, ValueError, "uniqueItems"),
        (ASK, {"tools": TOOLS, "tool_choice": "wether"}, ValueError, r"\(weather, book\), not 'wether'"),
        (ASK, {"tool_choice": "required"}, ValueError, "there are none"),
        (ASK, {"tools": [weather, weather]}, ValueError, "two tools"),
        (ASK, {"tools": [{"name": 'a"b'}]}, ValueError, "needs a name"),
        (ASK, {"tools": [{"name": "f", "paramters": {}}]}, ValueError, "unknown key 'paramters'"),
        (ASK, {"tools": [{"function": {"name": "f"}, "stict": True}]}, ValueError, "unknown key 'stict'"),
        (ASK, {"tools": [{"name": "f", "parameters": {"a": STRING}}]}, ValueError, "'a' outside"),
        (ASK, {"tools": [{"type": "web_search", "name": "f"}]}, ValueError, "type 'web_search'"),
        (ASK, {"tools": weather}, TypeError, "list of them"),
        (ASK, {"tools": [3]}, TypeError, r"tools\[0\]"),
        (ASK, {"tools": TOOLS, "tool_choice": "required", "grammar": forcing("a")}, ValueError, "together"),
        (ASK, {"thinking": True}, ValueError, "no such switch"),
        (ASK, {"reasoning_budget": 5}, ValueError, "shows no reasoning"),
        (ASK, {"reasoning_budget": -1}, ValueError, "reasoning_budget"),
        (ASK, {"thinking": "yes"}, TypeError, "True or False"),
        (ASK, {"template_variables": {"messages": []}}, ValueError, "cannot set"),
        (ASK, {"template_variables": {"reasoning_effort": "low"}}, ValueError, "no such variable"),
    ],
)
def test_wrong_options(tiny, prompt, options, error, words):
    with pytest.raises(error, match=words):
        tiny.stream(prompt, **options)


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "answer"),
    [
        ("header", "[THINK]Maybe 5? No.[/THINK]It is 4.", "Maybe 5? No.", "It is 4."),
        ("harmony", "<|channel|>commentary to=assistant<|channel|>final<|message|>Hello", None, "Hello"),
        ("harmony", "<|channel|>commentary to=assistant<|message|>Hello", None, "Hello"),
        ("quoted", "Hello<channel|>", None, "Hello"),
        ("quoted", "<channel|>Hel<channel|>lo", None, "Hello"),
    ],
)
def test_marks_that_are_control_tokens_never_reach_the_answer(load, template, text, reasoning, answer):
    for tools in (None, TOOLS):
        result = forced(load(own(template)), text, tools=tools, logit_bias=AS_TOKENS)
        assert (result.reasoning, result.text, result.tool_calls) == (reasoning, answer, [])
        assert max(result.tokens) >= 259


def test_stop_strings_apply_to_the_answer_alone(load):
    model, call = load(own("object")), FORMATS["object"].replace("Rome", "Stop")
    result = forced(model, "<think>One.\n\nTwo.</think>\n\nYes.\n\nNo.", stop="\n\n")
    assert (result.reasoning, result.text, result.finish_reason) == ("One.\n\nTwo.", "Yes.", "stop")
    assert model.tokenizer.decode(result.tokens).endswith("Yes.\n\n")
    result = forced(model, f"Sto{call}", stop="Stop", tools=TOOLS)
    assert (result.text, named(result)) == ("Sto", [("weather", {"city": "Stop"})])
    result = forced(model, f"Do Stop {call}", stop="Stop", tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == ("Do ", [], "stop")
    assert forced(model, "Yes. Sto", stop="Stop").text == "Yes. Sto"


@pytest.mark.parametrize("draft", [None, "auto"])
@pytest.mark.parametrize("budget", [0, 1, 40])
def test_reasoning_ends_when_its_budget_is_spent(load, budget, draft):
    model, options = (
        load(own("tags")),
        {"logit_bias": {ord("a"): 40}, "reasoning_budget": budget, "draft": draft},
    )
    for more in ({}, {"tools": TOOLS}, {"regex": "a{9}", "thinking": True}):
        result = model.generate(ASK, max_tokens=budget + 20, **options, **more)
        assert (result.reasoning or "", result.text[:9]) == ("a" * budget, "a" * 9)
        assert "\n</think>\n\na" in model.tokenizer.decode(result.tokens, special=True)


@pytest.mark.parametrize(
    ("name", "opener"), [("header", "[THINK]"), ("harmony", "<|channel|>analysis<|message|>")]
)
def test_a_budget_counts_from_where_the_model_begins_to_reason(load, name, opener):
    closer = "[/THINK]" if name == "header" else NEXT + FINAL
    grammar = f'root ::= {json.dumps(opener)} "é"* {json.dumps(closer)} "Yes"'
    generate = partial(load(own(name)).generate, ASK, grammar=grammar, logit_bias={0xC3: 40}, max_tokens=200)
    for options, count in [
        ({"reasoning_budget": 4}, 2),
        ({"reasoning_budget": 5}, 3),
        ({"thinking": False}, 0),
    ]:
        result = generate(**options)  # it waits for the second byte of a character
        assert (result.reasoning or "", result.text) == ("é" * count, "Yes")
    assert generate(thinking=True).finish_reason == "length"


def test_a_budget_that_is_not_spent_changes_nothing(load):
    model, text = load(own("object")), "<think>Hm.</think>" + "Yes. " * 20
    assert forced(model, text, reasoning_budget=30).text == "Yes. " * 20
    assert model.generate(ASK, seed=1, max_tokens=30, reasoning_budget=2).tokens == (
        model.generate(ASK, seed=1, max_tokens=30).tokens
    )
