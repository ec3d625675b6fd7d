"""pydantic's schemas allow some JSON that its types then refuse. These allow only what parses.

Slow to import, so import it on first use.
"""

import re
from datetime import date, datetime
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

Json = dict[str, Any]

_FINITE = {"minimum": -(2**53 - 1), "maximum": 2**53 - 1}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_MOST_PLACES = 9  # that llguidance takes in multipleOf
_MOST_KEYS = 256  # of a range of integers that is listed
_NATURAL = "[1-9][0-9]*"


class ParsableSchema(GenerateJsonSchema):
    """What cannot be said with keywords that are enforced is said with others, and so becomes an error."""

    def generate_inner(self, schema: Any) -> Json:
        self._check_alias(schema)
        found = super().generate_inner(schema)
        if "keys_schema" in schema and (own := self.resolve_ref_schema(found)).get("type") == "object":
            keys = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"]))
            if keys.get("type", "string") != "string":
                own["propertyNames"] = _as_keys(keys, is_literal=schema["keys_schema"]["type"] == "literal")
            elif "anyOf" in keys:
                own["propertyNames"] = keys
        return found

    def _check_alias(self, field: Any) -> None:
        """pydantic describes a field with an `AliasPath` under its own name, where it then does not look."""
        alias = field.get("validation_alias")
        if not isinstance(alias, list) or field["schema"]["type"] == "default":
            return
        paths = alias if isinstance(alias[0], list) else [alias]
        if all(len(path) > 1 for path in paths) and not self._config.validate_by_name:
            raise ValueError(f"the field at the AliasPath {paths[0]} cannot be enforced")

    def set_schema(self, schema: Any) -> Json:
        return _with_duplicates(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> Json:
        return _with_duplicates(super().frozenset_schema(schema))

    def tagged_union_schema(self, schema: Any) -> Json:
        found = super().tagged_union_schema(schema)
        return found if "discriminator" in found else {"anyOf": found["oneOf"]}  # a function tells them apart

    def str_schema(self, schema: Any) -> Json:
        found = super().str_schema(schema)
        if schema.get("strip_whitespace", self._config.str_strip_whitespace) and found.get("minLength"):
            found.setdefault("pattern", r"^\S([\s\S]*\S)?$")
        return found

    def bytes_schema(self, schema: Any) -> Json:
        found = super().bytes_schema(schema)
        if self._config.val_json_bytes != "utf8":
            return found | {"format": "base64url" if self._config.val_json_bytes == "base64" else "hex"}
        return found | {"pattern": r"^[\x00-\x7f]*$"} if "maxLength" in found else found  # which counts bytes

    def float_schema(self, schema: Any) -> Json:
        found = super().float_schema(schema)
        return found if schema.get("allow_inf_nan", self._config.allow_inf_nan) else _FINITE | found

    def decimal_schema(self, schema: Any) -> Json:
        names = _BOUNDS | {"multiple_of": "multipleOf"}
        limits = {name: float(schema[key]) for key, name in names.items() if schema.get(key) is not None}
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if not limits and digits is None and places is None:
            return {"anyOf": [{"type": "number", **_FINITE}, {"type": "string", "format": "decimal"}]}
        cases = []
        for count in (
            [places] if places is not None or digits is None else range(min(digits, _MOST_PLACES + 1))
        ):
            case: Json = {"type": "number", **_FINITE, **limits}
            if count is not None:
                case.setdefault("multipleOf", 10 ** -min(count, _MOST_PLACES))
            if digits is not None:
                most = 10 ** min(digits - count, 15)
                case["exclusiveMinimum"] = max(case.get("exclusiveMinimum", -most), -most)
                case["exclusiveMaximum"] = min(case.get("exclusiveMaximum", most), most)
            cases.append(case)
        return self.get_flattened_anyof(cases)

    def complex_schema(self, schema: Any) -> Json:
        return {"type": "string", "format": "complex"}

    def json_schema(self, schema: Any) -> Json:
        return super().json_schema(schema) | {"format": "json"}

    def url_schema(self, schema: Any) -> Json:
        found = super().url_schema(schema) | {"format": "url"}
        if schemes := schema.get("allowed_schemes"):
            found["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://"
        return found

    multi_host_url_schema = url_schema

    def date_schema(self, schema: Any) -> Json:
        return super().date_schema(schema) | _bounds_in_time(schema, date.today())

    def datetime_schema(self, schema: Any) -> Json:
        found = _with_zone(super().datetime_schema(schema), schema)
        return found | _bounds_in_time(schema, datetime.combine(date.today(), datetime.min.time()))

    def time_schema(self, schema: Any) -> Json:
        return _with_zone(super().time_schema(schema), schema) | _bounds_in_time(schema, None)

    def timedelta_schema(self, schema: Any) -> Json:
        return super().timedelta_schema(schema) | _bounds_in_time(schema, None)


def _with_duplicates(found: Json) -> Json:
    """A set takes them, unless they leave it too short. It takes no lists or dicts."""
    if found.get("minItems", 0) < 2:
        found.pop("uniqueItems", None)
    return found | {"items": found.get("items") or {"type": ["string", "number", "boolean", "null"]}}


def _with_zone(found: Json, schema: Json) -> Json:
    return found | {"format": f"{found['format']}-local"} if schema.get("tz_constraint") == "naive" else found


def _bounds_in_time(schema: Json, now: date | None) -> Json:
    bounds = {key: schema[key] for key in _BOUNDS if schema.get(key) is not None}
    if side := schema.get("now_op"):
        bounds["lt" if side == "past" else "gt"] = now
    return {
        f"format{_BOUNDS[key][0].upper()}{_BOUNDS[key][1:]}": to_jsonable_python(bounds[key])
        for key in bounds
    }


def _as_keys(keys: Json, *, is_literal: bool) -> Json:
    """The strings that pydantic reads as these values, or the values themselves if there are none."""
    kind = keys["type"]
    if kind == "boolean":
        return {"enum": ["true", "false"]}
    if kind not in ("integer", "number") or is_literal or "multipleOf" in keys:
        return keys
    if "enum" in keys:
        return {"enum": list(map(str, keys["enum"]))}
    if not keys.keys() & _BOUNDS.values():
        return {"pattern": f"^(0|-?{_NATURAL})$"} if kind == "integer" else {"format": "decimal"}
    low = keys.get("minimum", keys["exclusiveMinimum"] + 1 if "exclusiveMinimum" in keys else None)
    high = keys.get("maximum", keys["exclusiveMaximum"] - 1 if "exclusiveMaximum" in keys else None)
    if kind == "integer" and low in (0, 1) and high is None:
        return {"pattern": f"^{_NATURAL}$" if low else f"^(0|{_NATURAL})$"}
    if kind == "integer" and isinstance(low, int) and isinstance(high, int) and high - low < _MOST_KEYS:
        return {"enum": list(map(str, range(low, high + 1)))}
    return keys
