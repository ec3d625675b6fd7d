"""The chat at a terminal."""

import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.shortcuts import CompleteStyle

from llamacore import LlamacoreError, Model
from llamacore.cli import texts
from llamacore.cli.replies import ReplyPrinter, user_turn

_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.S)  # not a path such as /etc/hosts, nor a /* comment
_ALIASES = {"/quit": "/exit", "/bye": "/exit", "/?": "/help"}
_COMMANDS = {
    "/help": ("", "show this list"),
    "/clear": ("", "start a new conversation"),
    "/image": ("FILE", "add an image to your next message"),
    "/save": ("FILE", "save the conversation as JSON, or as Markdown if FILE ends in .md"),
    "/exit": ("", "leave"),
}
_KEYS = {
    "Enter": "send the message",
    "Alt-Enter": "start a new line, as does \\ before Enter",
    "Up, Ctrl-R": "recall or search earlier messages",
    "Tab": "complete a command or a file's name",
    "Ctrl-C": "stop a reply, or discard what you have typed",
    "Ctrl-D": "leave",
}


class TerminalChat:
    """`reply()` makes the printer of one reply. The `images` go with the first message."""

    def __init__(
        self, model: Model, system: str | None, reply: Callable[[], ReplyPrinter], images: list[Path]
    ) -> None:
        self._model, self._system, self._reply = model, system, reply
        self._chat = model.chat(system)
        self._images: list[str] = []  # as URLs
        self._saved: set[Path] = set()
        self._output = create_output(sys.stdout if texts.is_terminal(sys.stdout) else sys.stderr)
        for image in images:
            self._attach(image)

    def run(self, history: Path | None) -> None:
        session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            history=_history(history),
            key_bindings=_key_bindings(),
            completer=_Completer(),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=self._output,
        )
        texts.say("Type /help for commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        while True:
            try:
                texts.say("")
                if command := _COMMAND.fullmatch(text := session.prompt()):
                    self._obey(_ALIASES.get(name := command[1].lower(), name), (command[2] or "").strip())
                elif text.strip():
                    self._send(text)
            except EOFError:
                return
            except KeyboardInterrupt:
                pass
            except BrokenPipeError:
                raise
            except (LlamacoreError, OSError, ValueError) as error:
                texts.say(f"error: {error}")

    def _obey(self, name: str, argument: str) -> None:
        if name not in _COMMANDS:
            raise ValueError(
                f"there is no command {name}; see /help. To send it to the model, put a space first"
            )
        if bool(argument) != bool(takes := _COMMANDS[name][0]):
            raise ValueError(f"write {name} {takes or 'alone'}")
        match name:
            case "/help":
                lines = {f"{each} {takes}": note for each, (takes, note) in _COMMANDS.items()} | _KEYS
                texts.say("\n".join(f"{keys:13}{note}" for keys, note in lines.items()))
            case "/clear":
                self._chat, self._images, self._saved = self._model.chat(self._system), [], set()
                texts.say("This is a new conversation.")
            case "/image":
                self._attach(_path(argument))
                texts.say("The image will go with your next message.")
            case "/save":
                self._save(_path(argument))
            case "/exit":
                raise EOFError

    def _send(self, text: str) -> None:
        reply, turn, length = self._reply(), user_turn(text, self._images), len(self._chat.messages)
        try:
            with _typing_ahead(self._output):
                reply.show(self._chat, turn)
        except KeyboardInterrupt:
            if reply.pieces and len(self._chat.messages) == length:  # the user has read this much
                self._chat.messages += self._checked(
                    [*turn, {"role": "assistant", "content": "".join(reply.pieces)}]
                )
            texts.say("(stopped)")
        except (LlamacoreError, ValueError) as error:
            if self._images:  # they may be the cause, and would fail every later message too
                self._images = []
                raise ValueError(f"{error}. The message and its images were not sent") from error
            raise
        if len(self._chat.messages) > length:
            self._images = []

    def _attach(self, image: Path) -> None:
        if not self._model.takes_images:
            raise ValueError("this model has no image encoder; use one that has, or give it with --mmproj")
        try:
            [message] = self._checked(user_turn("", [image]))
        except ValueError as error:
            raise ValueError(re.sub(r"the image in messages\S*", "the file", str(error))) from None
        self._images.append(message["content"][0]["image_url"]["url"])

    def _checked(self, messages: list[dict[str, Any]]) -> list[Any]:
        """As a chat keeps them, with each image as a URL. A file that is no image raises."""
        return self._model.chat(messages=messages).messages

    def _save(self, path: Path) -> None:
        if path.is_file() and path not in self._saved:
            question: PromptSession[str] = PromptSession(output=self._output)
            if question.prompt(f"Replace {path}? [y/N] ").strip().lower() not in ("y", "yes"):
                return
        self._chat.save(path)
        self._saved.add(path)
        texts.say(f"Saved {len(self._chat.messages)} messages to {path}")


class _Completer(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not space and name.startswith("/"):
            yield from (Completion(each, -len(name)) for each in _COMMANDS if each.startswith(name))
        elif name in _COMMANDS and _COMMANDS[name][0]:
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), event)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _FileHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not cost the message
            super().store_string(string)


def _history(path: Path | None) -> History:
    if path is not None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            path.open("a+b").close()
            return _FileHistory(path)
        except OSError as error:
            warnings.warn(f"what you type is kept only for this chat: {error}", stacklevel=1)
    return InMemoryHistory()


@contextmanager
def _typing_ahead(output: Output) -> Iterator[None]:
    """Keys and pastes wait for the next prompt. Their echo would disturb the reply's redrawing."""
    if sys.platform == "win32":  # a console echoes only while it is read
        yield
        return
    import termios

    usual = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(sys.stdin, termios.TCSANOW, [*usual[:3], usual[3] & ~termios.ECHO, *usual[4:]])
    try:
        output.enable_bracketed_paste()
        output.flush()
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
        output.disable_bracketed_paste()
        output.flush()


def _path(argument: str) -> Path:
    """As it is typed, or with the quotes or backslashes that a terminal adds to a file dropped on it."""
    if sys.platform == "win32":
        return texts.path(argument.strip('"'))
    with suppress(ValueError):
        if len(words := shlex.split(argument)) == 1 and not texts.path(argument).exists():
            argument = words[0]
    return texts.path(argument)
