"""Markdown on a terminal, rendered while it arrives.

A terminal cannot redraw what has scrolled away, and rendering the whole reply for each token would take
quadratic time. So each line is rendered on its own and printed for good once it ends. Only the unfinished
line is drawn again and again, or the unfinished table, whose columns depend on all its rows.
"""

import re
import time
from typing import Any, TextIO

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.style import Style
from rich.syntax import Syntax
from rich.text import Text
from rich.theme import Theme

from llamacore.cli import texts

Rows = list[list[Segment]]

_FRAME_SECONDS = 0.04
_DRAWING_SHARE = 0.1  # of the time, however long the unfinished line or table is
_CODE_CONTEXT = 40  # the most lines of an unfinished string or comment that highlighting looks back on
_FENCE = re.compile(r"(?P<indent> *(?:[-*+] +|\d{1,9}[.)] +)?)(?P<marks>`{3,}|~{3,}(?!~))(?P<info>[^`]*)")
_ITEM = re.compile(r" *(?:[-*+]|\d{1,9}[.)]) ")
# Whatever needs several lines is done here. HTML and link definitions stay text, since rich would drop them.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["code", "fence", "lheading", "reference", "image", "text_join"])
_THEME = Theme({"markdown.code": "cyan"})  # without a background, which suits only dark terminals


class MarkdownWriter:
    """An `aside` is dim, has a bar at its left, and ends with a blank line."""

    def __init__(self, file: TextIO, *, aside: bool = False) -> None:
        self._console = Console(file=file, theme=_THEME)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._aside = aside
        self._line: list[str] = []  # the pieces of the unfinished one
        self._table: list[str] = []
        self._code: _Code | None = None
        self._in_list = self._has_printed = False
        self._blanks = 0  # lines that wait for a line after them
        self._next_frame = 0.0
        self._live.start()

    def write(self, text: str) -> None:
        *ended, rest = texts.harmless(text).split("\n")
        for piece in ended:
            self._end_line(piece)
        self._line.append(rest)
        if (now := time.monotonic()) >= self._next_frame:
            self._draw_unfinished()
            self._next_frame = now + max(_FRAME_SECONDS, (time.monotonic() - now) / _DRAWING_SHARE)

    def close(self) -> None:
        try:
            self._end_line("")
            self._end_table()
        finally:
            self._live.update("")
            self._live.stop()
        if self._aside and self._has_printed:
            self._console.line()

    def _end_line(self, piece: str) -> None:
        line, self._line = "".join([*self._line, piece]).expandtabs(4), []
        if self._is_row(line):
            self._table.append(line)
            return
        self._end_table()
        if self._code and self._code.ends_at(line):
            self._code = None
        elif self._code:
            if (highlighted := self._code.add(line)).plain.strip():
                self._print(self._rows(highlighted))
            else:
                self._blanks += 1
        elif fence := _FENCE.fullmatch(line):
            self._code = _Code(fence)
        elif not line.strip():
            self._blanks = int(self._has_printed)
        else:
            self._in_list = bool(_ITEM.match(line)) or (self._in_list and line.startswith(" "))
            self._print(self._prose(line))

    def _end_table(self) -> None:
        if self._table:
            lines, self._table = self._table, []
            self._print(self._tabulated(lines))

    def _is_row(self, line: str) -> bool:
        return not self._code and line.lstrip().startswith("|")

    def _draw_unfinished(self) -> None:
        self._line = ["".join(self._line)]
        line = self._line[0].expandtabs(4)
        if self._is_row(line):
            rows = self._tabulated([*self._table, line])
        elif self._table:
            rows = self._tabulated(self._table)
        elif not line.strip(" `~") or _FENCE.fullmatch(line):
            rows = []
        else:
            rows = self._rows(self._code.highlight(line)) if self._code else self._prose(line)
        shown = (self._after_blanks(rows) if rows else [])[-max(1, self._console.height - 2) :]
        self._live.update(self._segments(shown), refresh=True)

    def _print(self, rows: Rows) -> None:
        self._live.update("")
        self._console.print(self._segments(self._after_blanks(rows)), crop=False)
        self._blanks, self._has_printed = 0, True

    def _after_blanks(self, rows: Rows) -> Rows:
        return [[] for _ in range(self._blanks)] + rows

    def _segments(self, rows: Rows) -> Segments:
        segments = []
        for row in rows:
            if self._aside:
                row = list(Segment.apply_style([Segment("│ "), *row], post_style=Style(dim=True)))
            # Markdown has its own spellings of control characters, such as &#13;.
            segments += [*(Segment(texts.harmless(each.text), each.style) for each in row), Segment.line()]
        return Segments(segments)

    def _prose(self, line: str) -> Rows:
        indent = len(line) - len(line.lstrip(" "))
        if indent >= 4 and not self._in_list and not _ITEM.match(line):  # code without a fence
            return self._rows(Text(line))
        return self._rows(_markdown(_PARSER.parse(line.strip())), indent) or self._rows(Text(line))

    def _tabulated(self, lines: list[str]) -> Rows:
        tokens = _PARSER.parse("\n".join(line.strip() for line in lines))
        columns = sum(token.type == "th_open" for token in tokens)
        # The parser drops a row's extra cells, and rich shortens a word that is wider than its column.
        if columns and max(len(re.findall(r"(?<!\\)\|", line)) for line in lines) <= columns + 1:
            rows = self._rows(_markdown(tokens))
            if sum(each.text.count("…") for row in rows for each in row) == "".join(lines).count("…"):
                return rows
        return self._rows(Text("\n".join(lines)))

    def _rows(self, renderable: RenderableType, indent: int = 0) -> Rows:
        """Without blank rows or padding at the right, which would be copied with the text."""
        width = max(1, self._console.width - 2 * self._aside)
        indent = min(indent, width // 2)
        options = self._console.options.update(width=width - indent, height=None)
        rows = []
        for row in self._console.render_lines(renderable, options, pad=False):
            while row and not row[-1].text.strip():
                row.pop()
            if row:
                last = row.pop()
                rows.append([Segment(" " * indent), *row, Segment(last.text.rstrip(), last.style)])
        return rows


class _Code:
    """A fenced block."""

    def __init__(self, fence: re.Match[str]) -> None:
        self._marks, self._indent = fence["marks"], len(fence["indent"])
        self._lexer: Any = Syntax("", next(iter(fence["info"].split()), "text")).lexer
        self._syntax = Syntax("", self._lexer or "text", theme="ansi_dark", background_color="default")
        self._context: list[str] = []

    def ends_at(self, line: str) -> bool:
        marks = line.strip()
        is_fence = marks.startswith(self._marks) and not marks.strip(self._marks[0])
        return is_fence and line.index(marks) < self._indent + 4

    def highlight(self, line: str) -> Text:
        before = "".join(f"{each}\n" for each in self._context)
        text = self._syntax.highlight(before + line)[len(before) : len(before) + len(line)]
        return text if text.plain == line else Text(line)

    def add(self, line: str) -> Text:
        text = self.highlight(line)
        self._context = [*self._context[-_CODE_CONTEXT:], line]
        tokens = list(self._lexer.get_tokens("\n".join(self._context))) if self._lexer else []
        if not (tokens and re.search("String|Comment", str(tokens[-1][0]))):
            self._context = []
        return text


def _markdown(tokens: list[Token]) -> Markdown:
    for token in tokens:
        _keep_literal_marks(token.children or [])
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = tokens
    return markdown


def _keep_literal_marks(tokens: list[Token]) -> None:
    """Models mean no emphasis by `2*3*4` or `__init__`, and no escape by the backslashes of LaTeX."""
    literal: list[bool] = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "text_special":
            is_meant = token.info != "escape" or token.content in "*_`~|#$"
            token.type, token.content = "text", token.content if is_meant else token.markup
        elif token.tag in ("em", "strong"):
            if token.nesting == 1:
                in_word = before and before.type == "text" and re.match("[0-9A-Za-z)]", before.content[-1:])
                literal.append(token.markup == "__" or bool(in_word))
            if literal[-1] if token.nesting == 1 else literal.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup
