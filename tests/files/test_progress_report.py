import sys

import pytest

from llamacore.progress import report


def work(progress):
    with report(progress, 5, "Working", "step") as advance:
        advance(2)
        advance(3)


@pytest.mark.parametrize(
    ("progress", "place", "shown"),
    [
        (None, "pipe", False),
        (None, "terminal", True),
        (None, "notebook", True),
        (True, "pipe", True),
        (False, "terminal", False),
    ],
)
def test_where_bars_show(progress, place, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    work(progress)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Working: 100%" in err if shown else err == ""


def test_a_function_gets_done_and_total():
    calls = []
    work(lambda *call: calls.append(call))
    assert calls == [(0, 5), (2, 5), (5, 5)]


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="progress"):
        work("yes")
