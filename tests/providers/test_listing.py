import pytest

from registry import create_container
from registry.core.errors import ServerError
from tests.providers.support import MODELS, codec_for, settings_for

OLLAMA_TAGS = [
    {"name": "a"},
    {"name": "minilm", "details": {"family": "bert"}},
    {"name": "alias", "remote_host": "https://example.com"},
    {"name": "big:120b-cloud"},
]
BEDROCK_MODELS = [
    {"modelId": "a", "outputModalities": ["TEXT"], "inferenceTypesSupported": ["ON_DEMAND"]},
    {"modelId": "b", "outputModalities": ["TEXT"], "inferenceTypesSupported": ["INFERENCE_PROFILE"]},
    {"modelId": "titan", "outputModalities": ["EMBEDDING"], "inferenceTypesSupported": ["ON_DEMAND"]},
]
LISTINGS = {
    "ollama": ({"/api/tags": {"models": OLLAMA_TAGS}}, ["a", "minilm!", "alias^", "big:120b-cloud^"]),
    "openai": (
        {"/v1/models": {"data": [{"id": "a"}, {"id": "text-embedding-3"}]}},
        ["a", "text-embedding-3!"],
    ),
    "together": ({"/v1/models": [{"id": "a"}]}, ["a"]),
    "azure": ({"/openai/v1/models": {"data": [{"id": "a"}]}}, ["a"]),
    "anthropic": (
        {
            "/v1/models?limit=1000": {"data": [{"id": "a"}], "has_more": True, "last_id": "a"},
            "/v1/models?limit=1000&after_id=a": {"data": [{"id": "b"}], "has_more": False, "last_id": "b"},
        },
        ["a", "b"],
    ),
    "gemini": (
        {
            "/v1beta/models?pageSize=1000": {"models": [{"name": "models/a"}], "nextPageToken": "x&y="},
            "/v1beta/models?pageSize=1000&pageToken=x%26y%3D": {
                "models": [{"name": "models/b", "supportedGenerationMethods": ["embedContent"]}]
            },
        },
        ["a", "b!"],
    ),
    "vertex": (
        {
            "/v1beta1/publishers/google/models?pageSize=100": {
                "publisherModels": [{"name": "publishers/google/models/gemini-x"}]
            }
        },
        ["gemini-x"],
    ),
    "bedrock": (
        {
            "/foundation-models": {"modelSummaries": BEDROCK_MODELS},
            "/inference-profiles?maxResults=1000": {"nextToken": "t"},
            "/inference-profiles?maxResults=1000&nextToken=t": {
                "inferenceProfileSummaries": [{"inferenceProfileId": "eu.b"}]
            },
        },
        ["a", "titan!", "eu.b"],
    ),
}
"""The pages by path, and the models: `!` marks one that is not for chat, and `^` a remote one."""


def directory(provider, url, model=None):
    return create_container(settings={"state": "memory", **settings_for(provider, url, model)}).directory()


@pytest.mark.parametrize("provider", LISTINGS)
def test_every_page_is_read_from_the_configured_address(provider, endpoint):
    pages, expected = LISTINGS[provider]
    endpoint.replies = list(pages.values())
    models = directory(provider, endpoint.url).list_models("r")
    assert [model.name + "!" * (not model.chat) + "^" * model.remote for model in models] == expected
    assert [request.path for request in endpoint.requests] == list(pages)


@pytest.mark.parametrize("provider", MODELS)
@pytest.mark.parametrize("reply", [b"<html>Log in</html>", {"status": "ok"}])
def test_some_other_service_is_not_an_empty_list(provider, reply, endpoint):
    endpoint.replies = [reply]
    with pytest.raises(ServerError):
        directory(provider, endpoint.url).list_models("r")


def test_bedrock_lists_on_its_other_host_only_from_its_usual_address():
    def path(url):
        return codec_for("bedrock", url).list_request().path

    usual = "https://bedrock-runtime.eu-west-1.amazonaws.com"
    assert path(usual) == "https://bedrock.eu-west-1.amazonaws.com/foundation-models"
    assert path("https://vpce-1.bedrock-runtime.eu-west-1.vpce.amazonaws.com") == "/foundation-models"


@pytest.mark.parametrize(
    ("model", "found"), [("Llama3", True), ("llama3:latest", True), ("llama3:8b", False)]
)
def test_ollama_finds_a_model_without_its_default_tag(model, found, endpoint):
    endpoint.replies = [{"models": [{"name": "llama3:latest"}]}]
    (check,) = directory("ollama", endpoint.url, model).check()
    assert (check.problem is None) == found


def test_ollama_knows_a_listed_model_under_each_spelling_that_it_resolves():
    listed = frozenset({"Mine:latest", "team/other:7b"})
    known = [
        "mine",
        "library/mine",
        "registry.ollama.ai/library/mine:latest",
        "registry.ollama.ai/team/other:7b",
    ]
    names = [*known, "mine:7b", "team/mine", "other:7b"]
    assert [name for name in names if codec_for("ollama").is_listed(name, listed)] == known
