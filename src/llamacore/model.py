"""Weights and tokenizer."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from llamacore import _core, embeddings, many
from llamacore.arguments import integer, one_of
from llamacore.card import card
from llamacore.chat import Chat
from llamacore.completion import Completion
from llamacore.context import KEEP
from llamacore.errors import LlamacoreError, OutOfMemoryError, UnsupportedModelError
from llamacore.formats.fingerprint import fingerprint
from llamacore.hardware.devices import DeviceChoice
from llamacore.hardware.placement import Placement
from llamacore.hardware.resources import available_memory, instruction_set, thread_count
from llamacore.lora import Lora
from llamacore.progress import Progress, report
from llamacore.runtime.adapters import Adapters
from llamacore.runtime.engine import Engine
from llamacore.runtime.prefixes import Prefixes
from llamacore.runtime.proxy import Proxy
from llamacore.runtime.request import CheckedRequest, Prompt, Tokens
from llamacore.runtime.scheduler import Scheduler
from llamacore.runtime.state import Shape, State, cache_types
from llamacore.sampler import recommended_settings
from llamacore.sources.location import locate
from llamacore.sources.resolve import resolve
from llamacore.stream import AsyncStream, Stream
from llamacore.text.replies.tools import Tools
from llamacore.text.templates.messages import Message
from llamacore.text.tokenizer import Tokenizer

_MEMORY_SHARE = 0.8  # of what is free, for the weights and then for the cache


class Model:
    """A language model. Immutable, safe to share between threads, and picklable by reference.

    `source` is a GGUF file, a checkpoint folder, or a Hub id: `org/repo`, `org/repo:Q4_K_M` or
    `org/repo/file.gguf`. A checkpoint is converted once, to the mix `quantize`, and cached.

    `weights="packed"` makes a private copy in the fastest layout, `"mapped"` uses the file's own pages, and
    `"auto"` packs if that fits in memory. `cache_bytes` is the budget for all keys and values.
    `threads`, `weights` and `batch_size` change the speed, and never a result on the CPU.

    `device="auto"` takes a GPU that passes its self-test and is faster than the CPU. `gpu_layers` is how many
    of the last layers run there: as many as fit, if not given.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        revision: str | None = None,
        device: str = "auto",
        gpu_layers: int | None = None,
        threads: int | None = None,
        weights: Literal["auto", "packed", "mapped"] = "auto",
        mlock: bool = False,
        context_size: int | None = None,
        cache_type: str | tuple[str, str] = "f16",
        cache_bytes: int | None = None,
        batch_size: int | None = None,
        chat_template: str | None = None,
        progress: Progress = None,
    ) -> None:
        arguments = {
            name: value for name, value in locals().items() if name not in ("self", "source", "progress")
        }
        self._threads = thread_count(threads)
        choice = DeviceChoice(device, gpu_layers, self._threads)
        self._isa = instruction_set()
        one_of("weights", weights, ("auto", "packed", "mapped"))
        self._cache_types = cache_types(cache_type)
        self._progress = progress
        context_size = None if context_size is None else integer("context_size", context_size, 1)
        cache_bytes = None if cache_bytes is None else integer("cache_bytes", cache_bytes, 1, sys.maxsize)
        batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)

        self._path = resolve(
            source, quantize=quantize, revision=revision, threads=self._threads, progress=progress
        )
        place = locate(source, revision)
        self._reopen = partial(Model, place.absolute() if isinstance(place, Path) else source, **arguments)
        file = _core.Gguf(os.fsencode(self._path))
        self._metadata = MappingProxyType(file.metadata)
        self._recommended = recommended_settings(self._metadata)
        self._weight_bytes = sum(tensor.nbytes for tensor in file.tensors)

        # A fault in the weights is the one to report first.
        self._tokenizer: Tokenizer | None = None
        fault: LlamacoreError | None = None
        if self._metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab"):
            try:
                self._tokenizer = Tokenizer(self._metadata, chat_template=chat_template)
            except LlamacoreError as error:
                fault = error
        core = choice.load(partial(self._load, file, choice, weights, bool(mlock), cache_bytes, context_size))
        if fault:
            raise fault
        self._device = choice.settle(core)

        self._fingerprint = fingerprint(self._metadata, file.tensors)
        self._name = str(self._metadata.get("general.name", self._path.stem))
        self._engine = Engine(core, batch_size, self._isa)
        self._scheduler = Scheduler(self._engine, Prefixes(modest=cache_bytes is None))
        self._adapters = Adapters(self._engine)
        self._proxy = Proxy(self._scheduler)
        self._vocab_size, self._context_length = core.vocab_size, core.context_length
        self._context_size = context_size or core.context_length
        self._disposable_state()  # checks the size
        logging.getLogger("llamacore").info("loaded %r from %s", self, self._path)

    def _load(
        self,
        file: _core.Gguf,
        choice: DeviceChoice,
        weights: str,
        lock: bool,
        cache_bytes: int | None,
        context_size: int | None,
    ) -> _core.Engine:
        def plan(size: int) -> tuple[bool, int]:
            """For the weights that stay on the host: whether to pack them, and what the cache may take."""
            free = available_memory()
            packed = weights == "packed" or (weights == "auto" and size <= _MEMORY_SHARE * free)
            if (packed or lock) and size > free:
                raise OutOfMemoryError(
                    f"the weights take {size} bytes, and {free} are free. "
                    "Use weights='mapped' without mlock, or a smaller quantization"
                )
            self._weights = "packed" if packed else "mapped"
            return packed, int(_MEMORY_SHARE * (free - size if packed or lock else free))

        size = self._weight_bytes
        with report(self._progress, size, "loading", "B") as advance:
            shown = 0

            def show(done: int) -> None:
                nonlocal shown
                done = min(done, size)  # a tied embedding may be loaded for two back ends
                advance(done - shown)
                shown = done

            core = _core.Engine(
                file,
                isa=self._isa,
                threads=self._threads,
                lock=lock,
                cache_bytes=cache_bytes or 0,
                plan=plan,
                progress=show,
                gpu=choice.gpu,
                gpu_layers=choice.layers,
                types=self._cache_types,
                context_size=min(context_size or 1 << 30, 1 << 30),
            )
            show(size)
        return core

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's GGUF keys, read-only."""
        return self._metadata

    @property
    def architecture(self) -> str:
        return str(self._metadata["general.architecture"])

    @property
    def context_length(self) -> int:
        """The length that the model was trained for."""
        return self._context_length

    @property
    def context_size(self) -> int:
        """The size of this model's contexts, unless they ask for another."""
        return self._context_size

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        return self._vocab_size

    @property
    def device(self) -> Placement:
        """Where the model runs: "cpu", or a device with the layers that stay on the CPU and why."""
        return self._device

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def path(self) -> Path:
        """The GGUF file that was opened."""
        return self._path

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UnsupportedModelError(
                f"{self._path} has no vocabulary, so it can run only through Context.eval"
            )
        return self._tokenizer

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a text or token ids, or answer a list of OpenAI-style messages.

        Options: `max_tokens`, `stop`, `ignore_eos`, `parse_special`, `logprobs`, `draft`, `lora`,
        `schema`, `regex`, `grammar`, `tools`, `tool_choice`, `parallel_tool_calls`, `thinking`,
        `template_variables`, `sampler`, and a Sampler's fields.
        """
        with self.stream(prompt, **options) as stream:
            return stream.result

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `generate`, but yields the text in pieces."""
        request = CheckedRequest(self, prompt, options)
        request.check_fits(self._context_size)
        return Stream(self, self._disposable_state(), request)

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate` for asyncio. Tasks share batches, and cancelling one stops its work."""
        return await self.astream(prompt, **options).finish()

    def astream(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self.stream(prompt, **options))

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | many.Request],
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self, prompts: Iterable[Prompt | many.Request], *, return_exceptions: bool, **options: Any
    ) -> list[Completion | Exception]: ...

    def generate_many(
        self, prompts: Iterable[Prompt | many.Request], *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        """`generate` for each prompt, in shared batches. An item may be a `Request`, with its own options.

        All are checked before any runs. With `return_exceptions`, one that fails gives its exception, and
        the others go on. The option `progress` overrides the model's.
        """
        progress = options.pop("progress", self._progress)
        return many.generate_many(self, prompts, options, progress, return_exceptions=return_exceptions)

    def score(
        self, prompt: Prompt, continuations: Iterable[str | Tokens], *, lora: Lora | None = None
    ) -> NDArray[np.float32]:
        """The log-probability of each continuation, a text or token ids. The prompt is computed once."""
        return many.score(self, prompt, continuations, lora)

    def embed(
        self,
        texts: Iterable[str],
        *,
        pooling: Literal["mean", "cls", "last"] | None = None,
        normalize: bool = True,
        truncate: bool = False,
        progress: Progress = None,
    ) -> NDArray[np.float32]:
        """A vector for each text, pooled as the file says unless `pooling` is given.

        A text that is longer than `context_size` is an error, or with `truncate` loses its end.
        `progress` overrides the model's.
        """
        return embeddings.embed(self, texts, pooling, normalize, truncate, self._reporting(progress))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, progress: Progress = None
    ) -> NDArray[np.float32]:
        """A score for each document, which is higher the better it answers the query."""
        return embeddings.rerank(self, query, documents, truncate, self._reporting(progress))

    def chat(self, system: str | None = None, *, messages: Sequence[Message] = (), tools: Tools = ()) -> Chat:
        """Start a conversation, or go on from earlier `messages`. Every turn may call the `tools`."""
        return Chat(self, system, messages=messages, tools=tools)

    def close(self) -> None:
        """Free the weights and threads. Calls in progress, and later ones, raise ValueError."""
        self._scheduler.close()
        self._adapters.clear()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen, ()

    def _reporting(self, progress: Progress) -> Progress:
        return self._progress if progress is None else progress

    def _check_generates(self) -> None:
        if not self._engine.traits.generates:
            raise UnsupportedModelError(
                f"{self._path} is an encoder and cannot generate. Use embed or rerank"
            )

    def _disposable_state(self) -> State:
        shape = Shape(self._context_size, min(KEEP, self._context_size - 1), self._cache_types)
        return State(self._engine, shape, shifts=True, disposable=True)

    def _facts(self) -> dict[str, str]:
        return {
            "name": repr(self._name),
            "architecture": self.architecture,
            "weights": f"{self._weight_bytes / 1e6:,.0f} MB {self._weights}",
            "context": f"{self._context_size} tokens",
            "device": f"{self._device} ({self._isa}, {self._threads} threads)",
        }

    def __repr__(self) -> str:
        return f"<Model {', '.join(self._facts().values())}>"

    def _repr_html_(self) -> str:
        return card("Model", (self._facts() | {"name": self._name}).items())
