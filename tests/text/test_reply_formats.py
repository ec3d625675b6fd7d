"""What a template writes of a reply is what its grammar must allow, and what its reader must give back."""

import json
import os
import random
import re
from functools import cache, cached_property
from os.path import commonprefix
from typing import Literal

import jsonschema
import pytest
from reply_templates import OWN, PUBLISHED, source_of, template
from schemas import accepts
from vocabularies import bpe

from llamacore import Reasoning, Text, Tokenizer, ToolCallDelta
from llamacore.text.replies.plan import ReplyPlan
from llamacore.text.tokenizers.vocabulary import END_SPELLINGS

ASK = [{"role": "user", "content": "Weather?"}]
END = 258
ENDS = [*END_SPELLINGS - {"<|end|>"}, "<E>", "<|END_OF_TURN_TOKEN|>", "<｜hy_eos:opensource｜>", "<seed:eos>"]
ENDS += [
    "<|START_OF_TURN_TOKEN|>",
    "<end_of_sentence>",
    "\n<|end|>",
    "<|end|>\n",
    "<|message_sep|>\n\nassistant",
]
INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
PIECES = [
    "a",
    "é🦙",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "\\n",
    ",",
    ")",
    "]",
    "}",
    "{",
    "<b>",
    "</think>",
    "&amp;",
    "7",
]
PIECES += ['", "', '")', "</tool_call>", "True", "x=", "\t"]


@cache
def tokenizer(source):
    vocabulary = bpe(["ÿ ÿ"], control=["<B>", "<E>"], bos_token_id=257, eos_token_id=END)
    return Tokenizer(vocabulary, chat_template=source)


class Exchange:
    """One request to a template, without a model."""

    def __init__(self, name, continued=None, **options):
        self.tokenizer = tokenizer(source_of(name) if "{" not in name else name)
        self.plan = ReplyPlan(self.tokenizer, options, is_chat=True, continued=continued)
        self.prompt = self.tokenizer.encode_chat(ASK, **self.plan.variables)

    def written(self, calls=(), **message):
        """What the template adds to the prompt for this reply, up to its end token."""
        calls = [
            {"id": f"abcdefgh{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for i, (name, arguments) in enumerate(calls)
        ]
        turn = {"role": "assistant", "tool_calls": calls, **message}
        variables = self.plan.variables
        prompt = self.tokenizer.render(ASK, **variables).rpartition("Weather?")[2]
        whole = self.tokenizer.render([*ASK, turn], add_generation_prompt=False, **variables)
        whole = whole.rpartition("Weather?")[2]
        shared = commonprefix([prompt, whole])  # noqa: RUF071 - these are not paths
        if shared != prompt:  # the history has other marks for empty reasoning than the prompt
            whole = whole[len(re.sub(r"<[^>]*$", "", shared)) :]
            return re.split(
                "|".join(map(re.escape, ENDS)), re.sub(r"^(\s*</think>\s*|<\|CHATBOT_TOKEN\|>)", "", whole)
            )[0]
        return re.split("|".join(map(re.escape, ENDS)), whole[len(shared) :])[0]

    def allows(self, text):
        tokens = [*text.encode(), END]
        return self.matcher._start.deep_copy().validate_tokens(tokens) == len(tokens)

    @cached_property
    def matcher(self):
        return self.plan._strictest_matcher(self.prompt)

    def read(self, text, whole=True):
        """The reasoning, the text and the calls, which are the same whole and character by character."""
        results = []
        for pieces in ([text], [*text, ""]):
            reply, events = self.plan.reply(self.prompt), []
            for index, piece in enumerate(pieces):
                events += reply.push(piece, last=index == len(pieces) - 1, whole=whole)
            thought, said = ("".join(e.text for e in events if type(e) is kind) for kind in (Reasoning, Text))
            deltas = [event for event in events if type(event) is ToolCallDelta]
            assert [delta.name for delta in deltas if delta.id] == [call.name for call in reply.calls]
            for index, call in enumerate(reply.calls):
                assert "".join(d.arguments for d in deltas if d.index == index) == call.arguments_json
            results.append((thought, said, [(call.name, call.arguments) for call in reply.calls]))
        assert results[0] == results[1]
        return results[0]


def tools_of(**schemas):
    return [{"name": name, "description": "A tool.", "parameters": each} for name, each in schemas.items()]


def typed_value(rng, depth=0):
    """A schema, and a value of it."""
    kind = rng.choice(
        ["string"] * 3 + ["integer", "number", "boolean", "enum"] + ["array", "object"] * (depth < 2)
    )
    if kind == "array":
        schema, item = typed_value(rng, depth + 1)
        return {"type": kind, "items": schema}, [item] * rng.randint(0, 2)
    if kind == "object":
        return typed_record(rng, depth + 1)
    if kind == "enum":
        return STRING | {"enum": ["on", "once", "1"]}, rng.choice(["on", "once", "1"])
    text = "".join(rng.choices(PIECES, k=rng.randint(0, 6)))
    values = {"string": text, "integer": rng.randint(-99, 99), "number": -2.5, "boolean": rng.random() < 0.5}
    return {"type": kind}, values[kind]


def typed_record(rng, depth=0):
    """Its value has the keys in another order, and lacks some that are optional."""
    members = {
        key: typed_value(rng, depth) for key in rng.sample(["a", "ab", "name", "Z_1"], rng.randint(1, 4))
    }
    given = rng.sample(list(members), rng.randint(0, len(members)))
    properties = {key: schema | {"description": "It."} for key, (schema, _) in members.items()}
    schema = {"type": "object", "properties": properties, "required": given[:1]}
    return schema, {key: members[key][1] for key in given}


def same(found, calls):
    """Since True == 1."""
    return json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)


@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
def test_generated_calls_pass_through_the_template_the_grammar_and_the_reader(name):
    if not tokenizer(source_of(name))._template.chosen(tools=True).shows_text:
        pytest.skip("it is no chat template")
    rng = random.Random(name)
    for round in range(int(os.environ.get("LLAMACORE_TEST_RUNS", "4" if name in OWN else "2"))):
        (first, a), (second, b) = typed_record(rng), typed_record(rng)
        options = {"tools": tools_of(get=first, get_all=second), "thinking": False}
        exchange = Exchange(name, tool_choice=["auto", "required"][round % 2], **options)
        for calls in ([("get_all", b)], [("get", a), ("get_all", b)]):
            text = exchange.written(calls[:1])
            if len(calls) == 2 and "get_all" in (both := exchange.written(calls)) and "<|call|>" not in both:
                text = both
            else:
                calls = calls[:1]
            if "</think>" in str(calls) and calls[0][0] not in text:
                continue  # the template cuts its history at that tag
            thought, said, found = exchange.read(text)
            assert (thought, said, same(found, calls)) == ("", "", True), (text, found)
            assert exchange.allows(text.rstrip()), text


WEATHER = {"type": "object", "properties": {"city": STRING, "days": INTEGER}, "required": ["city"]}
TOOLS, ROME = tools_of(weather=WEATHER), [("weather", {"city": "Rome"})]


def available(*names):
    reason = "the publisher's template is absent"
    return [
        pytest.param(name, marks=pytest.mark.skipif(name not in OWN | PUBLISHED, reason=reason))
        for name in names
    ]


@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
def test_reasoning_and_text_are_read_apart_from_calls(name):
    if not tokenizer(source_of(name))._template.chosen(tools=True).shows_text:
        pytest.skip("it is no chat template")
    switch = {"thinking": True} if "enable_thinking" in source_of(name) else {}
    exchange = Exchange(name, tools=TOOLS, **switch)
    for calls in ([], ROME):
        text = exchange.written(calls, content="It is <b>4</b>.", reasoning_content="One.\n\nTwo.")
        if text.startswith("One.") and not exchange.plan._spec(exchange.prompt).start:
            continue  # the prompt leaves no room for reasoning
        text = text.removesuffix("<|end|>")
        thought, said, found = exchange.read(text)
        if "Two." not in text and exchange.plan._spec(exchange.prompt).start:
            continue  # the history has no place for the reasoning that the prompt opens
        is_preamble = "analysis<|message|>It is" in text
        assert thought == ("It is <b>4</b>." if is_preamble else "One.\n\nTwo." * ("Two." in text)), text
        assert said.strip() == "It is <b>4</b>." * ("It is" in text and not is_preamble), text
        assert found == calls * ("Rome" in text), text
        assert exchange.allows(text.rstrip()), text


def one(schema, right, wrong=()):
    """A case for a tool with one argument."""
    return (
        {"properties": {"a": schema}, "required": ["a"]},
        [{"a": v} for v in right],
        [{"a": v} for v in wrong],
    )


VALUES = ["a b", '"q"', "", 1, -2.5, True, None, [], ["x", [None]], {"k": {"l m": "v"}, "n": 1}]
TREE = {
    "type": "object",
    "properties": {"n": INTEGER, "kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}},
}
UNTOLD = [{"a": ""}, {"a": []}, {"a": {"k": 1}}]  # tags alone do not tell these from other values
CASES = [
    ({"type": "object"}, [{}, {"a": "x", "b": [1], "c": None}], []),
    ({"properties": {}}, [{}], [{"a": 1}]),
    ({"additionalProperties": STRING}, [{"a": "1", "b": "x"}], []),
    ({"required": ["b"]}, [{"a": 1, "b": "x"}], [{"a": 1}]),
    (
        {"properties": {"b": INTEGER}, "additionalProperties": True},
        [{"a": "x", "b": 1, "bb": "y"}, {"c": 1}],
        [{"b": "x"}, {"a": 1, "b": "x"}],
    ),
    (WEATHER, [{"days": 1, "city": "x"}], [{"days": 1}, {}]),
    (
        {"properties": {"a": STRING, "b": STRING}, "required": ["b"]},
        [{"a": 'f("x", c=1)', "b": ""}],
        [{"a": "x"}],
    ),
    ({"properties": {"a": INTEGER, "b": {"$ref": "#/properties/a"}}}, [{"b": 1, "a": 2}], [{"b": "x"}]),
    (
        {"properties": {"a": {"$ref": "#/$defs/t"}}, "$defs": {"t": TREE}},
        [{"a": {"kids": [{"n": 1}], "n": 2}}],
        [],
    ),
    one({}, VALUES),
    one(True, VALUES),
    one({"const": "x"}, ["x"], ["y"]),
    one({"type": "string", "const": "1"}, ["1"], ["2"]),
    one(
        {"enum": ["x", 1, None, False, ["y"], {"k": "v"}]}, ["x", 1, None, False, ["y"], {"k": "v"}], [2, []]
    ),
    one({"type": ["string", "null"], "enum": ["x", None, 1]}, ["x", None], [1]),
    one({"anyOf": [INTEGER, NULL]}, [1, None], ["x"]),
    one({"type": ["integer", "boolean", "null"], "minimum": 3}, [3, True, None], [2]),
    one({"anyOf": [{"type": "array", "items": STRING}, STRING]}, [["x", "y"], "x", "[1]", "1", "None"]),
    one({"anyOf": [INTEGER | {"minimum": 5}, STRING]}, [5, "4"]),
    one(STRING | {"minLength": 2, "maxLength": 3}, ["12", "é b"], ["a", "abcd"]),
    one(STRING | {"pattern": r"^\d+/x$"}, ["12/x"], ["a/x", "1/xy"]),
    one({"anyOf": [STRING | {"format": "date"}, NULL]}, ["2024-02-29", None], ["2023-02-29", "2024-04-31"]),
    one(STRING | {"format": "email"}, ["a.b@c.org"], ["a"]),
    one({"type": "array"}, [VALUES[3:7] + VALUES[8:]], [1]),
    one(
        {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, [["x"], ["x"] * 2], [[], ["x"] * 3]
    ),
    one(
        {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 2, "maxItems": 2}, [["x", 1]], [["x"]]
    ),
    one({"type": "object", "additionalProperties": STRING}, [{}, {"k": "v", "l": ""}], [{"k": 1}]),
]


@pytest.mark.parametrize("name", ["object", "tags", "typed", "nested", "python", "unescaped", "quoted"])
def test_each_syntax_holds_values_to_their_schema(name):
    faults = []
    for parameters, right, wrong in CASES:
        exchange = Exchange(name, tools=tools_of(f=parameters), thinking=False)
        for arguments in right + wrong:
            text = exchange.written([("f", arguments)])
            if name == "nested" and arguments in UNTOLD:
                continue
            if exchange.allows(text) != (arguments in right):
                faults.append(("allowed" if arguments in wrong else "refused", text))
            elif arguments in right and not same(found := exchange.read(text)[2], [("f", arguments)]):
                faults.append((found, text))
    assert not faults, "\n".join(map(repr, faults))


@pytest.mark.parametrize("name", ["object", "tags", "quoted"])
def test_all_that_can_be_enforced_of_a_schema_is(name):
    def pay(amount: int, currency: Literal["EUR", "USD"], extra: set[str]): ...

    exchange, right = Exchange(name, tools=[pay]), {"amount": 5, "currency": "EUR", "extra": ["a"]}
    wrong = [{"sum": "five"}, right | {"amount": "x"}, right | {"currency": "GBP"}, right | {"extra": [1]}]
    assert [exchange.allows(exchange.written([("pay", each)])) for each in (right, *wrong)] == [True] + [
        False
    ] * 4


@pytest.mark.parametrize("name", ["object", "tags", "harmony"])
def test_optional_arguments_come_in_any_order_but_once(name):
    properties = {"start": INTEGER, "count": INTEGER} | {f"p{i}": INTEGER for i in range(600)}
    exchange, arguments = (
        Exchange(name, tools=tools_of(f={"properties": properties})),
        {"count": 1, "start": 2},
    )
    text = exchange.written([("f", {"p599": 0, **arguments})])
    assert (exchange.allows(text), exchange.read(text)[2]) == (True, [("f", {"p599": 0, **arguments})])
    assert not exchange.allows(text.replace("start", "count"))


@pytest.mark.parametrize(
    "name", available("header", "Mistral-Small-3.2-24B-Instruct-2506", "unsloth-mistral-Devstral-Small-2507")
)
def test_a_call_needs_no_id(name):
    exchange, text = Exchange(name, tools=TOOLS), '[TOOL_CALLS]weather[ARGS]{"city": "Rome"}'
    assert (exchange.allows(text), exchange.read(text)) == (True, ("", "", ROME))


@pytest.mark.parametrize("name", available("header", "mistralai-Ministral-3-14B-Reasoning-2512"))
def test_reasoning_in_brackets(name):
    text = "[THINK]Maybe 5? No.[/THINK]It is 4."
    assert Exchange(name, thinking=True).read(text) == ("Maybe 5? No.", "It is 4.", [])


FUNCTION = "<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>"
CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", available("tags", "Qwen3.5-4B"))
def test_a_call_in_reasoning_counts_only_if_the_reply_ends_with_it(name, choice):
    exchange = Exchange(name, tools=TOOLS, tool_choice=choice, thinking=True)
    for text, expected in [
        (f"I will look.\n\n{CALL}", ("I will look.", "", ROME)),
        (f"Both.\n{CALL}\n{CALL}\n", ("Both.", "", ROME * 2)),
        (f"Like {CALL} but no.\n</think>\n\n{CALL}", (f"Like {CALL} but no.", "", ROME)),
        (f"With <tool_call> tags.</think>{CALL}", ("With <tool_call> tags.", "", ROME)),
    ]:
        assert (exchange.allows(text), exchange.read(text)) == (True, expected)
    assert not exchange.allows(f"Hm.\n{CALL}".replace("city", "town"))
    assert exchange.read(f"{CALL}\n</think>\n\nNo need.") == (CALL, "No need.", [])


@pytest.mark.parametrize("name", available("tags", "Qwen3-Coder"))
@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        (FUNCTION, "", ROME),
        (f"I will look.\n{FUNCTION}\n</tool_call>", "I will look.", ROME),
        (f"{FUNCTION}\n{FUNCTION}", "", ROME * 2),
        (f"Before.\n{CALL}\nAfter.", "Before.\nAfter.", ROME),
        (f"{CALL}\n</tool_call>\n", "", ROME),
        ("Write `<tool_call>`, or <tool_call> and </tool_call> so.", None, []),
        ("Write `<function=weather>` to call it.", None, []),
        ("<function=weather> is the tag.", None, []),
        ("<function=other>\n</function> <tool", None, []),
        ("  spaces \n", None, []),
    ],
)
def test_no_text_is_lost_and_no_call_is_invented(name, text, said, calls):
    exchange = Exchange(name, tools=TOOLS, thinking=False)
    assert (exchange.allows(text), exchange.read(text)) == (True, ("", text if said is None else said, calls))
    assert exchange.allows(text.replace("city", "town")) == (not calls)


@pytest.mark.parametrize("name", available("quoted", "google-gemma-4-31B-it"))
def test_a_stray_mark_is_dropped_from_the_edges_of_the_answer(name):
    for text in ("Hello<channel|>", "<channel|>Hello", "Hello<channel|><channel|>\n"):
        assert Exchange(name).read(text) == ("", "Hello", [])
    assert Exchange(name).read("It ends with <channel|>.")[1] == "It ends with <channel|>."


@pytest.mark.parametrize("name", [name for name in OWN if name not in ("bare", "harmony")])
def test_one_call_at_most(name):
    exchange = Exchange(name, tools=TOOLS, parallel_tool_calls=False, thinking=False)
    one, two = (exchange.written(ROME * count) for count in (1, 2))
    assert exchange.allows(one)
    assert exchange.read(two) == ("", "", ROME) if name == "unescaped" else not exchange.allows(two)


def test_a_name_may_follow_its_arguments():
    text = '<tool_call>{"arguments": {"city": "Rome"}, "name": "weather"}</tool_call>'
    assert Exchange("object", tools=TOOLS).read(text) == ("", "", ROME)


@pytest.mark.parametrize("name", ["tags", "typed", "harmony"])
def test_a_continued_message_starts_within_its_answer(name):
    exchange = Exchange(name, continued="answer", tools=TOOLS)
    assert (exchange.allows(" is 4."), exchange.read(" is 4.")) == (True, ("", " is 4.", []))
    assert Exchange(name, continued="answer", regex=" is").allows(" is")


@pytest.mark.parametrize(
    ("name", "rest"),
    [("header", "[/THINK]"), ("harmony", "<|end|><|start|>assistant<|channel|>final<|message|>")],
)
def test_a_continued_message_may_start_within_its_reasoning(name, rest):
    exchange, text = Exchange(name, continued="reasoning", tools=TOOLS), f" so.{rest}Yes."
    assert (exchange.allows(text), exchange.read(text)) == (True, (" so.", "Yes.", []))


def test_a_template_whose_calls_cannot_be_read_back_is_refused():
    lossy = template(
        "<call>{{ f.name }} {{ f.arguments.values() | join(' ') }} {{ f.arguments | list }}</call>"
    )
    with pytest.raises(ValueError, match="cannot read"):
        Exchange(lossy, tools=TOOLS)
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    assert Exchange(lossy, tools=TOOLS, tool_choice="required").read(text) == ("", "", ROME)


@pytest.mark.parametrize("name", OWN)
def test_no_mark_holds_a_part_of_a_probe(name):
    for tools in (None, TOOLS):
        assert not re.search(r"[Pp]robe|Text\b|Word|Thought", repr(Exchange(name, tools=tools).plan._format))


@pytest.mark.parametrize("name", ["object", "bare"])
def test_a_call_that_a_pattern_allows_as_text_stays_text(name):
    exchange = Exchange(name, tools=TOOLS, regex="(?s).*")
    text = " " + exchange.written([("weather", {"town": 1})])
    assert exchange.read(text) == ("", text, [])


@pytest.mark.parametrize("name", ["object", "tags"])
def test_hundreds_of_tools(name):
    exchange = Exchange(name, tools=tools_of(**{f"f{i}": WEATHER for i in range(300)}), thinking=False)
    text = exchange.written([("f299", {"city": "Rome"})])
    assert accepts(exchange.matcher, text.encode(), END)
    assert exchange.read(text)[2] == [("f299", {"city": "Rome"})]


@pytest.mark.parametrize("name", OWN)
def test_a_damaged_reply_is_read_alike_in_any_pieces_and_no_allowed_call_escapes_its_schema(name):
    rng = random.Random(name)
    schema, arguments = typed_record(rng)
    exchange, schemas = Exchange(name, tools=tools_of(get=schema, weather=WEATHER)), {"get": schema}
    whole = exchange.written([("get", arguments), *ROME], content="Hi", reasoning_content="Hm")
    parts = re.findall(r"<[^<>]*>|\w+|.", whole, re.DOTALL)
    for index in range(30):
        start = rng.randrange(len(parts))
        rest = parts[start + rng.choice([0, 0, 1, 3, len(parts)]) :]
        text = "".join([*parts[:start], rng.choice(["", rng.choice(parts + PIECES)]), *rest])
        calls = exchange.read(text, whole=index % 3 > 0)[2]
        for tool, found in calls if index % 3 and exchange.allows(text) else ():
            jsonschema.validate(found, schemas.get(tool, WEATHER))


@pytest.mark.parametrize("header", ["", "<|start|>assistant", "<|start|>assistant<|channel|>final "])
def test_an_answer_without_a_whole_header_is_kept(header):
    text = f"<|channel|>analysis<|message|>hm<|end|>{header}Hello there"
    assert Exchange("harmony").read(text) == ("hm", "Hello there", [])
