"""The chat through a pseudo-terminal, and its Markdown, as pyte's emulator shows them."""

import io
import json
import os
import re
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import picture, write_image_model
from PIL import Image
from tiny_model import reciter

from llamacore import Tokenizer
from llamacore.cli import markdown

pyte = pytest.importorskip("pyte")
COLUMNS, LINES = 60, 12


class Screen:
    def __init__(self):
        self.screen = pyte.HistoryScreen(COLUMNS, LINES, history=10_000)
        self.feed = pyte.Stream(self.screen).feed

    @property
    def rows(self):
        return [*self.screen.history.top, *(self.screen.buffer[row] for row in range(LINES))]

    @property
    def text(self):
        return "\n".join("".join(row[i].data for i in range(COLUMNS)).rstrip() for row in self.rows).rstrip()

    def cell(self, word):
        row, line = next((i, line) for i, line in enumerate(self.text.split("\n")) if word in line)
        return self.rows[row][line.index(word)]


@pytest.fixture(scope="module", autouse=True)
def _terminal_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"TERM": "xterm", "COLUMNS": COLUMNS, "LINES": LINES}.items():
            patch.setenv(name, str(value))
        for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
            patch.delenv(name, raising=False)
        yield


@contextmanager
def writing(clock=None, **options):
    """By default, the clock is such that every piece is drawn."""
    file, ticks = io.StringIO(), iter(range(10**9))
    file.isatty = lambda: True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(markdown, "time", SimpleNamespace(monotonic=clock or (lambda: next(ticks) // 2)))
        yield markdown.MarkdownWriter(file, **options), file


def shown(pieces, *, close=True, **options):
    with writing(**options) as (writer, file):
        for piece in pieces:
            writer.write(piece)
        if close:
            writer.close()
    screen = Screen()
    screen.feed(file.getvalue().replace("\n", "\r\n"))
    return screen, file.getvalue()


SAMPLE = '''## Plan

Use **bold**, `code` and [a link](http://a.test).
List<String> has __init__, and 2*3*4.
[1]: http://b.test

9. nine
    - nested *well*
10. ten

```python
def f():
    """One
    two"""

    return a**b**c
```

| x | y |
|---|---|
| 1 | 2 |
'''


def test_markdown_is_rendered_and_loses_no_text():
    screen, _ = shown(re.findall(r"\s*\S{1,3}|\s+", SAMPLE))
    assert screen.text == shown([SAMPLE])[0].text
    prose, _, rest = screen.text.partition("\n\ndef f():\n")
    assert [line.strip() for line in prose.split("\n")] == [
        *("Plan", "", "Use bold, code and a link (http://a.test).", "List<String> has __init__, and 2*3*4."),
        *("[1]: http://b.test", "", "9 nine", "• nested well", "10 ten"),
    ]
    assert rest.startswith('    """One\n    two"""\n\n    return a**b**c\n\n')
    assert rest.split("\n")[-1].split() == ["1", "2"]
    assert (screen.cell("bold").bold, screen.cell("Use").bold) == (True, False)
    assert screen.cell("One").fg == screen.cell("two").fg != screen.cell("return").fg


def test_backslashes_stay_in_formulas_and_paths():
    text = r"\(a\,b \in \{1\}\) \[5\% \\ x\] \\host\share ..\..\a"
    assert shown([text])[0].text == text
    assert shown([r"\*a\* b\_c \$5 &lt;"])[0].text == "*a* b_c $5 <"


def test_an_unfinished_line_is_shown_at_once():
    assert shown(["Some **bold**", " words"], close=False)[0].text == "Some bold words"


@pytest.mark.parametrize("form", ["{} ", "{}\n", "- {}\n", "| {} |\n"])
def test_a_reply_taller_than_the_screen_appears_once(form):
    words = [f"w{n:03}" + "x" * 20 for n in range(40)]
    start = "| head |\n|---|\n" if "|" in form else ""
    screen, _ = shown([start, *map(form.format, words)])
    assert re.findall(r"w\d+x+", screen.text) == words


@pytest.mark.parametrize("table", [f"| a | b |\n|-|-|\n| {'u' * 55} | {'v' * 55} |", "| a |\n|-|\n| u | v |"])
def test_a_table_that_would_lose_text_stays_as_it_is(table):
    assert "".join(shown([table])[0].text.split()) == "".join(table.split())


@pytest.mark.parametrize("piece", ["word ", "a line\n"])
def test_the_work_grows_no_faster_than_the_reply(monkeypatch, piece):
    """A token takes a tick, and so does parsing a hundred characters."""
    parse, parsed = markdown._PARSER.parse, []
    monkeypatch.setattr(markdown._PARSER, "parse", lambda text: parsed.append(len(text)) or parse(text))
    with writing(clock=lambda: count + sum(parsed) / 100) as (writer, _):
        for count in range(400):  # noqa: B007
            writer.write(piece)
        writer.close()
    assert sum(parsed) < 400 * 100 * 0.15 + 3 * 400 * len(piece)


MARKS = ["\n", "\n\n", "\t", " ", "    ", "- ", "1. ", "> ", "# ", "```", "~~~", "py", "**", "](", "---"]
MARKS += "*_`[]<>()|\\aé漢"
ESCAPES = ["\x1b]0;title\x07", "\x1b[9J", "\x9b9J", "\x08", "&#27;[9J", "&#13;", "<http://a.test/%1b[9J>"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*MARKS, *ESCAPES]), max_size=16))
def test_only_the_writers_own_escape_sequences_reach_the_terminal(pieces):
    output = shown(pieces)[1]
    assert not re.search(r"[\0-\t\v-\x1f\x7f-\x9f]", re.sub(r"\r?\x1b\[([\d;]*m|\?25[hl]|2K|1A)", "", output))


def test_reasoning_is_set_apart():
    assert shown(["First\n\nsecond"], aside=True)[0].text == "│ First\n│\n│ second"


class Terminal(Screen):
    def __init__(self, *line):
        super().__init__()
        self.pexpect = pytest.importorskip("pexpect")
        self.child = self.pexpect.spawn(
            line[0], list(map(str, line[1:])), dimensions=(LINES, COLUMNS), encoding="utf-8"
        )
        self.screen.write_process_input = self.child.send
        self.child.delaybeforesend, self.raw = None, ""

    def wait(self, pattern):
        deadline = time.monotonic() + 300
        while not re.search(pattern, self.text, re.S):
            assert time.monotonic() < deadline, self.text
            self._read()

    def enter(self, keys, answer):
        """Types the keys, and waits for the answer and then an empty prompt."""
        known = len(self.text)
        self.child.send(keys)
        self.wait(rf"^.{{{known}}}.*{answer}.*\n>\Z")

    def status(self):
        with pytest.raises(self.pexpect.EOF):  # noqa: PT012
            for _ in range(1000):
                self._read()
        self.child.close()
        return self.child.exitstatus

    def _read(self):
        try:
            self.raw += (text := self.child.read_nonblocking(65536, 300))
        except self.pexpect.TIMEOUT:
            pytest.fail(f"nothing more comes after:\n{self.text}")
        self.feed(text)


@pytest.fixture
def start(tmp_path, monkeypatch):
    if os.name != "posix":
        pytest.skip("needs a pseudo-terminal")
    monkeypatch.chdir(tmp_path)
    terminals = []

    def run(*arguments, shell='exec "$@"'):
        line = (sys.executable, "-m", "llamacore", "chat", *arguments, "-t", 1, "--history", "history")
        terminals.append(Terminal("sh", "-c", shell, "sh", *line))
        terminals[-1].wait(r"\n>\Z")
        return terminals[-1]

    yield run
    for terminal in terminals:
        terminal.child.close(force=True)


def saved(terminal, path):
    terminal.enter(f"/save {path.name}\r", "Saved")
    return [message["content"] for message in json.loads(path.read_text())]


def test_a_conversation(start, tmp_path):
    model = reciter("- Sure\x1b[9J").write(tmp_path / "reciter.gguf")
    terminal, reply = start(model, "-sys", "Be kind"), r"\n • Sure␛\[9J"
    terminal.enter("/help\r", "/clear.*/image FILE.*/save FILE.*/exit")
    terminal.enter("/exti\r", "no command /exti")
    terminal.enter("/image a.png\r", "error")
    terminal.enter("one\\\rtwo\x1b\rthree\r", reply)
    terminal.enter("\x1b[200~/exit\rpasted\x1b[201~\r", "error: write /exit alone")
    terminal.enter("\x1b[200~/etc/hosts\rpasted\x1b[201~\r", reply)
    terminal.enter("never sent\x03", "never sent")
    turns = ["Be kind", "one\ntwo\nthree", "- Sure\x1b[9J", "/etc/hosts\npasted", "- Sure\x1b[9J"]
    assert saved(terminal, tmp_path / "a.json") == turns
    terminal.enter("/clear\r", "new conversation")
    terminal.child.send("/save a.json\r")
    terminal.wait(r"\[y/N\]\Z")
    terminal.enter("\r", "")
    assert len(json.loads((tmp_path / "a.json").read_text())) == 5
    assert saved(terminal, tmp_path / "b.json") == ["Be kind"]
    terminal.enter("last\r", reply)
    terminal.child.send("\x04")
    assert (terminal.status(), "\x1b[9J" in terminal.raw) == (0, False)
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0

    terminal = start(model, shell='"$@" | cat >out')
    terminal.child.send("\x1b[A")
    terminal.wait(r"> last\Z")
    terminal.enter("\r", "")
    terminal.child.send("/exit\r")
    assert (terminal.status(), (tmp_path / "out").read_text()) == (0, "- Sure\x1b[9J\n")


def test_images_and_a_stopped_reply(start, tmp_path):
    Image.fromarray(picture(1)).save(tmp_path / "my cat.png")
    model = write_image_model(tmp_path)
    [letter] = Tokenizer.load(model).encode("a", add_special=False)
    terminal = start(model, "-n", -1, "-c", 1_000_000, "-l", f"{letter}+99")
    terminal.enter("/image history\r", "error: the file is damaged")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 30)
    terminal.enter("/image huge\r", "error: the file .* 1,073,741,824")
    terminal.enter("/image my\\ cat.png\r", "next message")
    terminal.child.send("Look\r")
    terminal.wait("aa")
    terminal.enter("\x03", "stopped")
    [image, text], reply = saved(terminal, tmp_path / "a.json")
    assert (image["image_url"]["url"][:15], text["text"], set(reply)) == ("data:image/png;", "Look", {"a"})
