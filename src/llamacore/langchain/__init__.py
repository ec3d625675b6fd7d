"""A chat model and embeddings for LangChain, which run in this process. They need the `langchain` extra."""

try:
    from llamacore.langchain.chat import ChatLlamacore
    from llamacore.langchain.embeddings import LlamacoreEmbeddings
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "langchain_core":
        raise
    raise ModuleNotFoundError(
        "llamacore.langchain needs LangChain. Install llamacore with its `langchain` extra, or run: "
        "pip install -U langchain-core",
        name="langchain_core",
    ) from None

__all__ = ["ChatLlamacore", "LlamacoreEmbeddings"]
