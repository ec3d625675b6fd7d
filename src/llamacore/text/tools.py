"""Tools as users give them, as definitions or Python callables, and which of them a reply may call."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from llamacore.arguments import listed
from llamacore.text.schemas.parts import subschemas
from llamacore.text.schemas.restate import restated
from llamacore.text.schemas.typed import adapter_of, typed_schema

Tools: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]]

# Those of OpenAI's forms, and the two that describe a result, which some templates show.
_KEYS = ("name", "description", "parameters", "strict", "type", "return", "response")
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # what Anthropic and MCP call the parameters
# Anthropic's and MCP's notes for the host, which no model sees.
_HINTS = ("cache_control", "title", "annotations", "outputSchema", "icons", "execution", "meta", "_meta")
_KEYWORDS_WITH_A_SCHEMA = (
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)


def definitions(tools: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, with a description and parameters, on which templates rely."""
    found: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate([] if tools is None else listed("tools", tools)):
        function = _described(tool) if callable(tool) else _function_of(tool, f"tools[{index}]")
        name, parameters = function.get("name"), function.get("parameters")
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
            raise ValueError(f"tools[{index}] needs a name of letters, digits and any of _-.:/, not {name!r}")
        if name in found:
            raise ValueError(f"two tools have the name {name!r}")
        parameters = {"type": "object", "properties": {}} if parameters is None else parameters
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise ValueError(f"the parameters of the tool {name!r} must be the JSON Schema of an object")
        for key, value in () if "properties" in parameters else parameters.items():
            is_schema = isinstance(value, Mapping) and isinstance(value.get("type"), str)
            if is_schema and key not in _KEYWORDS_WITH_A_SCHEMA:
                raise ValueError(f"the tool {name!r} has its argument {key!r} outside of 'properties'")
        complete = {**function, "description": function.get("description") or "", "parameters": parameters}
        found[name] = {"type": "function", "function": complete}
    return list(found.values())


def _function_of(tool: Any, where: str) -> dict[str, Any]:
    """A key that would be ignored is an error, since the model would not learn what it says."""
    given = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(given, Mapping):
        raise TypeError(f"{where} must be a function or an OpenAI-style definition, not {tool!r}")
    if tool.get("type") not in (None, "function"):
        raise ValueError(f"{where} has the type {tool['type']!r}; only 'function' is supported")
    function: dict[str, Any] = {}
    outer = {} if given is tool else {key: tool[key] for key in tool if key not in ("type", "function")}
    for key, value in (*given.items(), *outer.items()):
        known = "parameters" if key in _SCHEMA_KEYS else key
        if value is None or key in _HINTS:
            continue
        if known not in _KEYS:
            raise ValueError(
                f"{where} has the unknown key {key!r}; give its name, description and parameters"
            )
        if function.setdefault(known, value) != value:
            raise ValueError(f"{where} has two values for {known!r}; remove {key!r}")
    return function


def choose(tools: list[dict[str, Any]], choice: Any) -> tuple[list[dict[str, Any]], bool]:
    """The functions that may be called, and whether one must be."""
    functions = [tool["function"] for tool in tools]
    if choice is None or choice in ("auto", "none"):
        return [] if choice == "none" else functions, False
    if isinstance(choice, Mapping) and isinstance(choice.get("function"), Mapping):
        choice = choice["function"].get("name")
    name = _name_of(choice) if callable(choice) else choice
    if chosen := [function for function in functions if name in ("required", function["name"])]:
        return chosen, True
    names = ", ".join(function["name"] for function in functions) or "there are none"
    raise ValueError(
        f"tool_choice must be 'auto', 'none', or 'required' or a name among the tools ({names}), not {name!r}"
    )


def schema_of(function: Mapping[str, Any]) -> dict[str, Any]:
    """Of its arguments, which are only those that it lists unless it says otherwise."""
    schema = restated({**function["parameters"], "type": "object"})
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, Mapping | None) or not isinstance(required, list):
        raise ValueError(
            f"the tool {function['name']!r} needs a dict of properties and a list of required ones"
        )
    plain = not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    if plain and properties is not None and all(str(key) in properties for key in required):
        schema.setdefault("additionalProperties", False)
    return schema


def implementations(tools: Any) -> dict[str, Callable[..., Any]]:
    """Those of the tools that can be run, by name."""
    return {_name_of(tool): tool for tool in (() if tools is None else tools) if callable(tool)}


def called(function: Callable[..., Any], arguments: str) -> Any:
    """What it returns for these arguments, which are JSON. A class gives an instance."""
    if inspect.isclass(function):
        return adapter_of(function).validate_json(arguments)
    return function(**adapter_of(_plain(function)).validate_json(arguments))


def _name_of(function: Callable[..., Any]) -> str:
    layers = _layers(function)
    return next((each.__name__ for each in layers if hasattr(each, "__name__")), type(layers[-1]).__name__)


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    name = _name_of(function)
    schema = typed_schema(function if inspect.isclass(function) else _plain(function), f"the tool {name}")
    schema.pop("description", None)  # a class's docstring, a second time
    for part in list(subschemas(schema)):
        part.pop("title", None)
    return {
        "name": name,
        "description": next(filter(None, map(_doc, _layers(function))), ""),
        "parameters": schema,
    }


def _layers(function: Any) -> list[Any]:
    """Itself, and then what each partial or decorator wraps."""
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return [function, *(_layers(inner) if inner else ())]


def _doc(layer: Any) -> str | None:
    """Its own: not that of `partial`, nor one that a class inherits from `BaseModel`."""
    if layer.__doc__ == partial.__doc__ or (inspect.isclass(layer) and not layer.__doc__):
        return None
    return inspect.getdoc(layer)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the arguments still to be given, which it returns. pydantic takes no other callable."""
    layers = _layers(function)
    bound = {name for each in layers if isinstance(each, partial) for name in each.keywords}
    if isinstance(function, partial):  # `update_wrapper` would hide its arguments from `signature`
        function = partial(function.func, *function.args)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in bound]

    def plain(**arguments: Any) -> dict[str, Any]:
        return arguments

    vars(plain)["__signature__"] = inspect.Signature(parameters)
    plain.__annotations__ = {
        each.name: each.annotation for each in parameters if each.annotation is not each.empty
    }
    plain.__module__ = layers[-1].__module__  # where annotations that are strings are looked up
    return plain
