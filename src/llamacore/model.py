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

from llamacore import _core
from llamacore.arguments import integer, one_of, switch
from llamacore.card import card
from llamacore.chat import Chat
from llamacore.completion import Completion
from llamacore.hardware.devices import DeviceChoice
from llamacore.hardware.placement import Placement
from llamacore.hardware.resources import instruction_set, thread_count
from llamacore.lora import Lora
from llamacore.progress import Progress
from llamacore.runtime import batches, embeddings, scoring
from llamacore.runtime.batches import Request
from llamacore.runtime.loaded import LoadedModel
from llamacore.runtime.loading import Loading
from llamacore.runtime.opening import open_runtime
from llamacore.runtime.options import GenerateOptions, Unpack, explaining_unknown_arguments
from llamacore.runtime.reading import Reading
from llamacore.runtime.request import CheckedRequest, Prompt, Tokens
from llamacore.runtime.sequence import cache_types
from llamacore.sources.draft_heads import DraftHeadSource, find_draft_head
from llamacore.sources.location import locate
from llamacore.sources.mmproj import Mmproj, MmprojSource
from llamacore.sources.resolve import fetch, input_files
from llamacore.stream import AsyncStream, Stream
from llamacore.text.replies.plan import ReplyPlan
from llamacore.text.templates.messages import Message
from llamacore.text.tokenizer import Tokenizer
from llamacore.text.tools import Tools


class Model(LoadedModel):
    """A language model. Immutable, safe to share between threads, and picklable by reference.

    `source` is a GGUF file, a checkpoint folder, or a Hub id: `org/repo`, `org/repo:Q4_K_M` or
    `org/repo/file.gguf`. A checkpoint is converted once, to the mix `quantize`, and cached.

    `weights="packed"` makes a private copy in the fastest layout, `"mapped"` uses the file's own pages, and
    `"auto"` packs as much as fits in memory. `cache_bytes` is the budget for the KV cache.
    `threads`, `weights` and `batch_size` change the speed, and never a result on the CPU.

    `device="auto"` takes a GPU that passes its self-test and is faster than the CPU. `gpu_layers` is how many
    of the last layers run there: as many as fit, if not given. `gpu_bytes` limits the GPU memory that they
    may take. Experts that do not fit stay on the CPU. `cpu_moe` keeps all of them there, or those of the
    first N layers.

    `draft_head` is the file of a draft head for speculative decoding. `"auto"` takes the model's own, or an
    `mtp-` file beside it. `mmproj` is the file of the image encoder, which is fetched and loaded at the first
    image. `"auto"` takes the one in the model's checkpoint, repository or folder.
    """

    @explaining_unknown_arguments
    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        revision: str | None = None,
        device: str = "auto",
        gpu_layers: int | None = None,
        gpu_bytes: int | None = None,
        cpu_moe: bool | int = False,
        draft_head: DraftHeadSource = "auto",
        mmproj: MmprojSource = "auto",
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
        threads = thread_count(threads)
        loading = self._loading = Loading(
            DeviceChoice(device, gpu_layers, threads, gpu_bytes, cpu_moe),
            instruction_set(),
            threads,
            one_of("weights", weights, ("auto", "packed", "mapped")),
            bool(switch("mlock", mlock)),
            cache_types(cache_type),
            None if cache_bytes is None else integer("cache_bytes", cache_bytes, 1, sys.maxsize),
            None if context_size is None else integer("context_size", context_size, 1),
            progress,
        )
        batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)

        place = locate(source, revision)
        path = fetch(place, quantize, threads, progress)
        file = _core.Gguf(os.fsencode(path))
        head = loading.draft_head = find_draft_head(draft_head, place, path, file, progress)
        if head and head.required:
            arguments["draft_head"] = head.source
        self._mmproj = Mmproj(mmproj, place, path, progress)
        arguments["mmproj"] = self._mmproj.source
        self._reopen = partial(Model, place.absolute() if isinstance(place, Path) else source, **arguments)
        self._weight_bytes = sum(tensor.nbytes for tensor in file.tensors)
        self._runtime, self._device = open_runtime(
            file,
            path,
            loading,
            input_files=input_files(place, path) + ([head.path.absolute()] if head else []),
            batch_size=batch_size,
            chat_template=chat_template,
            fetch_mmproj=self._mmproj.fetch,
        )
        logging.getLogger("llamacore").info("loaded %r from %s", self, path)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's GGUF keys, read-only."""
        return self._runtime.metadata

    @property
    def architecture(self) -> str:
        return str(self._runtime.metadata["general.architecture"])

    @property
    def context_length(self) -> int:
        """The length that the model was trained for."""
        return self._runtime.context_length

    @property
    def context_size(self) -> int:
        """The size of this model's contexts, unless they ask for another."""
        return self._runtime.context_size

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        return self._runtime.vocab_size

    @property
    def takes_images(self) -> bool:
        """Whether it has an image encoder. Asking neither fetches nor loads that."""
        return self._mmproj.exists

    @property
    def can_reason(self) -> bool:
        """Whether its chat template has reasoning, or a switch for it."""
        return ReplyPlan(self.tokenizer, {}, is_chat=True).can_reason

    @property
    def recommended_sampling(self) -> Mapping[str, Any]:
        """The fields of a `Sampler` that the file recommends, read-only."""
        return MappingProxyType(self._runtime.recommended)

    @property
    def device(self) -> Placement:
        """Where the model runs: "cpu", or a device with the layers that stay on the CPU and why."""
        return self._device

    @property
    def threads(self) -> int:
        return self._loading.threads

    @property
    def path(self) -> Path:
        """The GGUF file that was opened."""
        return self._runtime.path

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runtime.tokenizer

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue a text or token ids, or answer a list of OpenAI-style messages, which may have images.

        `GenerateOptions` lists the options, among which are the fields of a `Sampler`.
        """
        with self.stream(prompt, **options) as stream:
            return stream.result

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Like `generate`, but yields the text in pieces."""
        return Stream(Reading(self._runtime, CheckedRequest(self._runtime, prompt, options)))

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """`generate` for asyncio. Tasks share batches, and cancelling one stops its work."""
        return await self.astream(prompt, **options).finish()

    def astream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(Reading(self._runtime, CheckedRequest(self._runtime, prompt, options)))

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_exceptions: Literal[False] = False,
        progress: Progress = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_exceptions: bool,
        progress: Progress = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion | Exception]: ...

    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_exceptions: bool = False,
        progress: Progress = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Any]:
        """`generate` for each prompt, in shared batches. An item may be a `Request`, with its own options.

        All are checked before any runs. With `return_exceptions`, one that fails gives its exception, and
        the others go on. `progress` overrides the model's.
        """
        return batches.generate_many(
            self._runtime, prompts, options, self._reporting(progress), return_exceptions=return_exceptions
        )

    def count_tokens(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> int:
        """The length of the prompt that `generate` would make, even if the context does not hold it."""
        return len(CheckedRequest(self._runtime, prompt, options, size=2**31).prompt)

    def score(
        self, prompt: Prompt, continuations: Iterable[str | Tokens], *, lora: Lora | None = None
    ) -> NDArray[np.float32]:
        """The log-probability of each continuation, a text or token ids. The prompt is computed once."""
        return scoring.score(self._runtime, prompt, continuations, lora)

    def classify(
        self,
        prompts: Iterable[Prompt],
        labels: Iterable[str],
        *,
        lora: Lora | None = None,
        progress: Progress = None,
    ) -> NDArray[np.float32]:
        """For each prompt, the probabilities that it goes on with each label. A row sums to 1.

        A label is appended to a text as it is, or begins the assistant's answer to messages. Each prompt is
        computed once. `progress` overrides the model's.
        """
        return scoring.classify(self._runtime, prompts, labels, lora, self._reporting(progress))

    def hidden_states(
        self, prompt: Prompt, layers: Iterable[int] | None = None, *, lora: Lora | None = None
    ) -> NDArray[np.float32]:
        """Each token's hidden state at the given `layers`, or at all, as `[layers, tokens, width]`.

        As in transformers, 0 is the embeddings and `n` the output of the `n`th layer. The last, which is also
        -1, has passed the final norm.
        """
        return embeddings.hidden_states(self._runtime, prompt, layers, lora)

    def embed(
        self,
        texts: Iterable[str],
        *,
        pooling: Literal["mean", "cls", "last"] | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
        progress: Progress = None,
    ) -> NDArray[np.float32]:
        """A vector for each text, pooled as the file says unless `pooling` is given.

        The checkpoint's prompt `prompt_name` goes before each text: its default one if not given, and none
        for "". A text that is longer than `context_size` is an error, or with `truncate` loses its end.
        `dimensions` shortens the vectors before they are normalized. `progress` overrides the model's.
        """
        return embeddings.embed(
            self._runtime,
            texts,
            pooling,
            prompt_name,
            dimensions,
            normalize,
            truncate,
            self._reporting(progress),
        )

    def embedding_prompt(self, name: str | None = None) -> str:
        """The text that `embed` puts before each input for this `prompt_name`."""
        return embeddings.stored_prompt(self._runtime, name)

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, progress: Progress = None
    ) -> NDArray[np.float32]:
        """A score for each document, which is higher the better it answers the query."""
        return embeddings.rerank(self._runtime, query, documents, truncate, self._reporting(progress))

    def chat(self, system: str | None = None, *, messages: Sequence[Message] = (), tools: Tools = ()) -> Chat:
        """Start a conversation, or go on from earlier `messages`. Every turn may call the `tools`."""
        return Chat(self, system, messages=messages, tools=tools)

    def close(self) -> None:
        """Free the weights and threads. Calls in progress, and later ones, raise ValueError."""
        self._runtime.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen, ()

    def __deepcopy__(self, _: object = None) -> Model:
        """Itself, as for any immutable value. Going through `__reduce__` would load the weights again."""
        return self

    __copy__ = __deepcopy__

    def _reporting(self, progress: Progress) -> Progress:
        return self._loading.progress if progress is None else progress

    def _facts(self) -> dict[str, str]:
        return {
            "name": repr(self._runtime.name),
            "architecture": self.architecture,
            "weights": f"{self._weight_bytes / 1e6:,.0f} MB {self._loading.form}",
            "context": f"{self._runtime.context_size} tokens",
            "device": f"{self._device} ({self._loading.isa}, {self._loading.threads} threads)",
        }

    def __repr__(self) -> str:
        return f"<Model {', '.join(self._facts().values())}>"

    def _repr_html_(self) -> str:
        return card("Model", (self._facts() | {"name": self._runtime.name}).items())
