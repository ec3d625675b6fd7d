"""`/v1/embeddings` and `/v1/rerank`."""

import asyncio
import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from llamacore.server.body import Fields, Json, Strings
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Emit
from llamacore.server.service import Service, in_turn

# A call to the model cannot be cancelled. So it gets about this many tokens, and the next one can be.
_SLICE_TOKENS = 512


class EmbeddingBody(Fields):
    input: Annotated[Strings, Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["mean", "cls", "last"] | None = None
    prompt_name: str | None = None
    normalize: bool = True
    truncate: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, texts: Any) -> Any:
        if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
            raise ValueError(
                "must be text. A client's token ids come from its own tokenizer, and mean other words to "
                "this model. With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False"
            )
        return texts


class RerankBody(Fields):
    query: str
    documents: Annotated[Strings, Field(min_length=1)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False

    @field_validator("documents", mode="before")
    @classmethod
    def _texts(cls, documents: Any) -> Any:
        if not isinstance(documents, list):
            return documents
        if any(isinstance(each, dict) and each.keys() - {"text"} for each in documents):
            raise ValueError('only the field "text" of a document is ranked. Put all of it there')
        return [each.get("text") if isinstance(each, dict) else each for each in documents]


async def embed(service: Service, body: EmbeddingBody, emit: Emit) -> Json:
    model, prompt = service.model, service.model.embedding_prompt(body.prompt_name)

    def encode(text: str, limit: int) -> list[int]:
        return model.tokenizer.encode_documents([prompt + text], limit=limit)[0]

    options = body.model_dump(include={"pooling", "prompt_name", "dimensions", "normalize", "truncate"})
    work = partial(model.embed, **options, progress=False)
    vectors, usage = await _compute(service, "input", body.input, body.truncate, encode, work)

    def spell(vector: NDArray[np.float32]) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    spelled = await asyncio.to_thread(list, map(spell, vectors))
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelled)]
    return {"object": "list", "model": service.name, "data": data, "usage": usage}


async def rerank(service: Service, body: RerankBody, emit: Emit) -> Json:
    model, template = service.model, service.model.metadata.get("tokenizer.chat_template.rerank")
    query = model.embedding_prompt() + body.query

    def encode(text: str, limit: int) -> list[int]:
        return model.tokenizer.encode_pair(query, text, limit=limit, template=template)[0]

    work = partial(model.rerank, body.query, truncate=body.truncate, progress=False)
    scores, usage = await _compute(service, "documents", body.documents, body.truncate, encode, work)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    ]
    return {"object": "list", "model": service.name, "results": results, "usage": usage}


async def _compute(
    service: Service,
    name: str,
    texts: list[str],
    truncate: bool,
    encode: Callable[[str, int], list[int]],
    work: Callable[[list[str]], NDArray[np.float32]],
) -> tuple[NDArray[np.float32], Json]:
    """The results of `work` and their `usage`. `encode(text, limit)` first counts each text's tokens."""
    size, lengths, results = service.model.context_size, [], []
    for index, text in enumerate(texts):
        lengths.append(len(await asyncio.to_thread(encode, text, size if truncate else size + 1)))
        if lengths[-1] > size:
            message = f"{name}[{index}] has more than the model's {size} tokens. Split it, or set truncate"
            raise ApiError(message, name, code="context_length_exceeded")
    for part in _slices(lengths):
        results.append(await in_turn(service.embedding, partial(work, texts[part])))
        service.metrics.prompt_tokens.inc(sum(lengths[part]))
    return np.concatenate(results), {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths)}


def _slices(lengths: list[int]) -> Iterator[slice]:
    first = tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > _SLICE_TOKENS:
            yield slice(first, index)
            first, tokens = index, 0
        tokens += length
    yield slice(first, None)
