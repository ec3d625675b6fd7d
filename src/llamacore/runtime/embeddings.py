"""Embedding texts, ranking documents, and the hidden states of a prompt."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacore.arguments import integer, listed, one_of, switch, token_ids
from llamacore.errors import ContextOverflowError, ModelFileError, UnsupportedModelError
from llamacore.lora import Lora
from llamacore.progress import Progress, report
from llamacore.runtime.jobs import HiddenStatesJob, PrefillJob
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.request import Prompt, encode_prompt
from llamacore.runtime.sequence import SequenceState

_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_KEYS = "llamacore.embedding."  # a sentence-transformers checkpoint's own settings


class _Input(NamedTuple):
    tokens: list[int]
    second: int = 0  # how many of them are the second text of a pair


def longest_text(metadata: Mapping[str, Any]) -> int | None:
    """The most tokens that the checkpoint gives its model, if it says."""
    return _size(metadata, "max_length")


def embed(
    runtime: Runtime,
    texts: Iterable[str],
    pooling: str | None,
    prompt_name: str | None,
    dimensions: int | None,
    normalize: bool,
    truncate: bool,
    progress: Progress,
) -> NDArray[np.float32]:
    if pooling is not None:
        one_of("pooling", pooling, ("mean", "cls", "last"))
    elif (pooling := _stated_pooling(runtime.metadata)) in (None, "rank"):
        cause = "is a reranker, so use rerank" if pooling else "does not say how to pool its tokens"
        raise ValueError(f"{runtime.path} {cause}. To embed with it, give pooling='mean', 'cls' or 'last'")
    if dimensions is not None:
        dimensions = integer("dimensions", dimensions, 1, runtime.engine.traits.width)
    normalizes = switch("normalize", normalize)
    _check_dense_layers(runtime)
    prompt, encode = stored_prompt(runtime, prompt_name), runtime.tokenizer.encode_documents
    ids = encode([prompt + text for text in _texts("texts", texts)], limit=_limit(runtime, truncate))
    skipped = 0
    if prompt and runtime.metadata.get(f"{_KEYS}include_prompt") is False:
        [alone] = encode([prompt])
        skipped = len(alone) - (not runtime.tokenizer.piece(alone[-1]))
    vectors = _pooled(runtime, [_Input(each) for each in ids], "hidden", pooling, skipped, progress)
    vectors = np.ascontiguousarray(vectors[:, : dimensions or _size(runtime.metadata, "dimensions")])
    if normalizes:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors /= np.where(lengths > 0, lengths, 1)
    return vectors


def rerank(
    runtime: Runtime, query: str, documents: Iterable[str], truncate: bool, progress: Progress
) -> NDArray[np.float32]:
    if not isinstance(query, str):
        raise TypeError(f"query must be a str, not {type(query).__name__}")
    traits = runtime.engine.traits
    if not traits.labels:
        raise UnsupportedModelError(
            f"{runtime.path} has no ranking head. Use a cross-encoder, or compare vectors from embed"
        )
    query, limit = stored_prompt(runtime, None) + query, _limit(runtime, truncate)
    inputs = [_pair(runtime, query, document, limit) for document in _texts("documents", documents)]
    scores = _pooled(runtime, inputs, "scores", "last" if traits.causal else "cls", 0, progress)
    if traits.causal and traits.labels > 1:  # the logits of "yes" and "no"
        scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    return scores[:, 0].copy()


def hidden_states(
    runtime: Runtime, prompt: Prompt, layers: Iterable[int] | None, lora: Lora | None
) -> NDArray[np.float32]:
    traits = runtime.engine.traits
    last = traits.layers
    asked = range(last + 1) if layers is None else listed("layers", layers)
    numbers = [integer("each of layers", layer, -last - 1, last) % (last + 1) for layer in asked]
    if traits.streams > 1 and set(numbers) - {0, last}:
        raise UnsupportedModelError(
            f"{runtime.path} has several residual streams between its layers, so layers can only be 0 and -1"
        )
    adapter, tokens = runtime.loras.get(lora), encode_prompt(runtime, prompt, None, {}, runtime.context_size)
    job = HiddenStatesJob(_state_for(runtime, tokens), tokens, numbers, adapter)
    runtime.scheduler.complete([job])
    for layer, rows in zip(numbers, job.states, strict=True):
        rows *= 1 if layer == last else traits.stream_scale
    return job.states


def _state_for(runtime: Runtime, tokens: list[int]) -> SequenceState:
    state = runtime.disposable_state(len(tokens))
    if state.long_rope_from < len(tokens):
        state.long_rope_from = 0  # every row is one of the whole text
    return state


def _check_dense_layers(runtime: Runtime) -> None:
    """llama.cpp's converter leaves them out by default. Only files from `convert` have a `vocab_size`."""
    keys = runtime.metadata
    marks = ("gemma-embedding.dense_2_feat_in", "gemma-embedding.vocab_size")
    if keys["general.architecture"] == "gemma-embedding" and not any(mark in keys for mark in marks):
        warnings.warn(
            f"{runtime.path} lacks EmbeddingGemma's two dense layers, so its vectors are not those of "
            "sentence-transformers. To get them, open the model's checkpoint instead",
            stacklevel=4,
        )


def _stated_pooling(metadata: Mapping[str, Any]) -> str | None:
    stated = metadata.get(f"{metadata['general.architecture']}.pooling_type")
    return _POOLING_TYPES.get(stated) if isinstance(stated, int) else None


def _size(metadata: Mapping[str, Any], name: str) -> int | None:
    value = metadata.get(_KEYS + name)
    if value is not None and not (isinstance(value, int) and 0 < value < 1 << 31):
        raise ModelFileError(f"{_KEYS}{name} is {value!r}. Convert the model again")
    return value


def stored_prompt(runtime: Runtime, name: str | None) -> str:
    """The text that goes before each input."""
    name = runtime.metadata.get(f"{_KEYS}default_prompt_name") if name is None else name
    if not name:
        return ""
    names, texts = (runtime.metadata.get(_KEYS + key, ()) for key in ("prompt_names", "prompts"))
    if name not in (prompts := dict(zip(names, texts, strict=False))):
        raise ValueError(f"{runtime.path} has no prompt named {name!r}. Its prompts are {list(prompts)}")
    return str(prompts[name])


def _limit(runtime: Runtime, truncate: bool) -> int:
    """Where encoding stops. One token more than fits is enough to refuse a text."""
    return runtime.context_size + (not switch("truncate", truncate))


def _texts(name: str, items: Any) -> list[str]:
    texts = listed(name, items)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} must be strings, and the one at index {index} is {type(text).__name__}")
    return texts


def _pair(runtime: Runtime, query: str, document: str, limit: int) -> _Input:
    template = runtime.metadata.get(_RERANK_TEMPLATE)
    template = template if isinstance(template, str) else None
    ids, start = runtime.tokenizer.encode_pair(query, document, limit=limit, template=template)
    return _Input(ids, len(ids) - start)


def _pooled(
    runtime: Runtime, inputs: list[_Input], output: str, pooling: str, skipped: int, progress: Progress
) -> NDArray[np.float32]:
    """Runs each text as a job. Pooling passes over its first `skipped` tokens."""
    for index, (tokens, _) in enumerate(inputs):
        token_ids(f"the text at index {index}", tokens, runtime.vocab_size)
        if len(tokens) > runtime.context_size:
            raise ContextOverflowError(
                f"the text at index {index} has more than the {runtime.context_size} tokens that the model "
                "takes. Split it, or pass truncate=True"
            )
    traits = runtime.engine.traits
    results = np.zeros((len(inputs), traits.width if output == "hidden" else traits.labels), np.float32)
    indexes: dict[PrefillJob, int] = {}

    def jobs() -> Iterator[PrefillJob]:
        for index, (tokens, second) in enumerate(inputs):
            if len(tokens) <= skipped:
                advance(1)
                continue
            outputs = 1 if pooling == "last" else len(tokens) - skipped
            job = PrefillJob(_state_for(runtime, tokens), tokens, outputs, output=output, second=second)
            indexes[job] = index
            yield job

    action = "embedding" if output == "hidden" else "ranking"
    with (
        report(progress, len(inputs), action, "text") as advance,
        closing(runtime.scheduler.run(jobs())) as done,
    ):
        for job in done:
            results[indexes.pop(job)] = job.rows.mean(0, np.float64) if pooling == "mean" else job.rows[0]
            advance(1)
    return results
