"""Tools and reasoning. Where a publisher's template is at hand, what it writes is what must be read."""

import json
import random
import re
from functools import cache, partial, update_wrapper
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from schemas import FINISHING, accepts, forcing, random_object
from tiny_model import END, START, TinyModel
from vocabularies import bpe, outside

from llamacore import Model, Reasoning, Text, ToolCallDelta
from llamacore.runtime.request import CheckedRequest

ASK = [{"role": "user", "content": "Weather?"}]
DEEP = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
]
MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>", *DEEP]
MARKS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|channel|>", "<|message|>"]
# Each format's template, the mark that gives it away, and a call of weather(city="Rome").
JSON = '{"name": "weather", "arguments": {"city": "Rome"}}'
FORMATS = {
    "hermes": ("Qwen-Qwen2.5-7B-Instruct", "<tool_call>", f"<tool_call>\n{JSON}\n</tool_call>"),
    "qwen3": (
        "Qwen-Qwen3-0.6B",
        "<tool_call></think>",
        '<tool_call>{"arguments": {"city": "Rome"}, "name": "weather"}</tool_call>',
    ),
    "xml": (
        "Qwen3.5-4B",
        "<function=",
        "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>",
    ),
    "mistral": ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]", f"[TOOL_CALLS][{JSON}]"),
    "llama": (
        "meta-llama-Llama-3.2-3B-Instruct",
        '"parameters": ',
        '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Rome"}}',
    ),
    "deepseek": (
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        DEEP[0],
        '{}{}function{}weather\n```json\n{{"city": "Rome"}}\n```{}{}'.format(*DEEP),
    ),
    "gemma": (
        "google-gemma-4-31B-it",
        "<|tool_call>",
        '<|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|>',
    ),
    "harmony": (
        "openai-gpt-oss-120b",
        "<|channel|>",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}',
    ),
}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
THINKS = TURNS + "{% if enable_thinking is false %}<think></think>{% elif open %}<think>\n{% endif %}"


class Place(pydantic.BaseModel):
    exact: bool
    spot: list[float]


def weather(city: Annotated[str, pydantic.Field(description="Its name")], unit: Literal["c", "f"] = "c"):
    """Get the weather."""


def book(days: int, note: str | None, place: Place, tags: list[str]):
    """Book a trip."""


TOOLS = [weather, book]
NOTE = 'a "b" }\n</tool_call> \\ é🦙 {"name"'
CALLS = [
    ("book", {"days": 3, "note": NOTE, "place": {"exact": True, "spot": [1.5, -2]}, "tags": ["x", ""]}),
    ("weather", {"city": "42", "unit": "f"}),
]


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
    return f"{TURNS}{{# tools tool_calls {FORMATS[name][1]} #}}"


def published(name):
    return outside(f"templates/{FORMATS[name][0] if name in FORMATS else name}.jinja").read_text()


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
    model, text = load(own(name)), FORMATS[name][2]
    for bias in (-20, 20):  # its marks spelled out, and as tokens
        whole = forced(model, text, tools=TOOLS, logit_bias=dict.fromkeys(range(259, 259 + len(MARKS)), bias))
        assert (whole.text, named(whole), whole.finish_reason) == (
            "",
            [("weather", {"city": "Rome"})],
            "tool_calls",
        )
    for limit in range(2, len(whole.tokens)):
        cut = forced(
            model,
            text,
            tools=TOOLS,
            max_tokens=limit,
            logit_bias=dict.fromkeys(range(259, 259 + len(MARKS)), 20),
        )
        assert (cut.finish_reason, cut.text == "" or name == "llama") == ("length", True)
        assert all(call.arguments in (None, {"city": "Rome"}) for call in cut.tool_calls)


def written(model, name, calls):
    """By the publisher's template."""
    spelled = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": n, "arguments": a}}
        for i, (n, a) in enumerate(calls)
    ]
    text = model.tokenizer.render(
        [*ASK, {"role": "assistant", "tool_calls": spelled}], add_generation_prompt=False
    )
    start = {"llama": '{"name": "book', "harmony": " to=", "xml": "<tool_call>", "qwen3": "<tool_call>"}.get(
        name, FORMATS[name][1]
    )
    text = text[text.index(start, text.index("Weather?")) :]
    for end in ("<|im_end|>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "<|tool_response>", "<|call|>"):
        text = text.partition(end)[0]
    return text


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_published_template_writes_is_allowed_read_and_written_again(load, name):
    model, calls = load(published(name)), CALLS[: 1 if name in ("llama", "harmony") else 2]
    text = written(model, name, calls)
    options = {"tools": TOOLS} | ({"thinking": False} if name == "xml" else {})
    for choice in ("auto", "required"):
        assert allows(model, text, tool_choice=choice, **options)
        assert not allows(model, text.replace("3", "x3", 1), tool_choice=choice, **options)

    chat = model.chat(tools=TOOLS)
    result = chat.send("Weather?", grammar=forcing(text), max_tokens=2000)
    assert (result.text, named(result)) == ("", calls)
    answer = chat.send(
        [call.result({"sky": "clear"}) for call in result.tool_calls],
        regex="Fine",
        max_tokens=999,
        logit_bias={ord("F"): 30, ord("f"): 30, ord(" "): -30},  # in harmony, a space starts another call
    )
    prompt = model.tokenizer.decode(chat.context.tokens, special=True)
    assert (answer.text, "clear" in prompt, "Get the weather." in prompt) == ("Fine", True, True)


def one(schema, right, wrong=()):
    """A case for a tool with one argument."""
    return (
        {"properties": {"a": schema}, "required": ["a"]},
        [{"a": v} for v in right],
        [{"a": v} for v in wrong],
    )


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
VALUES = ["a b", '"q"', "", 1, -2.5, True, None, [], ["x", [None]], {"k": {"l m": "v"}, "n": 1}]


@pytest.mark.parametrize("name", ["xml", "gemma"])
@pytest.mark.parametrize(
    ("parameters", "right", "wrong"),
    [
        ({"type": "object"}, [{}, {"a": "x", "b": [1], "c": None}], []),
        ({}, [{"a": 1}], []),
        ({"properties": {}}, [{}], [{"a": 1}]),
        ({"additionalProperties": STRING}, [{"a": "1", "b": "x"}], []),
        ({"required": ["b"]}, [{"a": 1, "b": "x"}], [{"a": 1}]),
        (
            {"properties": {"b": INTEGER}, "additionalProperties": True},
            [{"a": "x", "b": 1, "bb": "y"}, {"c": 1}],
            [{"b": "x"}, {"a": 1, "b": "x"}],
        ),
        one({}, VALUES),
        one(True, VALUES),
        one({"const": "x"}, ["x"], ["y"]),
        one({"type": "string", "const": "1"}, ["1"], ["2"]),
        one(
            {"enum": ["x", 1, None, False, ["y"], {"k": "v"}]},
            ["x", 1, None, False, ["y"], {"k": "v"}],
            [2, []],
        ),
        one({"type": ["string", "null"], "enum": ["x", None, 1]}, ["x", None], [1]),
        one({"anyOf": [INTEGER, {"type": "null"}]}, [1, None], ["x"]),
        one({"type": ["integer", "boolean", "null"], "minimum": 3}, [3, True, None], [2]),
        one(
            {"anyOf": [{"type": "array", "items": STRING}, STRING]}, [["x", "y"], [], "x", "[1]", "1", "None"]
        ),
        one({"anyOf": [INTEGER | {"minimum": 5}, STRING]}, [5, "4"]),
        one({"type": "array"}, [VALUES], [1]),
        one(
            {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2},
            [["x"], ["x"] * 2],
            [[], ["x"] * 3],
        ),
        one({"type": "array", "items": STRING, "maxItems": 1}, [[], ["x"]], [["x"] * 2]),
        one(
            {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 2, "maxItems": 2},
            [["x", 1]],
            [["x"]],
        ),
        one({"type": "object", "additionalProperties": STRING}, [{}, {"k": "v", "l": ""}], [{"k": 1}]),
    ],
)
def test_values_in_the_template_s_own_form(load, name, parameters, right, wrong):
    model, tools = load(published(name)), [{"name": "f", "parameters": parameters}]
    for arguments in right + wrong:
        text = written(model, name, [("f", arguments)])
        for choice in ("auto", "required"):
            assert allows(model, text, tools=tools, tool_choice=choice, thinking=False) == (
                arguments in right
            ), text
        if arguments in right:
            (call,) = model.generate(ASK, tools=tools, grammar=forcing(text), max_tokens=999).tool_calls
            assert json.dumps(call.arguments) == json.dumps(arguments)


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
    model, right = load(own("llama")), head + '{"city": "Rome"}}'
    assert named(forced(model, right, tools=TOOLS)) == [("weather", {"city": "Rome"})]
    assert allows(model, right, tools=TOOLS, **answer) == (not (head[0] == " " and "schema" in answer))
    assert not allows(model, head + '{"city": 1}}', tools=TOOLS, **answer)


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
    model = load(own("llama"))
    result = forced(model, text, tools=TOOLS)
    assert (result.text, result.tool_calls) == (text, [])
    assert allows(model, text, tools=TOOLS)
    assert allows(model, text, tools=TOOLS, schema={"type": "object"})


FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"


def test_harmony_s_bodies_hold_no_marks_or_calls(load):
    model, call = load(own("harmony")), FORMATS["harmony"][2]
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
    text = f"Like {NEXT}{FORMATS[name][2]}"
    bias = {ord("L"): 60, ord("f"): 60, ord("<"): 30}
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in text)
    result = load(own(name)).generate(
        ASK, tools=TOOLS, regex=pattern, logit_bias=bias, max_tokens=999, temperature=0
    )
    assert (result.text, result.tool_calls) == (text, [])


def test_gpt_oss_shows_any_default_of_a_choice(load):
    def plan(level: Literal[1, 2] = 2, size: Literal["s", None] = None, unit: Literal["c", "f"] = "c"): ...

    choice = {"name": "f", "parameters": {"properties": {"a": {"oneOf": [INTEGER], "default": 7}}}}
    model = load(published("harmony"))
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
    prompt = load(published("harmony")).tokenizer.render([*ASK, turn, *results[:: -1 if ids else 1]])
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


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", None])
def test_a_sentence_and_two_calls_on_a_real_model(smol, name):
    call = FORMATS["hermes"][2]
    with Model(smol.path, chat_template=name and published(name)) as model:
        result = forced(model, f"Let me look.\n{call}\n{call.replace('Rome', 'Oslo')}", tools=TOOLS)
    assert (result.text, result.finish_reason) == ("Let me look.", "tool_calls")
    assert named(result) == [("weather", {"city": "Rome"}), ("weather", {"city": "Oslo"})]
    assert len({call.id for call in result.tool_calls}) == 2


@pytest.mark.parametrize("name", FORMATS)
def test_a_required_call_fits_its_schema(load, name):
    rng, model, whole = random.Random(name), load(own(name)), 0
    # Besides, it ends bare strings and asides, and then its turn.
    bias = FINISHING["logit_bias"] | {END: 9, 259 + MARKS.index('<|"|>'): 4, ord("c"): 2}
    bias |= {ord(" "): 6} if name == "harmony" else {}
    for seed in range(40):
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
    assert whole >= 10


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


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral"])
def test_a_schema_or_a_call(load, name):
    model, schema = load(own(name)), {"type": ["object", "array"], "required": ["name"]}
    call = FORMATS[name][2].replace('<|python_tag|>{"type": "function", ', "{")
    for text, right in [(call, True), ('{"name": "Bob"}', True), ("[1]", True), ("Hello", False)]:
        assert allows(model, text, tools=TOOLS, schema=schema) == right, text
    assert forced(model, '{"name": "Bob"}', tools=TOOLS).text == '{"name": "Bob"}'


@pytest.mark.parametrize("text", ["a <tool_call> is a tag ", "a < b <tool", "  spaces \n"])
def test_what_is_no_call_stays_text(load, text):
    assert forced(load(own("hermes")), text, tools=TOOLS).text == text
    assert forced(load(own("hermes")), FORMATS["hermes"][2]).text == FORMATS["hermes"][2]


@pytest.mark.parametrize(
    ("template", "text", "options"),
    [
        (THINKS, "<think>\nHm, <tool_call>.\n</think>\n\nYes.", {}),
        (THINKS, "Hm, <tool_call>.\n</think>\n\nYes.", {"template_variables": {"open": True}}),
        (own("gemma") + "{# <channel|> #}", "<|channel>thought\nHm, <tool_call>.\n<channel|>Yes.", {}),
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


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
def test_all_that_can_be_enforced_of_such_a_schema_is(load, name):
    def pay(amount: int, currency: Literal["EUR", "USD"], extra: set[str]): ...

    model, right = load(published(name)), {"amount": 5, "currency": "EUR", "extra": ["a"]}
    wrong = [{"sum": "five"}, right | {"amount": "x"}, right | {"currency": "GBP"}, right | {"extra": [1]}]
    texts = [written(model, name, [("pay", arguments)]) for arguments in (right, *wrong)]
    assert [allows(model, text, tools=[pay], thinking=False) for text in texts] == [True] + [False] * 4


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
        (ASK, {"thinking": "yes"}, TypeError, "True or False"),
        (ASK, {"template_variables": {"messages": []}}, ValueError, "cannot set"),
        (ASK, {"template_variables": {"reasoning_effort": "low"}}, ValueError, "no such variable"),
    ],
)
def test_wrong_options(tiny, prompt, options, error, words):
    with pytest.raises(error, match=words):
        tiny.stream(prompt, **options)
