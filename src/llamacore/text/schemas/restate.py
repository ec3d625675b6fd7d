"""Says in keywords that llguidance has what a schema says in others. No value is allowed that was not."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from llamacore.text.schemas.parts import NOTES, copied, subschemas, target_of

Json = dict[str, Any]
Follow = Callable[[Json], Json]

_SPARE_CHARACTERS = 2_000_000

_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAYS = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAYS}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_DECIMAL = r"(0|[1-9][0-9]*)(\.[0-9]+)?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_HOST = rf"(({_LABEL}\.)*[A-Za-z]({_LABEL}|(-[A-Za-z0-9]+)*)|({_OCTET}\.){{3}}{_OCTET})"
_PORT = "([1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_IN_URL = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
_URL = (
    f"(([a-eg-z][a-z0-9+]*|ftps?)://([A-Za-z0-9._-]+(:[A-Za-z0-9._-]+)?@)?{_HOST}(:{_PORT})?([/?]{_IN_URL}*)?"
    f"|(file:///|mailto:|urn:|tel:|data:)[A-Za-z0-9]{_IN_URL}*)(#{_IN_URL}*)?"
)


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str, variant: str) -> str:
    return f"H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}".replace("H", "[0-9a-fA-F]")


# The formats that llguidance lacks. Those without a pattern allow any string.
_FORMATS = {
    **dict.fromkeys(("path", "file-path", "directory-path", "binary", "password"), ""),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "date-time-local": f"{DATE}T{_TIME}",
    "time-local": _TIME,
    "decimal": f"-?{_DECIMAL}",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "complex": f"-?{_DECIMAL}(j|[+-]{_DECIMAL}j)?",
    "byte": _base64("+/"),
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "hex": "([0-9a-fA-F]{2})*",
    "url": _URL,
}
_KEY_FORMATS = _FORMATS | {"uuid": _uuid("H", "H"), "date": DATE, "date-time": f"{DATE}T{_TIME}Z"}
_NO_EFFECT: Json = {
    "uniqueItems": False,
    "unevaluatedProperties": True,
    "unevaluatedItems": True,
    "dependentRequired": {},
    "dependentSchemas": {},
    "dependencies": {},
    "minProperties": 0,
}
DATE_BOUNDS = ("formatMinimum", "formatExclusiveMinimum", "formatMaximum", "formatExclusiveMaximum")
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
_NOT_ONLY_SIGNS = "^(?!^[-+.]*$)"  # how pydantic 2.12 begins the pattern of a Decimal


def restated(schema: Mapping[str, Any]) -> Json:
    """A copy. What has no other wording stays as it is."""
    root: Json = copied(schema)
    parts, room = list(subschemas(root)), 10 * len(str(root)) + _SPARE_CHARACTERS

    def follow(part: Json) -> Json:
        """What it refers to, or itself. Through references, the work could grow faster than the schema."""
        nonlocal room
        target = target_of(part, root) or part
        room -= len(str(target))
        if room < 0:
            raise ValueError("the schema's propertyNames or discriminators make it too large")
        return target

    for part in reversed(parts):
        _restate_keys(part, follow)
    for part in parts:
        _drop_what_has_no_effect(part)
        _restate_string(part)
        _restate_date_bounds(part)
        _restate_tagged_union(part, follow)
    return copied(root)  # type: ignore[no-any-return]


def add_pattern(part: Json, pattern: str) -> None:
    if "pattern" not in part:
        part["pattern"] = pattern
    elif isinstance(part.setdefault("allOf", []), list):
        part["allOf"].append({"pattern": pattern})


def _drop_what_has_no_effect(part: Json) -> None:
    for keyword in [key for key, value in _NO_EFFECT.items() if key in part and part[key] == value]:
        del part[keyword]
    if part.get("maxItems") in (0, 1):
        part.pop("uniqueItems", None)
    if "unevaluatedProperties" in part and not part.keys() & _COMBINING:
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))
    if isinstance(cases := part.get("anyOf"), list):  # Zod writes this case for an optional value
        part["anyOf"] = [case for case in cases if case != {"not": {}}] or cases


def _restate_string(part: Json) -> None:
    if isinstance(pattern := part.get("pattern"), str) and pattern.startswith(_NOT_ONLY_SIGNS):
        part["pattern"] = "^" + pattern.removeprefix(_NOT_ONLY_SIGNS)
        add_pattern(part, "^[-+.0-9]*[0-9][.0-9]*$")
    if (name := str(part.get("format"))) in _FORMATS:
        del part["format"]
        if _FORMATS[name]:
            add_pattern(part, f"^{_FORMATS[name]}$")
    elif name == "ipvanyaddress" and "anyOf" not in part:
        del part["format"]
        part["anyOf"] = [{"format": "ipv4"}, {"format": "ipv6"}]


def _restate_date_bounds(part: Json) -> None:
    """Dates compare as their texts do: by the first digit in which they differ."""
    for keyword in DATE_BOUNDS:
        if part.get("format") == "date" and re.fullmatch(DATE, bound := str(part.get(keyword))):
            del part[keyword]
            cases = [] if "Exclusive" in keyword else [bound]
            for place, digit in enumerate(bound):
                lower, _, higher = "0123456789".partition(digit)
                if digit != "-" and (others := higher if "Minimum" in keyword else lower):
                    cases.append(f"{bound[:place]}[{others}]")
            add_pattern(part, f"^({'|'.join(cases)})")


def _restate_tagged_union(part: Json, follow: Follow) -> None:
    """Once each case has to have its tag, at most one can match."""
    match part:
        case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}} if "anyOf" not in part:
            cases, pending = {}, list(part["oneOf"])
            while pending:
                case = pending.pop()
                case = follow(case) if isinstance(case, dict) else {}
                if id(case) not in cases:
                    cases[id(case)] = case
                    pending += [each for key in ("oneOf", "anyOf") for each in _list(case.get(key))]
            objects = [case for case in cases.values() if not case.keys() & {"oneOf", "anyOf"}]
            if all(_has_fixed_tag(case, tag, follow) for case in objects):
                for case in objects:
                    case["required"] = list(dict.fromkeys([*map(str, _list(case.get("required"))), tag]))
                part["anyOf"] = part.pop("oneOf")


def _has_fixed_tag(case: Json, tag: str, follow: Follow) -> bool:
    field = case["properties"].get(tag) if isinstance(case.get("properties"), dict) else None
    return isinstance(field, dict) and bool(follow(field).keys() & {"const", "enum"})


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _restate_keys(part: Json, follow: Follow) -> None:
    """`propertyNames` becomes `properties` if it lists the keys, or else `patternProperties`."""
    names = {} if part.get("propertyNames") is True else part.get("propertyNames")
    if not isinstance(names, dict):
        return
    if (target := follow(names)) is not names:
        names = target | {key: names[key] for key in names if key != "$ref"}
    names = {key: names[key] for key in names.keys() - NOTES if (key, names[key]) != ("type", "string")}
    if (kind := str(names.get("format"))) in _KEY_FORMATS and "pattern" not in names:
        del names["format"]
        names |= {"pattern": f"^{_KEY_FORMATS[kind]}$"} if _KEY_FORMATS[kind] else {}
    if names and names.keys() <= {"minLength", "maxLength"}:
        names = {"pattern": rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"}
    value, named = part.get("additionalProperties", True), part.get("properties", {})
    listed = [names["const"]] if "const" in names else names.get("enum")
    if names and (len(names) > 1 or "patternProperties" in part or not isinstance(named, dict)):
        return
    if isinstance(listed, list) and all(isinstance(key, str) for key in listed):
        for _ in listed:  # each gets a copy of it
            follow({"additionalProperties": value})
        part["properties"] = {
            key: named.get(key, value) for key in listed if named.get(key, value) is not False
        }
        part["additionalProperties"] = False
    elif isinstance(names.get("pattern"), str) and not named:
        part |= {"patternProperties": {names["pattern"]: value}, "additionalProperties": False}
    elif names:
        return
    del part["propertyNames"]
