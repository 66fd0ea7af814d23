"""LangChain's own tests of a chat model and of embeddings, against a server that does as it is asked.

Their tests of images and PDFs download a sample, so test_langchain.py has those.
"""

import json
import re

import pytest
from langchain_tests import integration_tests, unit_tests

from registry.integrations.langchain import RegistryChatModel, RegistryEmbeddings
from registry.testing import faults
from tests.fleet import chain

JOKE = {"setup": "Why?", "punchline": "Because."}


def obliging(request):
    body = request.body
    if "messages" not in body:
        return faults.answer()
    last, choice = body["messages"][-1], body.get("tool_choice")
    if body.get("response_format"):
        return faults.answer(json.dumps(JOKE))
    if not body.get("tools") or last["role"] == "tool":
        return faults.answer("A few words.")
    named = [choice["function"]["name"]] if isinstance(choice, dict) else []
    tool = next(each["function"] for each in body["tools"] if named in ([], [each["function"]["name"]]))
    quoted = re.search("'(.*)'|$", str(last["content"]))[1] or "text"
    fields = tool["parameters"].get("properties", {})
    arguments = {name: 3 if field.get("type") == "integer" else quoted for name, field in fields.items()}
    return faults.answer("", tool_calls=[(tool["name"], arguments)])


class OnARegistry:
    chat_model_class = RegistryChatModel
    embeddings_class = RegistryEmbeddings
    supports_json_mode = supports_anthropic_inputs = True
    model_override_value = "b"

    @pytest.fixture(autouse=True)
    def _registry(self, build, serve):
        server = serve().always(obliging)
        settings = chain(server, server, server, models={"c": {"type": "embedding", "primary": True}})
        settings["layer1"]["backups"] = ["b"]
        self.chat_model_params = self.embedding_model_params = {"container": build(settings)}

    chat_model_params = embedding_model_params = None

    @pytest.fixture
    def benchmark(self):
        """Runs once what their timing tests would repeat."""
        return lambda function: function()

    @pytest.fixture
    def vcr(self):
        pytest.skip("LangChain times a stream only from a recording.")


class TestChatModelUnit(OnARegistry, unit_tests.ChatModelUnitTests):
    pass


class TestChatModel(OnARegistry, integration_tests.ChatModelIntegrationTests):
    pass


class TestEmbeddingsUnit(OnARegistry, unit_tests.EmbeddingsUnitTests):
    pass


class TestEmbeddings(OnARegistry, integration_tests.EmbeddingsIntegrationTests):
    pass
