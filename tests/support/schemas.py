"""Seeded JSON Schemas, and how to make a random model finish one."""

import json

from llamacore.text.constraints.matcher import Matcher

# A random model would stay in a string or a number for ever.
FINISHING = {"logit_bias": {ord(c): 3.5 for c in '"]},'} | {ord("<"): 2}, "top_k": 0, "top_p": 1, "min_p": 0}
_KEYS = ["a", "ab", "b c", "name", "é", 'q"', "type", "$x"]


def random_schema(rng, depth=0):
    def some(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.3}

    def inner():
        return random_schema(rng, depth + 1)

    kinds = ["string", "integer", "number", "simple", "enum"] + ["object", "object", "array", "union"] * (
        depth < 3
    )
    kind = rng.choice(kinds)
    if kind == "string":
        patterns = ["^[a-c]{2,4}$", r"^\d+-x$", "é", "^(?=a)"]
        return {"type": kind} | some(minLength=[1, 3], maxLength=[2, 6], pattern=patterns)
    if kind in ("integer", "number"):
        limits = some(minimum=[-5, 0, 2.5], exclusiveMaximum=[1, 7, 1000])
        return {"type": kind} | limits | (some(multipleOf=[3, 7]) if kind == "integer" else {})
    if kind == "simple":
        return {"type": rng.choice(["boolean", "null", ["string", "null"], ["integer", "boolean"]])}
    if kind == "enum":
        return {
            "enum": rng.sample(["a", "ab", "1", "True", "🦙", 1, None, [1], {"k": "v"}], rng.randint(1, 3))
        }
    if kind == "array":
        more = some(minItems=[1, 2], maxItems=[2, 4], prefixItems=[[inner()]])
        return {"type": kind, "items": inner()} | more | ({"uniqueItems": True} if rng.random() < 0.1 else {})
    if kind == "union":
        return {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [inner(), inner()]}
    return random_object(rng, depth) | some(
        additionalProperties=[False, False, {"type": "null"}], minProperties=[1, 3]
    )


def random_object(rng, depth=0):
    keys = rng.sample(_KEYS, rng.randint(0, 3))
    properties = {key: random_schema(rng, depth + 1) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[: rng.randint(0, 3)]}


def forcing(text):
    return "root ::= " + json.dumps(text, ensure_ascii=False)


def accepts(matcher, tokens, end):
    fresh, whole = Matcher(matcher._start, None), [*tokens, end]
    return all(fresh.mask(whole[:i])[token // 8] >> token % 8 & 1 for i, token in enumerate(whole))
