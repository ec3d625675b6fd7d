"""Holds a chat template, which is a program from a downloaded file, to limits on time and memory."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_CHARACTERS = 1 << 25
_SECONDS, _SECONDS_PER_MESSAGE = 2, 0.01
_INTEGER_BITS = 4096

# Methods and filters that can make far more than they are given.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "round"}
_PADDING |= {"wordwrap", "to_bytes", "translate", "urlize"}

_PERCENT = re.compile(r"%(\([^()]*\))?[-#0 +]*(\*|[0-9]*)(?:\.(\*|[0-9]*))?(.?)", re.DOTALL)
_FLOAT_CHARACTERS = 320


class LimitError(TemplateError): ...


class Budget:
    """Every value that the template makes is charged, as is any whose size is known before it is made."""

    def __init__(self, given: Any, messages: int) -> None:
        self._left, self._charges = 1 << 62, 0
        self._end = time.thread_time() + _SECONDS + _SECONDS_PER_MESSAGE * messages
        self.given = self.weight(given)
        # Some templates copy all their text for each message.
        self._left = _CHARACTERS + self.given * (64 + messages)

    def charge(self, amount: int) -> None:
        self._left -= max(amount, 0)
        self._charges += 1 + amount // 1024
        if self._left < 0:
            raise LimitError("it makes too much text")
        if self._charges >= 256:
            self._charges = 0
            if time.thread_time() > self._end:
                raise LimitError("it runs for too long")

    def weight(self, value: Any, depth: int = 0) -> int:
        """About the length of its text."""
        if isinstance(value, str | bytes):
            return len(value) + 2
        if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
            raise LimitError("it makes too large a number")
        if not isinstance(value, dict | list | tuple):
            return 32
        total = 32
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            total += depth + self.weight(item, depth + 1)
            self.charge(0)
            if total > self._left:
                break
        return total

    def foresee(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        sizes = [abs(each) if isinstance(each, int) else self.weight(each) for each in arguments]
        if name in _PADDING:
            self.charge(self.weight(subject) * max(sizes, default=1))
        elif name == "replace":
            self.charge(
                str(subject).count(str(arguments[0]) if len(arguments) > 1 else "") * max(sizes, default=0)
            )
        elif name in ("join", "sum"):
            self.charge(len(subject) * sum(sizes) + (len(subject) ** 2 if name == "sum" else 0))
        elif name == "format":
            self._foresee_percent(
                subject.decode("latin-1") if isinstance(subject, bytes) else str(subject), arguments
            )

    def _foresee_percent(self, pattern: str, arguments: Sequence[Any]) -> None:
        weight = self.weight(arguments)
        star = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
        for found in _PERCENT.finditer(pattern):
            key, width, precision, kind = found.groups()
            if kind == "(":
                raise TemplateError("it formats with parentheses in a key")
            sizes = (star if each == "*" else int(each or 0) for each in (width, precision))
            # Only a value with a key can be written more than once.
            self.charge(sum(sizes) + _FLOAT_CHARACTERS + (weight if key else 0))


_BUDGET: ContextVar[Budget] = ContextVar("budget")


@contextmanager
def budget(given: Any, messages: int) -> Iterator[Budget]:
    token = _BUDGET.set(Budget(given, messages))
    try:
        yield _BUDGET.get()
    finally:
        _BUDGET.reset(token)


def _charged(value: Any) -> Any:
    own = _BUDGET.get()
    own.charge(own.weight(value))
    return value


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its values were charged once, and may be shown any number of times


def _changed(owner: Any, name: str, method: str, *arguments: Any) -> Any:
    """`namespace.name.append(x)` or `.pop()`, on a copy, so that no value changes after it was charged."""
    if not isinstance(owner, Namespace) or not isinstance(items := getattr(owner, name, None), list):
        raise TemplateError(f"{method} is unsafe, except on a list in a namespace")
    items = list(items)
    result = getattr(items, method)(*arguments)
    owner[name] = _charged(items)
    return result


class _Rehearsal(SandboxedFormatter):
    """Charges each field of `str.format` before it is made, once any width within its spec is filled in."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        own = _BUDGET.get()
        own.charge(own.weight(value) + sum(map(int, re.findall(r"\d+", format_spec))))
        return _charged(super().format_field(value, format_spec))


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {name: _bounded(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"charged": _charged, "changed": _changed}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def parse_bounded(self, source: str) -> nodes.Template:
        tree: nodes.Template = _Charging().visit(self.parse(source))
        tree.set_environment(self)
        return tree

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        own = _BUDGET.get()
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            own.charge(count * own.weight(repeated) if isinstance(repeated, Sequence) else 0)
        elif operator == "**" and isinstance(right, int) and right > 64:
            raise LimitError("it makes too large a number")
        elif operator == "%" and isinstance(left, str | bytes):
            own.foresee("format", left, right if isinstance(right, tuple) else [right])
        return _charged(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *(value for name, value in named.items() if not name.startswith("_"))]
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join" and len(arguments) == 1:
            arguments = (list(arguments[0]),)
            subject, given = arguments[0], [subject]
        if name in ("format", "format_map") and isinstance(subject, str):
            fields = named if name == "format" or not arguments else arguments[0]
            _Rehearsal(self).vformat(subject, _charged(arguments), fields)
        else:
            _BUDGET.get().foresee(name, subject, _charged(given))
        return _charged(super().call(context, function, *arguments, **named))


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def bounded(*arguments: Any, **named: Any) -> Any:
        if name in ("join", "sum") or (name == "tojson" and isinstance(arguments[first], Iterator)):
            arguments = (*arguments[:first], list(arguments[first]), *arguments[first + 1 :])
        _BUDGET.get().foresee(name, arguments[first], [*arguments[first + 1 :], *named.values()])
        return _charged(function(*arguments, **named))

    return bounded


class _Charging(NodeTransformer):
    """Charges what neither a call, a filter nor an operator makes, and each iteration of a loop."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **named: Any) -> Any:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = list(map(_wrapped, node.nodes))
        elif isinstance(node, nodes.For):
            node.test = node.test and _wrapped(node.test)
            node.body.insert(
                0, nodes.ExprStmt(_wrapped(nodes.Const(0, lineno=node.lineno)), lineno=node.lineno)
            )
        elif isinstance(node, nodes.Call):
            return _on_a_copy(node)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        return _wrapped(node) if is_slice or is_tuple or isinstance(node, nodes.List | nodes.Dict) else node


def _on_a_copy(call: nodes.Call) -> nodes.Expr:
    match call.node:
        case nodes.Getattr(node=nodes.Getattr(node=owner, attr=name), attr="append" | "pop" as method):
            arguments = [nodes.Const(name), nodes.Const(method), *call.args]
            return nodes.Filter(owner, "changed", arguments, [], None, None, lineno=call.lineno)
    return call


def _wrapped(node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, "charged", [], [], None, None, lineno=node.lineno)
