"""LangChain's embeddings."""

from contextlib import suppress
from typing import Any

from langchain_core.embeddings import Embeddings

from llamacore.langchain.opening import Source, opened


class LlamacoreEmbeddings(Embeddings):
    """`model` is a `Model` or its source. The other arguments are those of `Model` and of `Model.embed`.

    Queries and documents get the checkpoint's stored prompts for them, as in sentence-transformers.
    `query_prompt_name` and `document_prompt_name` name others, or are "" for none.
    """

    def __init__(
        self,
        model: Source,
        *,
        query_prompt_name: str | None = None,
        document_prompt_name: str | None = None,
        **arguments: Any,
    ) -> None:
        if "prompt_name" in arguments:
            raise TypeError("give query_prompt_name and document_prompt_name in place of prompt_name")
        self.model, self._options = opened(model, arguments)
        self._query_prompt = self._prompt_name(query_prompt_name, "query")
        self._document_prompt = self._prompt_name(document_prompt_name, "document", "passage", "corpus")

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._embed(texts, self._document_prompt)

    def embed_query(self, text: str) -> list[float]:
        return self._embed([text], self._query_prompt)[0]

    def _prompt_name(self, name: str | None, *usual: str) -> str | None:
        if name is None:
            stored = {}
            for each in usual:
                with suppress(ValueError):  # it has none of that name
                    stored[each] = self.model.embedding_prompt(each)
            # sentence-transformers saves an empty "document" even beside a "passage".
            name = next(filter(stored.get, stored), next(iter(stored), None))
        self._embed([], name)  # checks the name and the options
        return name

    def _embed(self, texts: list[str], prompt_name: str | None) -> list[list[float]]:
        vectors: list[list[float]] = self.model.embed(
            texts, prompt_name=prompt_name, **self._options
        ).tolist()
        return vectors
