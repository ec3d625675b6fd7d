"""How logits become a token."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from llamacore import _core
from llamacore.arguments import DefaultFloat, DefaultInt, integer, number, token_ids
from llamacore.text.tokenizer import Tokenizer
from llamacore.text.tokenizers.scheme import is_unicode

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_LARGE = 1e30
_CHECKS: dict[str, Callable[[str, Any], float]] = {
    "temperature": partial(number, low=0),
    "top_k": partial(integer, low=0),
    "top_p": partial(number, low=0, high=1),
    "min_p": partial(number, low=0, high=1),
    "typical_p": partial(number, low=0, high=1),
    "repeat_penalty": partial(number, low=1 / _LARGE, high=_LARGE),
    "repeat_last_n": partial(integer, low=-1),
    "presence_penalty": partial(number, low=-_LARGE, high=_LARGE),
    "frequency_penalty": partial(number, low=-_LARGE, high=_LARGE),
    "dry_multiplier": partial(number, low=0, high=_LARGE),
    "dry_base": partial(number, low=1, high=_LARGE),
    "dry_allowed_length": partial(integer, low=0),
    "dry_penalty_last_n": partial(integer, low=-1),
    "xtc_probability": partial(number, low=0, high=1),
    "xtc_threshold": partial(number, low=0, high=1),
    "mirostat": partial(integer, low=0, high=2),
    "mirostat_tau": partial(number, low=0, high=_LARGE),
    "mirostat_eta": partial(number, low=0, high=_LARGE),
}
_OPTIONAL = ("logit_bias", "seed")
FIELDS = (*_CHECKS, "dry_sequence_breakers", *_OPTIONAL)

# The filters that Mirostat replaces, with the values that switch them off.
_FILTERS_OFF = {"top_k": 0, "typical_p": 1, "top_p": 1, "min_p": 0, "xtc_probability": 0}
# The fields that tune a stage, with the field that switches it on.
_SWITCHES = {
    "dry_base": "dry_multiplier",
    "dry_allowed_length": "dry_multiplier",
    "dry_penalty_last_n": "dry_multiplier",
    "dry_sequence_breakers": "dry_multiplier",
    "xtc_threshold": "xtc_probability",
    "mirostat_tau": "mirostat",
    "mirostat_eta": "mirostat",
}

# Under "general.sampling." in a file.
_RECOMMENDED_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}

_PIECES: WeakKeyDictionary[Tokenizer, _core.Pieces] = WeakKeyDictionary()


class _DefaultStrings(tuple[str, ...]): ...


_DEFAULT_BREAKERS = _DefaultStrings(("\n", ":", '"', "*"))
_DEFAULT_TYPES = (DefaultFloat, DefaultInt, _DefaultStrings)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sampler:
    """Sampling settings. A field that is not given takes the model's recommendation, if its file has one.

    The stages run in this order: bias, penalties, DRY, top-k, typical, top-p, min-p, XTC and temperature.
    Mirostat takes the place of the filters from top-k to XTC, and comes after the temperature.
    `temperature=0` is greedy, `top_k=0` keeps every token, and `repeat_last_n=-1` looks at the whole history.
    """

    temperature: float = DefaultFloat(0.8)
    top_k: int = DefaultInt(40)
    top_p: float = DefaultFloat(0.95)
    min_p: float = DefaultFloat(0.05)
    typical_p: float = DefaultFloat(1.0)
    repeat_penalty: float = DefaultFloat(1.0)
    repeat_last_n: int = DefaultInt(64)
    presence_penalty: float = DefaultFloat(0.0)
    frequency_penalty: float = DefaultFloat(0.0)
    dry_multiplier: float = DefaultFloat(0.0)
    dry_base: float = DefaultFloat(1.75)
    dry_allowed_length: int = DefaultInt(2)
    dry_penalty_last_n: int = DefaultInt(64)
    dry_sequence_breakers: Sequence[str] = _DEFAULT_BREAKERS
    xtc_probability: float = DefaultFloat(0.0)
    xtc_threshold: float = DefaultFloat(0.1)
    mirostat: int = DefaultInt(0)
    mirostat_tau: float = DefaultFloat(5.0)
    mirostat_eta: float = DefaultFloat(0.1)
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            object.__setattr__(self, name, _checked(name, value))
        if self.mirostat and (rivals := _rivals_of_mirostat(self._given())):
            raise ValueError(
                f"mirostat={self.mirostat} cannot be combined with {rivals[0]}={getattr(self, rivals[0])}, "
                "since Mirostat itself chooses the tokens to sample from. Leave one of them out"
            )

    def probabilities(
        self, logits: ArrayLike, history: Sequence[int] = (), *, tokenizer: Tokenizer | None = None
    ) -> NDArray[np.float32]:
        """Each token's chance of being sampled first by `start(history, tokenizer=tokenizer)`."""
        return self.start(history, tokenizer=tokenizer).probabilities(logits)

    def start(self, history: Sequence[int] = (), *, tokenizer: Tokenizer | None = None) -> SamplerState:
        """Begin sampling a sequence, for a loop of one's own.

        `history` is what the penalties and DRY see first. DRY needs `tokenizer` to find its breakers.
        """
        if not isinstance(tokenizer, Tokenizer | None):
            raise TypeError(f"tokenizer must be a Tokenizer, not {type(tokenizer).__name__}")
        return SamplerState(self._settings({}, tokenizer), token_ids("history", history))

    def _given(self) -> dict[str, Any]:
        return {
            name: value
            for name in FIELDS
            if not isinstance(value := getattr(self, name), _DEFAULT_TYPES)
            and (value is not None or name not in _OPTIONAL)
        }

    def _resolved(self, recommended: Mapping[str, Any]) -> dict[str, Any]:
        """Every field's value. A recommendation yields to any given field that it would override."""
        given, advice = self._given(), dict(recommended)
        if self.mirostat:
            for name in _rivals_of_mirostat(advice):
                del advice[name]
        elif _rivals_of_mirostat(given):
            advice.pop("mirostat", None)
        values = vars(self) | advice | given
        if values["mirostat"]:
            values |= _FILTERS_OFF
        for name, switch in _SWITCHES.items():
            if name in given and switch not in given and not values[switch]:
                raise ValueError(f"{name} has no effect while {switch} is 0. Give {switch} as well")
        return values

    def _settings(self, recommended: Mapping[str, Any], tokenizer: Tokenizer | None) -> _core.SamplerSettings:
        settings = _core.SamplerSettings()
        values = self._resolved(recommended)
        for name in _CHECKS:
            if not name.startswith("dry_"):
                setattr(settings, name, values[name])
        if self.dry_multiplier:
            settings.dry = _core.DrySettings(
                multiplier=self.dry_multiplier,
                base=self.dry_base,
                allowed_length=self.dry_allowed_length,
                last_n=self.dry_penalty_last_n,
                breakers=[text.encode() for text in self.dry_sequence_breakers],
                pieces=_pieces(tokenizer) if self.dry_sequence_breakers else None,
            )
        settings.logit_bias = list((self.logit_bias or {}).items())
        settings.seed = int.from_bytes(os.urandom(4), "little") if self.seed is None else self.seed
        return settings

    def _plain(self) -> dict[str, Any]:
        return {name: dict(value) if name == "logit_bias" else value for name, value in self._given().items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sampler) and self._plain() == other._plain()

    def __hash__(self) -> int:
        return hash(tuple(getattr(self, name) for name in FIELDS if name != "logit_bias"))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Sampler, **self._plain()), ()

    def __repr__(self) -> str:
        return f"Sampler({', '.join(f'{name}={value!r}' for name, value in self._plain().items())})"


class SamplerState:
    """Samples one sequence, from `Sampler.start`. Token n's random numbers depend on the seed and n."""

    def __init__(self, settings: _core.SamplerSettings, history: list[int]) -> None:
        self.seed = settings.seed
        self._core = _core.Sampler(settings, history)

    def probabilities(self, logits: ArrayLike) -> NDArray[np.float32]:
        """Each token's chance of being sampled next. This changes no later token."""
        return self._core.probabilities(_as_logits(logits))

    def sample(self, logits: ArrayLike) -> int:
        """Sample a token, and add it to the history."""
        return self._core.sample(_as_logits(logits))


def recommended_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a model's file recommends."""
    settings = {}
    for key, name in _RECOMMENDED_KEYS.items():
        value = metadata.get(f"general.sampling.{key}")
        if value is None:
            continue
        try:
            settings[name] = _checked(name, max(value, 0) if name in ("temperature", "top_k") else value)
        except (TypeError, ValueError) as error:
            logging.getLogger("llamacore").warning("ignoring the file's general.sampling.%s: %s", key, error)
    return settings


def _rivals_of_mirostat(fields: Mapping[str, Any]) -> list[str]:
    filters = [name for name, off in _FILTERS_OFF.items() if fields.get(name, off) != off]
    return [*filters, "temperature"] if fields.get("temperature") == 0 else filters


def _pieces(tokenizer: Tokenizer | None) -> _core.Pieces:
    """What each token spells: one table for all of a tokenizer's requests, whatever their breakers."""
    if tokenizer is None:
        raise ValueError(
            "dry_sequence_breakers are texts, and only a tokenizer can find them among token ids. "
            "Pass tokenizer=model.tokenizer, or use dry_sequence_breakers=()"
        )
    if tokenizer not in _PIECES:
        spelled = [tokenizer.piece(token, special=True) for token in range(len(tokenizer))]
        _PIECES[tokenizer] = _core.Pieces(spelled)
    return _PIECES[tokenizer]


def _breakers(value: Any) -> tuple[str, ...]:
    texts = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"dry_sequence_breakers must be a str or a sequence of them, not {value!r}")
        if not text or not is_unicode(text):
            raise ValueError(f"dry_sequence_breakers must be valid Unicode and not empty, unlike {text!r}")
    return texts


def _checked(name: str, value: Any) -> Any:
    if name == "seed":
        return integer(name, value, 0, 2**64 - 1)
    if name == "dry_sequence_breakers":
        return _breakers(value)
    if name != "logit_bias":
        return _CHECKS[name](name, value)
    if not isinstance(value, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not be {type(value).__name__}")
    return MappingProxyType(
        {
            integer("a token id in logit_bias", token, 0): (
                -math.inf if bias == -math.inf else number(f"logit_bias[{token}]", bias, -_LARGE, _LARGE)
            )
            for token, bias in value.items()
        }
    )


def _as_logits(logits: ArrayLike) -> NDArray[np.float32]:
    array = np.asarray(logits, np.float32)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"logits must be one row with a value for each token, not of shape {array.shape}")
    return array
