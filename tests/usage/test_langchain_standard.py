"""LangChain's own standard tests. The pictures that they would download are made here."""

import io
import os
from types import SimpleNamespace

import pytest
from pictures import picture, write_image_model
from PIL import Image

from llamacore import Model

os.environ["LANGSMITH_TRACING_V2"] = "false"  # the first of the variables that LangSmith reads
unit = pytest.importorskip("langchain_tests.unit_tests")
integration = pytest.importorskip("langchain_tests.integration_tests")

from llamacore.langchain import ChatLlamacore, LlamacoreEmbeddings  # noqa: E402

pytestmark = [pytest.mark.anyio, pytest.mark.clients]


# With these four, the tests need none of the pytest plugins that come with them.
@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def benchmark():
    return lambda function: function()


@pytest.fixture
def snapshot():
    """Only for models that LangChain can serialize."""


@pytest.fixture
def vcr():
    """Only for models behind HTTP."""


@pytest.fixture(scope="module")
def granite(private_cache):
    with Model("ibm-granite/granite-4.0-350m") as model:
        yield model


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return Model(write_image_model(tmp_path_factory.mktemp("seeing")), context_size=4096)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    Image.fromarray(picture(0)).save(png := io.BytesIO(), "PNG")
    local = SimpleNamespace(get=lambda *_, **__: SimpleNamespace(content=png.getvalue()))
    monkeypatch.setattr("langchain_tests.integration_tests.chat_models.httpx", local)


class TestChatUnit(unit.ChatModelUnitTests):
    chat_model_class = ChatLlamacore
    chat_model_params = None

    @property
    def standard_chat_model_params(self):
        """Without `api_key`, `timeout` and `max_retries`, which could take no effect and so are refused."""
        return {"temperature": 0, "max_tokens": 100, "stop": []}

    @pytest.fixture(autouse=True)
    def _model(self, tiny):
        self.chat_model_params = {"model": tiny}


class TestChatIntegration(integration.ChatModelIntegrationTests):
    chat_model_class = ChatLlamacore
    chat_model_params = None
    supports_json_mode = supports_anthropic_inputs = supports_image_inputs = supports_image_tool_message = (
        True
    )
    supports_model_override = False  # an instance is one model

    @pytest.fixture(autouse=True)
    def _model(self, request):
        """Most of the tests take any reply, so only those that judge it get the trained model."""
        name = request.node.originalname
        if any(word in name for word in ("tool_call", "tool_choice", "as_tools", "output", "json", "agent")):
            self.chat_model_params = {"model": request.getfixturevalue("granite"), "max_tokens": 100}
        else:
            self.chat_model_params = {"model": request.getfixturevalue("seeing"), "max_tokens": 8}
        self.chat_model_params["temperature"] = 0

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": ["cache_read_input"], "stream": ["cache_read_input"]}

    def invoke_with_cache_read_input(self, *, stream=False):
        model = ChatLlamacore(**self.chat_model_params, streaming=stream)
        _, reply = (model.invoke("Hello again") for _ in range(2))
        assert reply.usage_metadata["input_token_details"]["cache_read"] > 0
        return reply


class Embedding:
    embeddings_class = LlamacoreEmbeddings
    embedding_model_params = None

    @pytest.fixture(autouse=True)
    def _model(self, tiny):
        self.embedding_model_params = {"model": tiny, "pooling": "mean"}


class TestEmbeddingsUnit(Embedding, unit.EmbeddingsUnitTests):
    pass


class TestEmbeddingsIntegration(Embedding, integration.EmbeddingsIntegrationTests):
    pass
