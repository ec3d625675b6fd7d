"""`schema`, `regex` and `grammar`, against jsonschema, `re`, and grammars' languages written out."""

import calendar
import itertools
import json
import pickle
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from cache import record_steps
from schemas import FINISHING, accepts, forcing, random_schema
from scripts import script
from tiny_model import END, TinyModel
from vocabularies import spm

from llamacore import Model, Request
from llamacore.runtime.request import CheckedRequest
from llamacore.text.constraints import matcher as matchers

ASK = [{"role": "user", "content": "Ann is 31 and lives in Rome. Answer in JSON."}]


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: Literal["Paris", "Rome"]


def test_generated_schemas_validate_or_are_refused_beforehand(tiny):
    rng, outcomes = random.Random(0), []
    for seed in range(260):
        schema = random_schema(rng)
        try:
            stream = tiny.stream(
                "x", schema=schema, seed=seed, max_tokens=1500, overflow="shift", **FINISHING
            )
        except ValueError as error:
            outcomes.append("refused" if "cannot be enforced" in str(error) else error)
            continue
        jsonschema.validate(stream.result.parsed, schema)
        assert stream.result.parsed == json.loads(stream.result.text)
        outcomes.append(stream.result.finish_reason)
    assert (set(outcomes), outcomes.count("stop") >= 200) == ({"stop", "refused"}, True)


def test_a_pydantic_class_on_a_real_model(smol):
    result = smol.generate(ASK, schema=Person, temperature=0)
    assert result.parsed == Person(name="Ann", age=31, city="Rome")
    assert pickle.loads(pickle.dumps(result)).parsed == result.parsed
    for cut in ({"max_tokens": 5}, {"stop": "age"}):
        assert smol.generate(ASK, schema=Person, temperature=0, **cut).parsed is None


def test_a_class_s_own_validator_raises_and_the_text_is_kept(tiny):
    class Never(pydantic.BaseModel):
        x: Literal[1]

        @pydantic.field_validator("x")
        def refuse(cls, _):
            raise ValueError("never")

    result = tiny.generate("x", schema=Never)
    assert json.loads(result.text) == {"x": 1}
    with pytest.raises(pydantic.ValidationError, match="never"):
        _ = result.parsed


@pytest.mark.parametrize("pattern", [r"\d{3}-\d{4}", "^(yes|no)$", r"[é🦙/]{3}\n", " a", ""])
def test_a_regex_matches_the_whole_text(tiny, tmp_path, pattern):
    spaced = TinyModel()  # its vocabulary puts a space before a text, which a reply then loses
    spaced.keys = {k: v for k, v in spaced.keys.items() if "tokenizer" not in k} | spm({"▁a": 0.0})
    spaced.resize(261)
    for model in (tiny, Model(spaced.write(tmp_path / "m.gguf"))):
        for seed in range(5):
            result = model.generate(ASK, regex=pattern, seed=seed)
            assert (bool(re.fullmatch(pattern, result.text)), result.finish_reason) == (True, "stop")


def test_forced_characters_stream_whole(smol):
    assert list(smol.stream("x", grammar=forcing("🦙鱻é"))) == ["🦙", "鱻", "é"]
    for limit in range(1, 6):
        options = {"grammar": forcing("🦙鱻é"), "max_tokens": limit, "seed": 0}
        assert "".join(smol.stream("x", **options)) == smol.generate("x", **options).text


def test_escapes_classes_comments_and_lark(tiny):
    gbnf = '\ufeff# a note\r\nroot ::= "\\u00e9\\x41\\U0001F999\\"\\\\\\n" ('
    gbnf += "\r\n  [\\]] # more\r\n) my-x{2} [&&~-]{0}\r\nmy-x ::= [-]"
    assert tiny.generate("x", grammar=gbnf).text == 'éA🦙"\\\n]--'
    assert tiny.generate("x", grammar='start: "a" N\nN: /7{3}/').text == "a777"


def random_grammar(rng):
    """As GBNF, and as the set of its texts over `abc` with up to four letters."""
    languages = {name: set() for name in ("root", "x", "y")}

    def joined(first, second):
        return {a + b for a in first for b in second if len(a + b) <= 4}

    def repeated(part, least, most):
        found, power = set(), {""}
        for count in range(most + 1):
            found, power = found | (power if count >= least else set()), joined(power, part())
        return found

    def node(depth):
        kind = rng.choice(["text", "class", "rule"] + ["series", "choice", "repeat"] * 2 * (depth < 2))
        if kind == "text":
            text = rng.choice(["", "a", "b", "ab", "ba"])
            return f'"{text}"', lambda: {text}
        if kind == "class":
            spelled, letters = rng.choice([("[ab]", "ab"), ("[^a]", "bc"), (".", "abc"), ("[c]", "c")])
            return spelled, lambda: set(letters)
        if kind == "rule":
            name = rng.choice(list(languages))
            return name, lambda: languages[name]
        (a, first), (b, second) = node(depth + 1), node(depth + 1)
        if kind == "repeat":
            mark, least, most = rng.choice([("*", 0, 4), ("+", 1, 4), ("?", 0, 1), ("{2,3}", 2, 3)])
            return f"({a}){mark}", lambda: repeated(first, least, most)
        if kind == "series":
            return f"{a} {b}", lambda: joined(first(), second())
        return f"({a} | {b})", lambda: first() | second()

    rules = {name: node(0) for name in languages}
    while languages != (grown := {name: language() for name, (_, language) in rules.items()}):
        languages |= grown
    return "\n".join(f"{name} ::= {body}" for name, (body, _) in rules.items()), languages["root"]


def test_gbnf_allows_its_language_and_nothing_else(tiny):
    rng, tested = random.Random(0), 0
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abc", repeat=length)]
    greedy = (
        'root ::= w x\nw ::= [a-z]+\nx ::= "a" x | "a"',
        {text for text in texts if re.fullmatch(".+a", text)},
    )
    left = 'root ::= root "a" | "b"', {"b", "ba", "baa", "baaa"}
    for grammar, language in [greedy, left, *(random_grammar(rng) for _ in range(500))]:
        try:
            matcher, tested = CheckedRequest(tiny._runtime, "x", {"grammar": grammar}).matcher, tested + 1
        except ValueError as error:
            assert "never ends" in str(error)  # noqa: PT017
        else:
            assert {text for text in texts if accepts(matcher, text.encode(), END)} == language, grammar
    assert tested > 300


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"schema": {"type": "string", "pattern": "^(a$"}}, ValueError, "unclosed group"),
        ({"schema": {"type": "array", "uniqueItems": True}}, ValueError, "uniqueItems"),
        ({"schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, ValueError, "uniqueItems"),
        ({"schema": {"$ref": "#"}}, ValueError, "no text can complete it"),
        ({"schema": {"$ref": "other.json"}}, ValueError, "other.json"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, ValueError, "Unsatisfiable"),
        ({"schema": {"minProperties": 2}}, ValueError, "minProperties"),
        ({"schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, ValueError, "more than 64 deep"),
        ({"schema": {"const": 2**53 + 1}}, ValueError, "const cannot be enforced with 9007199254740993"),
        ({"schema": {"items": {"enum": [{"a": [-(2**60)]}]}}}, ValueError, "enum cannot be enforced"),
        ({"schema": {"type": "integer", "exclusiveMinimum": 2**53}}, ValueError, "are rounded"),
        ({"schema": pydantic.BaseModel}, TypeError, "not BaseModel itself"),
        ({"schema": "{}"}, TypeError, "dict or a pydantic class"),
        ({"regex": "a(?=b)"}, ValueError, "look-around"),
        ({"regex": "a" * 100_001}, ValueError, "may have 100000"),
        ({"grammar": 'root ::= root "a"'}, ValueError, "no text can complete it"),
        ({"grammar": 'root ::= "a" root'}, ValueError, "no text can complete it"),
        ({"grammar": 'root ::= "a"\nx ::= y'}, ValueError, "line 2: there is no rule 'y'"),
        ({"grammar": 'x ::= "a"'}, ValueError, "no rule 'root'"),
        ({"grammar": 'root ::= "a'}, ValueError, "not finished"),
        ({"grammar": "root ::= " + "(" * 5000}, ValueError, "too deeply"),
        ({"grammar": "start: nothing"}, ValueError, "nothing"),
        ({"grammar": 'root ::= "a"', "regex": "a"}, ValueError, "together"),
        ({"regex": "a", "ignore_eos": True}, ValueError, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_an_error_before_generation(tiny, options, error, words):
    with pytest.raises(error, match=words):
        tiny.stream("x", **options)


def allowed(model, schema, texts):
    matcher = CheckedRequest(model._runtime, "x", {"schema": schema}).matcher
    return [text for text in texts if accepts(matcher, text.encode(), END)]


def test_no_number_passes_a_bound(tiny):
    sizes = ["0", "0.0", "0.0000001", "0.25", "0.5", "0.50", "0.7", "1", "1.0", "1.125", "1.5", "2", "3"]
    texts = [sign + size for sign in ("", "-") for size in sizes]
    for (low, high), lower, upper in itertools.product(
        itertools.combinations([-1.5, -1, -0.5, 0, 0.5, 1, 1.5], 2),
        ["minimum", "exclusiveMinimum"],
        ["maximum", "exclusiveMaximum"],
    ):
        schema = {"type": "number", lower: low, upper: high}
        valid = {text for text in texts if jsonschema.Draft202012Validator(schema).is_valid(float(text))}
        found = set(allowed(tiny, schema, texts))
        assert found <= valid, schema
        assert set(map(float, found)) == set(map(float, valid)), schema


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}, ["0.1"], ["0", "-0"]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, ["0.1"], ["0"]),
        ({"exclusiveMinimum": 0.5}, ["0.51"], ["0.5", "0.5" + "0" * 20 + "1"]),
        ({"exclusiveMinimum": 0, "minimum": 2}, ["2"], ["1"]),
        ({"exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25}, ["0.25"], ["0", "0.3"]),
        ({"type": "integer", "exclusiveMinimum": -0.0, "exclusiveMaximum": 2}, ["1"], ["0", "-0", "2"]),
        ({"const": 2**53 - 1, "default": {"maximum": 2**60}}, [str(2**53 - 1)], [str(2**53)]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, ["7", "-7"], [str(2**63)]),
        ({"type": "number", "minimum": -1e308, "exclusiveMaximum": 1e308}, ["7.5", "-7"], ["1e309"]),
        ({"const": {"exclusiveMinimum": 0}}, ['{"exclusiveMinimum": 0}'], ["{}"]),
        ({"properties": {"a": {"type": "integer"}}}, ['{"a": 1, "b": "\\n"}'], ['{"a": 1, "\\u0061": "x"}']),
        ({"patternProperties": {"^a": {"type": "integer"}}}, ['{"a": 1}'], ['{"\\u0061": "x"}']),
        ({"type": "string"}, ['"\\u001b"', '"\\u00e9\\ud83e\\udd99"'], ["1", '"\\ud83e"']),
        ({"format": "time"}, ['"23:59:59Z"'], ['"10:10:60Z"']),
        ({"format": "date", "pattern": "^2"}, ['"2024-02-29"'], ['"1996-02-29"', '"2023-02-29"']),
    ],
)
def test_the_edges_of_a_schema(tiny, schema, right, wrong):
    assert allowed(tiny, schema, right + wrong) == right


@pytest.mark.parametrize(("name", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_a_date_is_in_the_calendar(tiny, name, time):
    texts = {}
    for year, month, day in itertools.product(
        [0, 4, 1900, 1996, 2000, 2023], [1, 2, 4, 12], [9, 28, 29, 30, 31]
    ):
        text = f'"{year:04}-{month:02}-{day:02}{time}"'
        texts[text] = year > 0 and day <= calendar.monthrange(year, month)[1]
    assert allowed(tiny, {"type": "string", "format": name}, texts) == [t for t in texts if texts[t]]


def test_a_recursive_schema(tiny):
    schema = {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}
    results = [tiny.generate("x", schema=schema, seed=seed, **FINISHING).parsed for seed in range(12)]
    for result in results:
        jsonschema.validate(result, schema)
    assert any(results)


def test_long_chains_of_rules_do_not_overflow_a_stack(tiny_file):
    code = """
        model = llamacore.Model(path)
        def run():
            for count in (2000, 5000):
                depths = enumerate([10, 0, 0, 0, 0] * (count // 5))
                rules = (f'A{i}: {"(B " * depth}A{i + 1}{")?" * depth}' for i, depth in depths)
                lark = "\\n".join(["start: A0", 'B: "b"', *rules, f'A{count}: "a"'])
                chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2 * count)}
                chain[str(2 * count)] = {}
                for options in ({"grammar": lark}, {"schema": {"$ref": "#/$defs/0", "$defs": chain}}):
                    try:
                        print(model.generate("x", max_tokens=2, **options).usage.prompt_tokens)
                    except ValueError:
                        print("refused")
        threading.stack_size(1 << 20)
        threading.Thread(target=run).start()
        """
    assert script(code, tiny_file).split() == ["1", "1", "refused", "refused"]


def test_batches_and_drafts_change_nothing(smol):
    cases = [{"schema": Person}, {"regex": "(The cat sat\\. ){6}"}, {}, {"schema": Person, "temperature": 1}]
    common = {"seed": 3, "max_tokens": 50, "logprobs": 1}
    alone = [smol.generate(ASK, draft=None, **common | case) for case in cases]
    assert smol.generate_many([Request(ASK, **case) for case in cases], **common) == alone
    with Model(smol.path) as model:
        steps = record_steps(model)
        for draft in ("auto", smol):
            assert [model.generate(ASK, draft=draft, **common | case) for case in cases[:2]] == alone[:2]
        assert len(steps) < sum(len(result.tokens) for result in alone[:2]) * 1.5


def test_a_matcher_that_fails_ends_its_own_request_with_an_error(tiny):
    """llguidance finds a rule that cannot begin only when it gets there."""
    dead_end = 'start: "abc" loop\nloop: loop "x"'
    bad, good = tiny.generate_many(
        [Request("x", grammar=dead_end), Request("x", regex="a{9}")], return_exceptions=True
    )
    assert (type(bad), "no text can complete it" in str(bad), good.text) == (ValueError, True, "a" * 9)


def test_an_interrupt_between_any_two_masks_loses_nothing(tiny, monkeypatch):
    request = CheckedRequest(tiny._runtime, "x", {"regex": "abcdef"})
    expected = [request.matcher.mask(list(b"abcdef"[:count])) for count in range(6)]
    matcher = CheckedRequest(tiny._runtime, "x", {"regex": "abcdef"}).matcher
    for count in range(6):
        with monkeypatch.context() as patch:
            patch.setattr(matchers, "_checked_mask", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
            with pytest.raises(KeyboardInterrupt):
                matcher.mask(list(b"abcdef"[:count]))
        assert matcher.masks(list(b"abcdef"[:count]), list(b"abcdeX"[count:])) == expected[count:]
