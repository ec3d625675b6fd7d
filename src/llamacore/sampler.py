"""How logits become a token."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from llamacore import _core
from llamacore.arguments import DefaultFloat, DefaultInt, integer, number, token_ids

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
}
FIELDS = (*_CHECKS, "logit_bias", "seed")

# Under "general.sampling." in a file.
_RECOMMENDED_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sampler:
    """Sampling settings. A field that is not given takes the model's recommendation, if its file has one.

    The stages run in this order: bias, penalties, top-k, typical, top-p, min-p, temperature, draw.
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
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            object.__setattr__(self, name, _checked(name, value))

    def probabilities(self, logits: ArrayLike, history: Sequence[int] = ()) -> NDArray[np.float32]:
        """Each token's chance of being drawn after `history`."""
        return self.start(history)._core.probabilities(_as_logits(logits))

    def start(self, history: Sequence[int] = ()) -> SamplerState:
        """Begin a sequence of draws, for a loop of one's own. `history` is what the penalties see first."""
        return SamplerState(self._settings({}), token_ids("history", history))

    def _given(self) -> dict[str, Any]:
        unset = {name for name in FIELDS if isinstance(getattr(self, name), DefaultFloat | DefaultInt)}
        unset |= {name for name in FIELDS if name not in _CHECKS and getattr(self, name) is None}
        return {name: getattr(self, name) for name in FIELDS if name not in unset}

    def _settings(self, recommended: Mapping[str, Any]) -> _core.SamplerSettings:
        settings = _core.SamplerSettings()
        values = {**recommended, **self._given()}
        for name in _CHECKS:
            setattr(settings, name, values.get(name, getattr(self, name)))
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
    """A sequence of draws, from `Sampler.start`. Draw n depends on the seed and n alone."""

    def __init__(self, settings: _core.SamplerSettings, history: list[int]) -> None:
        self.seed = settings.seed
        self._core = _core.Sampler(settings, history)

    def sample(self, logits: ArrayLike) -> int:
        """Draw a token, and add it to the history."""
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


def _checked(name: str, value: Any) -> Any:
    if name == "seed":
        return integer(name, value, 0, 2**64 - 1)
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
