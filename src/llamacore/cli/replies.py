"""Printing a reply as it is generated."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TextIO

from llamacore import Chat, Completion, Context, Reasoning, Text
from llamacore.cli import texts


class Writer(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


def user_turn(text: str, images: Sequence[Path | str]) -> list[dict[str, Any]]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts if images else text}]


@dataclass
class ReplyPrinter:
    """Prints one reply, which begins with `start`. Reasoning and notes go to standard error.

    `markdown` is rendered only on a terminal. `pieces` holds the text so far, also after an interruption.
    """

    options: dict[str, Any]
    start: str = ""
    markdown: bool = False
    timed: bool = False
    pieces: list[str] = field(default_factory=list)

    def show(self, source: Context | Chat, prompt: Any) -> None:
        if self.start:
            prompt = [*prompt, {"role": "assistant", "content": self.start}]
        with (
            source.stream(prompt, continue_final_message=bool(self.start), **self.options) as stream,
            ExitStack() as writers,
        ):
            writer, kind = None, None
            for event in chain([Text(self.start)], stream.events()):
                if isinstance(event, Reasoning | Text) and event.text:
                    if writer is None or type(event) is not kind:
                        writers.close()
                        kind = type(event)
                        writer = writers.enter_context(closing(self._writer(reasoning=kind is Reasoning)))
                    if kind is Text:
                        self.pieces.append(event.text)
                    writer.write(event.text)
            result = stream.result
        if not (self.pieces and texts.is_terminal(sys.stdout)):
            print(flush=True)
        if notes := self._notes(result):
            print("; ".join(notes), file=sys.stderr)

    def _writer(self, *, reasoning: bool) -> Writer:
        file = sys.stderr if reasoning else sys.stdout
        if self.markdown and texts.is_terminal(file):
            from llamacore.cli.markdown import MarkdownWriter

            return MarkdownWriter(file, aside=reasoning)
        return _PlainWriter(file, end="\n\n" if reasoning else "\n" * texts.is_terminal(file))

    def _notes(self, result: Completion) -> list[str]:
        usage, timings, notes = result.usage, result.timings, []
        if self.timed:
            notes.append(f"prompt: {usage.prompt_tokens} tokens at {timings.prompt_tokens_per_second:.1f}/s")
            notes.append(
                f"generated: {usage.completion_tokens} at {timings.generation_tokens_per_second:.1f}/s"
            )
            notes.append(f"seed: {result.seed}")
        if usage.dropped_tokens:
            notes.append(f"the context is full, and {usage.dropped_tokens} old tokens are forgotten")
        if result.finish_reason == "length" and usage.completion_tokens != self.options["max_tokens"]:
            notes.append("the reply was cut short by the context's size, which -c sets")
        return notes


class _PlainWriter:
    def __init__(self, file: TextIO, end: str) -> None:
        self._file, self._end, self._is_terminal = file, end, texts.is_terminal(file)

    def write(self, text: str) -> None:
        print(texts.harmless(text) if self._is_terminal else text, end="", file=self._file, flush=True)

    def close(self) -> None:
        self.write(self._end)
