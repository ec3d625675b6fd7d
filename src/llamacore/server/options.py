"""The fields that chat and text completions share, and the library's options that they stand for."""

import dataclasses
import math
import uuid
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from llamacore import Sampler
from llamacore.server.body import Fields, Json, Strings
from llamacore.server.errors import ApiError
from llamacore.server.service import Service

MOST_ALTERNATIVES = 20
_MOST_STOPS, _LONGEST_STOP = 64, 1024  # each is compared with the text at every token

_SAME_NAME = {field.name for field in dataclasses.fields(Sampler)} | {"stop", "ignore_eos", "cache_salt"}
_SWITCHES = {"dry_": "dry_multiplier", "xtc_": "xtc_probability", "mirostat_": "mirostat"}


class StreamOptions(Fields):
    hints: ClassVar[set[str]] = {"include_obfuscation"}

    include_usage: bool = False


class Options(Fields):
    neutral: ClassVar[Json] = {
        "store": False,
        "best_of": 1,
        "n_probs": 0,
        "min_keep": 0,
        "min_tokens": 0,
        "timings_per_token": False,
        "tfs_z": 1,
        "top_n_sigma": -1,
        "dynatemp_range": 0,
        "dynatemp_exponent": 1,
        "n_keep": 0,
        "post_sampling_probs": False,
        "return_progress": False,
        "image_data": [],
        "lora": [],
    }
    hints: ClassVar[set[str]] = Fields.hints | {"id_slot", "n_cache_reuse"}

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    stop: Strings | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool = True
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    response_format: Json | None = None
    json_schema: Json | None = None
    regex: str | None = None
    grammar: str | None = None

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    logit_bias: Any = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Strings | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None

    @field_validator("stop", "dry_sequence_breakers")
    @classmethod
    def _few_and_short(cls, texts: list[str]) -> list[str]:
        if len(texts) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in texts):
            raise ValueError(f"the limit is {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
        return texts

    @field_validator("top_k")
    @classmethod
    def _negative_is_off(cls, top_k: int) -> int:
        return max(top_k, 0)

    @field_validator("logit_bias")
    @classmethod
    def _by_token(cls, biases: Any) -> dict[int, Any]:
        """OpenAI's `{"id": bias}`, or llama.cpp's `[[id, bias]]`, in which false bans a token."""
        sums: dict[int, Any] = {}
        try:
            for key, value in biases.items() if isinstance(biases, dict) else biases:
                token, bias = int(str(key)), -math.inf if value is False else value
                sums[token] = sums[token] + bias if token in sums else bias
        except (TypeError, ValueError):
            raise ValueError('must map token ids to numbers, as in {"198": -100}') from None
        return sums

    def options(self, service: Service) -> Json:
        """For `Model.stream`: the server's defaults, under what the request gives."""
        given = {name: getattr(self, name) for name in _SAME_NAME & self.model_fields_set}
        if "seed" in given:
            given["seed"] = None if self.seed == -1 else self.seed % 2**64
        options = service.defaults | given
        # With any salt, even "", only whole pages are reused, so `cached_tokens` cannot spell out a secret.
        options["cache_salt"] = (options.get("cache_salt") or "") if self.cache_prompt else uuid.uuid4().hex
        # Some clients send every setting. The library refuses the tuning of a stage that is off.
        for prefix, switch in _SWITCHES.items():
            is_on = getattr(options.get("sampler"), switch, 0) or switch in options
            if not (is_on or service.model.recommended_sampling.get(switch)):
                for name, value in given.items():
                    value = tuple(value) if isinstance(value, list) else value
                    if name.startswith(prefix) and value == getattr(Sampler, name):
                        del options[name]
        return options | self._length() | self._constraint()

    def _length(self) -> Json:
        names = sorted(self.model_fields_set & {"max_tokens", "max_completion_tokens", "n_predict"})
        lengths = {getattr(self, name) for name in names}
        if len(lengths) > 1:
            raise ApiError(f"{' and '.join(names)} disagree. Give one of them", names[0])
        if not lengths:
            return {}
        return {"max_tokens": None if lengths == {-1} else lengths.pop()}

    def _constraint(self) -> Json:
        given = {
            "response_format": ("schema", _schema(self.response_format)),
            "json_schema": ("schema", self.json_schema),
            "regex": ("regex", self.regex),
            "grammar": ("grammar", self.grammar or None),
        }
        names = [name for name, (_, value) in given.items() if value is not None]
        if len(names) > 1:
            raise ApiError(f"{' and '.join(names)} cannot be combined. Give one of them", names[0])
        return dict(given[name] for name in names)


def _schema(response_format: Json | None) -> Json | None:
    match response_format:
        case None:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
        case {"type": "json_object" | "json_schema", "schema": dict() as bare}:  # llama.cpp's spelling
            return bare
        case {"type": "text"} if sum(value is not None for value in response_format.values()) == 1:
            return None
        case {"type": "json_object"} if sum(value is not None for value in response_format.values()) == 1:
            return {"type": "object"}
    raise ApiError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}',
        "response_format",
    )
