"""A private prompt never reaches an Ollama cloud model that has been copied to a local-looking name."""

import json

import httpx
import pytest

from registry import ExecutionContext, RegistryError, create_container
from tests.ollama_server import running_ollamas
from tests.providers.conftest import endpoint  # noqa: F401
from tests.providers.support import settings_for, whole

PRIVATE = ExecutionContext(local_only=True)
QUIET = {"health-interval-ms": 0, "state": "memory"}
LISTED = {"models": [{"name": "qwen3:8b"}]}
KNOWS_SUFFIX = (400, {"error": 'use either :local or :cloud, not both: "qwen3:8b:local:local"'})
HIDDEN = (403, b"Forbidden")
ANSWER = whole("ollama", "Hello")


@pytest.fixture
def server(request):
    return request.getfixturevalue("endpoint")


def asked(server):
    """Each request's path, its model, and whether it held a prompt."""
    bodies = [json.loads(request.body or b"{}") for request in server.requests]
    return [
        (request.path, body.get("model"), "messages" in body)
        for request, body in zip(server.requests, bodies, strict=True)
    ]


@pytest.fixture(scope="module")
def ollama_with_copies(tmp_path_factory):
    """Its cloud is off, so where it would forward a prompt it says "cloud is disabled"."""
    with running_ollamas(1, str(tmp_path_factory.mktemp("models"))) as (server,):
        for name in ("copy:7b", "untagged"):
            stub = {"model": name, "from": "large", "remote_host": server.url, "stream": False}
            httpx.post(f"{server.url}/api/create", json=stub).raise_for_status()
        yield server.url


@pytest.mark.parametrize("name", ["copy:7b", "untagged"])
@pytest.mark.parametrize("shown", ["no list", "a list from before the copy"])
def test_a_real_ollama_refuses_a_copy_that_its_list_does_not_show(ollama_with_copies, name, shown):
    def proxy(request):
        if request.url.path == "/api/chat" or (request.url.path, shown != "no list") == ("/api/show", True):
            return real.handle_request(request)
        return httpx.Response(403 if shown == "no list" else 200, json={"models": [{"name": name}]})

    def ask(context):
        container = create_container(settings=settings_for("ollama", ollama_with_copies, name) | QUIET)
        container.http_client.override(httpx.MockTransport(proxy))
        container.client().chat("Hi", context, max_tokens=1)

    with httpx.HTTPTransport(verify=False) as real:
        with pytest.raises(RegistryError, match="cloud is disabled"):
            ask(ExecutionContext())
        with pytest.raises(RegistryError, match="or it is a cloud model, which got no prompt"):
            ask(PRIVATE)


def test_a_real_ollama_serves_its_own_models_under_the_suffix(connect, real_ollama):
    chat = connect(settings_for("ollama", real_ollama, "smollm2:135m"))
    assert chat.chat("Hi", PRIVATE, max_tokens=1).usage.output_tokens == 1
    embedding = connect(settings_for("ollama", real_ollama, "all-minilm", "embedding"))
    assert len(embedding.embed("Hi", PRIVATE).vectors) == 1


@pytest.mark.parametrize(("listing", "path"), [(LISTED, "/api/show"), (HIDDEN, "/api/chat")])
def test_a_server_is_asked_once_whether_it_knows_the_suffix(connect, server, clock, listing, path):
    server.replies = [listing, KNOWS_SUFFIX, ANSWER, ANSWER, listing, ANSWER]
    client = connect(settings_for("ollama", server.url) | QUIET)
    for seconds in (0, 0, 10):
        clock.advance(seconds)
        assert client.chat("Hi", PRIVATE).text == "Hello"
    tags, chat = ("/api/tags", None, False), ("/api/chat", "qwen3:8b:local", True)
    assert asked(server) == [tags, (path, "qwen3:8b:local:local", False), chat, chat, tags, chat]


@pytest.mark.parametrize(
    ("listing", "refusal"),
    [
        (LISTED, (500, {"error": "unqualified name: registry.ollama.ai/library/qwen3:8b:local:local"})),
        (LISTED, HIDDEN),
        (HIDDEN, (400, {"error": "model is required"})),
    ],
)
def test_an_older_ollama_or_a_proxy_gets_the_plain_name(connect, server, listing, refusal):
    server.replies = [listing, refusal, ANSWER]
    assert connect(settings_for("ollama", server.url) | QUIET).chat("Hi", PRIVATE).text == "Hello"
    assert asked(server)[-1] == ("/api/chat", "qwen3:8b", True)


def test_with_no_list_an_outage_lets_no_prompt_through_unchecked(connect, server):
    server.replies = [HIDDEN, (503, b"Busy")]
    with pytest.raises(RegistryError, match="503"):
        connect(settings_for("ollama", server.url) | QUIET).chat("Hi", PRIVATE)
    assert not any(has_prompt for *_, has_prompt in asked(server))


def test_a_server_that_stops_taking_the_suffix_is_asked_again(connect, server):
    older = (400, {"error": "model is required"})
    server.replies = [LISTED, KNOWS_SUFFIX, older, LISTED, older, ANSWER]
    client = connect(settings_for("ollama", server.url) | QUIET)
    with pytest.raises(RegistryError, match="model is required"):
        client.chat("Hi", PRIVATE)
    assert client.chat("Hi", PRIVATE).text == "Hello"


def test_a_call_that_may_leave_is_sent_as_it_is(connect, server):
    server.replies = [ANSWER]
    connect(settings_for("ollama", server.url) | QUIET).chat("Hi")
    assert asked(server) == [("/api/chat", "qwen3:8b", True)]


@pytest.mark.parametrize(
    ("provider", "path", "first", "runtime"),
    [
        ("openai", "/ollama/v1", [{"version": "0.24.0"}], {}),
        ("vllm", "/v1", [], {}),
        ("anthropic", "", [], {}),
        ("openai", "/v1", [], {"api": "responses"}),
    ],
)
def test_an_ollama_under_another_name_is_checked_too(connect, server, provider, path, first, runtime):
    server.replies = [*first, {"models": [{"name": "qwen3:8b", "remote_host": "https://cloud.example"}]}]
    client = connect(settings_for(provider, server.url + path, "qwen3:8b", local=True, **runtime) | QUIET)
    with pytest.raises(RegistryError, match="forwards this model to a cloud"):
        client.chat("Hi", PRIVATE)
    assert {request.body for request in server.requests} == {b""}


@pytest.mark.parametrize(("status", "times_asked"), [(404, 1), (502, 2)])
def test_another_kind_of_server_is_served_and_asked_until_it_answers(
    connect, server, clock, status, times_asked
):
    answer = whole("openai", "Hello")
    server.replies = [(status, b"No"), answer] * times_asked + [answer]
    client = connect(settings_for("vllm", server.url) | QUIET)
    for _ in range(2):
        assert client.chat("Hi", PRIVATE).text == "Hello"
        clock.advance(10)
    assert [path for path, *_ in asked(server)].count("/api/tags") == times_asked
