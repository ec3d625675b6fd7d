"""Embedding texts and ranking documents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from llamacore import _core
from llamacore.arguments import listed, one_of, token_ids
from llamacore.errors import ContextOverflowError, UnsupportedModelError
from llamacore.progress import Progress, report
from llamacore.runtime.state import Shape, State

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from llamacore.model import Model

_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"


class _Input(NamedTuple):
    tokens: list[int]
    second: int = 0  # how many of them are the second text of a pair


def embed(
    model: Model,
    texts: Iterable[str],
    pooling: str | None,
    normalize: bool,
    truncate: bool,
    progress: Progress,
) -> NDArray[np.float32]:
    if pooling is not None:
        one_of("pooling", pooling, ("mean", "cls", "last"))
    elif (pooling := _stated_pooling(model)) in (None, "rank"):
        cause = "is a reranker, so use rerank" if pooling else "does not say how to pool its tokens"
        raise ValueError(f"{model.path} {cause}. To embed with it, give pooling='mean', 'cls' or 'last'")
    limit = model.context_size if truncate else None
    inputs = [_Input(ids) for ids in model.tokenizer.encode_documents(_texts("texts", texts), limit=limit)]
    vectors = _pooled(model, inputs, "hidden", pooling, progress)
    if normalize:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors /= np.where(lengths > 0, lengths, 1)
    return vectors


def rerank(
    model: Model, query: str, documents: Iterable[str], truncate: bool, progress: Progress
) -> NDArray[np.float32]:
    if not isinstance(query, str):
        raise TypeError(f"query must be a str, not {type(query).__name__}")
    traits = model._engine.traits
    if not traits.labels:
        raise UnsupportedModelError(
            f"{model.path} has no ranking head. Use a cross-encoder, or compare vectors from embed"
        )
    limit = model.context_size if truncate else None
    inputs = [_pair(model, query, document, limit) for document in _texts("documents", documents)]
    scores = _pooled(model, inputs, "scores", "last" if traits.causal else "cls", progress)
    if traits.causal and traits.labels > 1:  # the logits of "yes" and "no"
        scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    return scores[:, 0].copy()


def _stated_pooling(model: Model) -> str | None:
    stated = model.metadata.get(f"{model.architecture}.pooling_type")
    return _POOLING_TYPES.get(stated) if isinstance(stated, int) else None


def _texts(name: str, items: Any) -> list[str]:
    texts = listed(name, items)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} must be strings, and the one at index {index} is {type(text).__name__}")
    return texts


def _pair(model: Model, query: str, document: str, limit: int | None) -> _Input:
    template = model.metadata.get(_RERANK_TEMPLATE)
    if not isinstance(template, str):
        ids, start = model.tokenizer.encode_pair(query, document, limit=limit)
        return _Input(ids, len(ids) - start)
    return _Input(model.tokenizer.encode_pair(query, document, limit=limit, template=template)[0])


def _pooled(
    model: Model, inputs: list[_Input], output: str, pooling: str, progress: Progress
) -> NDArray[np.float32]:
    for index, (tokens, _) in enumerate(inputs):
        token_ids(f"the text at index {index}", tokens, model.vocab_size)
        if len(tokens) > model.context_size:
            raise ContextOverflowError(
                f"the text at index {index} has {len(tokens)} tokens, and the model takes "
                f"{model.context_size}. Split it, or pass truncate=True"
            )
    traits = model._engine.traits
    results = np.zeros((len(inputs), traits.width if output == "hidden" else traits.labels), np.float32)
    with report(progress, len(inputs), "embedding" if output == "hidden" else "ranking", "text") as advance:
        for batch in _batches(model, inputs):
            filled = [index for index in batch if inputs[index].tokens]
            outputs = _run(model, [inputs[index] for index in filled], output, every=pooling != "last")
            for index, rows in zip(filled, outputs, strict=True):
                results[index] = rows.mean(0, np.float64) if pooling == "mean" else rows[0]
            advance(len(batch))
    return results


def _batches(model: Model, inputs: list[_Input]) -> Iterator[range]:
    """Whole texts. One that is too large for a batch goes alone."""
    empty = model._engine.core.new_sequence(model.context_size, 0, model._cache_types)
    most_tokens, most_bytes = model._engine.batch_size, model._engine.core.cache_bytes // 2
    first = tokens = size = 0
    for index, each in enumerate(inputs):
        needed = empty.bytes_for(len(each.tokens) + _core.PAGE_TOKENS)
        tokens, size = tokens + len(each.tokens), size + needed
        if index > first and (tokens > most_tokens or size > most_bytes):
            yield range(first, index)
            first, tokens, size = index, len(each.tokens), needed
    if inputs:
        yield range(first, len(inputs))


def _run(model: Model, inputs: list[_Input], output: str, *, every: bool) -> list[NDArray[np.float32]]:
    """The rows of every token of each text, or of its last. Other calls get their turns between the steps."""
    engine = model._engine
    states = [State(engine, Shape(model.context_size, 0, model._cache_types), shifts=False) for _ in inputs]
    longest = max((len(each.tokens) for each in inputs), default=0)
    stride = engine.batch_size if engine.traits.causal else model.context_size
    pieces: list[list[NDArray[np.float32]]] = [[] for _ in inputs]
    for start in range(0, longest, stride):
        chunks = [each.tokens[start : start + stride] for each in inputs]
        counts = [len(chunk) if every else int(start + stride >= longest) for chunk in chunks]
        spans = [
            _core.Span(state.sequence, chunk, count, second=each.second)
            for state, chunk, count, each in zip(states, chunks, counts, inputs, strict=True)
        ]
        rows = model._scheduler.step_apart(spans, output)
        for some, part in zip(pieces, np.split(rows, np.cumsum(counts[:-1], dtype=int)), strict=True):
            some.append(part)
    return [np.concatenate(some) for some in pieces]
