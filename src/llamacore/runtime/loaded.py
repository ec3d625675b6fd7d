"""A loaded model, as everything below the public classes sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamacore.arguments import DefaultInt
from llamacore.errors import UnsupportedModelError
from llamacore.runtime.adapters import LoraCache
from llamacore.runtime.async_driver import AsyncDriver
from llamacore.runtime.engine import Engine
from llamacore.runtime.image_encoder import ImageEncoder
from llamacore.runtime.scheduler import Scheduler
from llamacore.runtime.sequence import CacheConfig, CacheTypes, SequenceState
from llamacore.text.tokenizer import Tokenizer

KEEP = DefaultInt(4)  # attention sinks: the first tokens, which a context shift never drops


@dataclass(eq=False)
class Runtime:
    path: Path
    input_files: list[Path]  # the user's files behind the model, which no output may replace
    metadata: Mapping[str, Any]
    tensors: frozenset[str]  # their names
    fingerprints: list[str]  # its own first
    optional_tokenizer: Tokenizer | None
    recommended: Mapping[str, Any]  # the file's sampling settings
    engine: Engine
    context_size: int
    cache_types: CacheTypes
    has_own_budget: bool  # for the KV cache, from the user
    images: ImageEncoder

    def __post_init__(self) -> None:
        self.name = str(self.metadata.get("general.name", self.path.stem))
        self.vocab_size, self.context_length = self.engine.core.vocab_size, self.engine.core.context_length
        end_tokens = self.optional_tokenizer.end_tokens if self.optional_tokenizer is not None else ()
        self.scheduler = Scheduler(self.engine, end_tokens, has_own_budget=self.has_own_budget)
        self.async_driver = AsyncDriver(self.scheduler)
        self.loras = LoraCache(self.engine, self.metadata, self.tensors)
        self.disposable_state()  # checks the size

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise UnsupportedModelError(
                f"{self.path} has no vocabulary, so it can run only through Context.eval"
            )
        return self.optional_tokenizer

    def check_generates(self) -> None:
        if not self.engine.traits.generates:
            raise UnsupportedModelError(f"{self.path} is an encoder and cannot generate. Use embed or rerank")

    def disposable_state(self, size: int | None = None) -> SequenceState:
        """A sequence for one job."""
        size = size or self.context_size
        config = CacheConfig(size, min(KEEP, size - 1), self.cache_types)
        return SequenceState(self.engine, config, shifts=False, disposable=True)

    def close(self) -> None:
        self.scheduler.close()
        self.loras.clear()
        self.images.close()


class LoadedModel:
    """The base of `Model`, by which the modules below it accept one."""

    _runtime: Runtime


def generator_of(name: str, model: object) -> Runtime:
    """The runtime of the argument `name`, which must be a Model that can generate."""
    if not isinstance(model, LoadedModel):
        raise TypeError(f"{name} must be a Model, not {type(model).__name__}; open it with llamacore.Model")
    model._runtime.check_generates()
    return model._runtime
