"""The Jinja dialect that chat templates are written in. Slow to import, so import it on first use."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llamacore.text.templates.budget import BoundedEnvironment, LimitError, budget
from llamacore.text.templates.probes import UnusableTemplateError

_MOST_SOURCE = 200_000
_MOST_OWN_TEXT = 1 << 20  # of a prompt, beside some times what the template was given


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were trained on neither."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    if len(pattern) > 200:
        raise TemplateError("its pattern for the date is too long")
    return datetime.now().strftime(pattern)


class _Environment(BoundedEnvironment):
    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja's rewritten tracebacks are reference cycles, and probes fail as a matter of course.

        Each would keep all of the caller's variables alive, such as a model or a stream that it has dropped.
        """
        raise


# A template comes with a downloaded file, so it may neither reach Python's internals nor change its input.
_ENVIRONMENT = _Environment(
    {"tojson": _tojson}, trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)


@lru_cache(maxsize=32)
def compile_template(source: str) -> Template:
    if len(source) > _MOST_SOURCE:
        raise UnusableTemplateError(
            f"the chat template has {len(source)} characters, and may have {_MOST_SOURCE}"
        )
    try:
        return _ENVIRONMENT.from_string(_ENVIRONMENT.parse_bounded(source))
    except TemplateSyntaxError as error:
        fault = f"line {error.lineno}: {error.message}"
    except (SyntaxError, RecursionError) as error:  # Jinja leaves a stray `break` or deep nesting to Python
        fault = str(error)
    raise UnusableTemplateError(
        f"the chat template has a syntax error ({fault}); pass a sound one as chat_template"
    )


def run(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        with budget(dict(variables), len(variables["messages"])) as own:
            text = template.render(variables)
        if len(text) > _MOST_OWN_TEXT + 16 * own.given:
            raise LimitError("it makes too much text")
    except Exception as error:  # a template is a program, and can fail in any way
        kind = UnusableTemplateError if isinstance(error, LimitError) else ValueError
        raise kind(f"the chat template failed on these messages: {error}") from error
    return text
