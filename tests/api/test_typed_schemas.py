"""Any Python type as a schema. pydantic judges the replies of a random model, and jsonschema the rest."""

import dataclasses
import enum
import json
import pickle
import threading
import typing
import uuid
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field
from schemas import FINISHING, accepts
from tiny_model import END

from llamacore.runtime.request import CheckedRequest


class Colour(enum.Enum):
    red = "red"
    blue = "blue"


class Level(enum.IntEnum):
    low = 1
    high = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    good: bool = True
    kind: Literal["dog"] = "dog"


@dataclasses.dataclass
class Point:
    x: int
    colour: Colour


class Movie(typing.TypedDict):
    title: str


class Shelf(Movie, total=False):
    others: list[Movie] | None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
FIELDS = [
    Decimal,
    Annotated[Decimal, Field(max_digits=5, decimal_places=2, gt=1)],
    Annotated[Decimal, Field(max_digits=3)],
    Annotated[float, Field(gt=-1, lt=1)],
    pydantic.FiniteFloat,
    complex,
    pydantic.NaiveDatetime,
    datetime,
    time,
    timedelta,
    pydantic.PastDate,
    Annotated[date, Field(ge=date(2024, 2, 10), lt=date(2031, 1, 1))],
    set[str],
    frozenset,
    Path,
    pydantic.UUID4,
    bytes,
    Annotated[bytes, Field(max_length=2)],
    pydantic.Base64Bytes,
    pydantic.SecretStr,
    pydantic.HttpUrl,
    pydantic.AnyUrl,
    pydantic.IPvAnyAddress,
    Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=2)],
    dict[Colour, int],
    dict[Level, bool],
    dict[int, None],
    dict[bool, None],
    dict[Annotated[int, Field(ge=3, le=7)], None],
    dict[uuid.UUID, None],
    dict[Annotated[str, Field(pattern="^a+$")], int],
    Counter[Colour],
    Pet,
    list[Pet],
]


def holding(field):
    return pydantic.create_model("Order", item=field)


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: str(field)[-40:])
def test_every_finished_reply_parses(tiny, field):
    schema = holding(field)
    results = [tiny.generate("x", schema=schema, seed=seed, max_tokens=250, **FINISHING) for seed in range(8)]
    finished = [result for result in results if result.finish_reason == "stop"]
    assert len(finished) >= len(results) / 4
    assert all(isinstance(result.parsed, schema) for result in finished)


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        (Point, Point),
        (Shelf, dict),
        (list[Point], list),
        (tuple[bool, Movie], tuple),
        (Literal["yes", "no"], str),
        (Colour, Colour),
        (bool, bool),
        (Pet, Cat | Dog),
        (pydantic.TypeAdapter(set[Level]), set),
    ],
)
def test_any_type_is_a_schema(tiny, schema, kind):
    result = tiny.generate("x", schema=schema, seed=1, **FINISHING)
    assert (result.finish_reason, isinstance(result.parsed, kind)) == ("stop", True)
    if kind in (Point, dict, list):
        assert pickle.loads(pickle.dumps(result)).parsed == result.parsed


def allowed(model, schema, values):
    matcher = CheckedRequest(model._runtime, "x", {"schema": schema}).matcher
    return [value for value in values if accepts(matcher, json.dumps(value).encode(), END)]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (Shelf, [{"title": "a"}, {"title": "", "others": [{"title": "b"}]}], [{}, {"title": "", "a": 1}]),
        (Decimal, [1.5, "-0.10"], ["", "a"]),
        (Annotated[Decimal, Field(max_digits=4, decimal_places=2)], [12.34, 7], [1.234, 123]),
        (pydantic.NaiveDatetime, ["2024-02-29T10:00:00"], ["2023-02-29T10:00:00", "2024-02-01T10:00:00Z"]),
        (
            pydantic.HttpUrl,
            ["https://a.example/b?c=d#e", "http://10.0.0.1:80"],
            ["ftp://a", "http://a:70000"],
        ),
        (Annotated[date, Field(gt=date(2024, 2, 10))], ["2024-02-11", "2030-01-01"], ["2024-02-10"]),
        (dict[Colour, int], [{}, {"red": 1, "blue": 2}], [{"green": 1}]),
        (Pet, [{"kind": "cat"}, {"good": False, "kind": "dog"}], [{}, {"lives": 1}]),
    ],
)
def test_a_type_s_usual_values_are_allowed(tiny, schema, right, wrong):
    assert allowed(tiny, schema, right + wrong) == right


VALUES = [{}, {"a": 1}, {"a": "x"}, {"ab": 1}, {"a": 1, "b": 2}, {"c": 1}, [], [1], [1, 1], "a", 1]


@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": {"type": "string"}},
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "integer"}},
        {"propertyNames": {"const": "a"}, "properties": {"a": {"type": "string"}, "c": {}}},
        {"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"type": "string", "pattern": "^a"}}},
        {"propertyNames": {"maxLength": 1}},
        {"uniqueItems": False},
        {"uniqueItems": True, "maxItems": 1},
        {"properties": {"a": {}}, "unevaluatedProperties": False, "dependentRequired": {}},
        {"anyOf": [{"not": {}}, {"type": "string", "format": "path"}]},
    ],
)
def test_a_restated_schema_allows_the_same_values(tiny, schema):
    assert allowed(tiny, schema, VALUES) == list(
        filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES)
    )


def test_the_pattern_of_an_older_pydantic_s_decimal(tiny):
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    assert allowed(tiny, schema, ["1.5", "-.5", "-", ".", "", "a"]) == ["1.5", "-.5"]


def test_keys_that_would_multiply_a_schema_are_refused(tiny):
    schema = {}
    for _ in range(20):
        schema = {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    with pytest.raises(ValueError, match="too large"):
        tiny.stream("x", schema=schema)


def test_600_optional_properties(tiny):
    schema = {"properties": {f"p{i}": {"type": ["string", "integer"]} for i in range(600)}, "type": "object"}
    values = [{}, {"p0": 1, "p300": "a", "p599": 2}, {"p599": None}]
    assert allowed(tiny, schema, values) == values[:2]
    wide = pydantic.create_model("Wide", **{f"p{i}": (int | None, None) for i in range(600)})
    assert isinstance(tiny.generate("x", schema=wide, seed=0, **FINISHING).parsed, wide)


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (Annotated[set[int], Field(min_length=2)], "uniqueItems"),
        (pydantic.FutureDatetime, "formatExclusiveMinimum"),
        (pydantic.IPvAnyNetwork, "ipvanynetwork"),
        (pydantic.Json[int], "json"),
        (dict[Literal[1, 2], int], "propertyNames"),
        (Annotated[int, Field(ge=2, le=1)], "Unsatisfiable"),
        (Literal[2**60], "are rounded"),
    ],
)
def test_what_is_left_is_an_error_that_names_the_field(tiny, field, words):
    with pytest.raises(ValueError, match=f"in the field 'Order.item' of the schema, .*{words}"):
        tiny.stream("x", schema=list[holding(field)])
    with pytest.raises(ValueError, match=f"in the field 'item' of the tool 'Order', .*{words}"):
        tiny.stream([{"role": "user", "content": "a"}], tools=[holding(field)], tool_choice="required")


def test_a_field_behind_an_alias_path_is_refused(tiny):
    field = Annotated[int, Field(validation_alias=pydantic.AliasPath("a", 0))]
    with pytest.raises(ValueError, match=r"AliasPath \['a', 0\]"):
        tiny.stream("x", schema=holding(field))


@pytest.mark.parametrize("schema", ["int", 3, False, [int], len, lambda: 1, object(), threading.Thread])
def test_what_is_no_type_is_refused(tiny, schema):
    with pytest.raises(TypeError, match="schema"):
        tiny.stream("x", schema=schema)
