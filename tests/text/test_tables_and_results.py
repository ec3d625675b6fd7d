"""Other libraries' data: tables where a list is due, and any value as a tool's result."""

import dataclasses
import datetime
import enum
import json

import numpy as np
import pydantic
import pytest

from llamacore import ToolCall


@pytest.mark.parametrize(("library", "maker"), [("pandas", "DataFrame"), ("pyarrow", "table")])
def test_a_table_is_refused_and_its_column_is_taken(tiny, library, maker):
    texts = ["a", "bc"]
    table = getattr(pytest.importorskip(library), maker)({"text": texts})
    for call in (
        lambda given: tiny.embed(given, pooling="mean").tolist(),
        lambda given: tiny.generate_many(given, max_tokens=2, seed=0),
        tiny.tokenizer.encode_documents,
    ):
        with pytest.raises(TypeError, match="pass the column"):
            call(table)
        assert call(table["text"]) == call(texts)


def test_the_numbers_of_columns_are_not_token_ids(tiny):
    with pytest.raises(TypeError, match="pass the column"):
        tiny.generate(pytest.importorskip("pandas").DataFrame([[5, 6]]), max_tokens=1)


class Weather(pydantic.BaseModel):
    city: str
    deg: int


@dataclasses.dataclass
class Reading:
    when: datetime.datetime
    values: np.ndarray


class Sky(str, enum.Enum):
    CLEAR = "clear"


def content(value):
    return ToolCall("id", "f", {}, "{}").result(value)["content"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Weather(city="Roma é", deg=21), '{"city": "Roma é", "deg": 21}'),
        (np.int64(2), "2"),
        ([np.bool_(False), np.float32(0.5), np.array([]), (1,), {2}], "[false, 0.5, [], [1], [2]]"),
        ({np.int64(1): Sky.CLEAR, "nan": np.nan}, '{"1": "clear", "nan": null}'),
        (
            Reading(datetime.datetime(2024, 1, 2, 3), np.eye(1)),
            '{"when": "2024-01-02T03:00:00", "values": [[1.0]]}',
        ),
        (np.array(["2024-01-02"], "datetime64[ns]"), '["2024-01-02T00:00:00.000000000"]'),
        (datetime.date(2024, 1, 2), '"2024-01-02"'),
        ({"error": ValueError("no")}, '{"error": "no"}'),
        (b"\xff", "\"b'\\\\xff'\""),
        (Sky.CLEAR, "clear"),
        ("a 'text'", "a 'text'"),
    ],
)
def test_a_result_is_json(value, expected):
    assert (content(value), type(content(value))) == (expected, str)


def test_a_table_as_a_result_has_all_its_rows():
    rows = [{"n": n, "text": "a"} for n in range(100)]
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    for table in (pandas.DataFrame(rows), pyarrow.Table.from_pylist(rows)):
        assert json.loads(content(table)) == rows
    assert content(pandas.Series({"a": 1})) == '{"a": 1}'
    assert (
        content([pandas.Timestamp("2024-01-02"), pandas.NaT, pandas.NA])
        == '["2024-01-02T00:00:00", null, null]'
    )
