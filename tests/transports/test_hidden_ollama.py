"""An Ollama that is configured as OpenAI's or Anthropic's protocol never cuts a prompt unseen."""

import json
import re

import httpx
import pytest

from registry import create_container
from registry.core.errors import ContextLengthError, ServerError
from registry.upstream import hidden_ollama
from tests.providers.conftest import endpoint  # noqa: F401
from tests.providers.support import chunk, last_events, settings_for, sse, streamed, whole

MODEL = "smollm2:135m"
VERSION = {"version": "0.24.0"}
PASSED_ON = json.loads(whole("openai", "over /v1")) | {"system_fingerprint": "fp_ollama"}
NATIVE = whole("ollama", "native")
QUIET = {"health-interval-ms": 0}


def paths(server):
    return [request.path for request in server.requests]


@pytest.fixture
def server(request):
    return request.getfixturevalue("endpoint")


@pytest.fixture
def on_ollamas_port(server, monkeypatch):
    monkeypatch.setattr(hidden_ollama, "_OLLAMA_ADDRESS", re.compile(re.escape(server.url)))


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_real_ollama_refuses_a_history_that_it_would_shorten(provider, streams, connect, real_ollama):
    settings = settings_for(provider, real_ollama, MODEL)
    history = [("user", "1 2 3 4 5 " * 900), ("assistant", "Yes."), ("user", "Go on.")]
    messages = [{"role": role, "content": text} for role, text in history]
    client, shown = connect(settings), []
    with pytest.raises(ContextLengthError, match="exceeds the context length"):
        if streams:
            with client.stream(messages, max_tokens=1) as stream:
                shown += stream
        else:
            client.chat(messages, max_tokens=1)
    assert not shown
    (attempt,) = client.chat("Hi", max_tokens=1).attempts
    assert "Ollama's own API" in attempt.adjustments[0]


def test_a_real_ollama_refuses_a_text_that_it_would_embed_in_part(connect, real_ollama):
    with pytest.raises(ContextLengthError):
        connect(settings_for("openai", real_ollama, "all-minilm", "embedding")).embed("word " * 2000)


def test_a_reply_that_gives_ollama_away_is_asked_for_again_and_only_once(connect, server):
    server.replies = [PASSED_ON, VERSION, NATIVE]
    client = connect(settings_for("openai", server.url, MODEL) | QUIET)
    replies = [client.chat("Hi"), client.chat("Hi")]
    assert [(reply.text, len(reply.attempts)) for reply in replies] == [("native", 1)] * 2
    assert paths(server) == ["/v1/chat/completions", "/api/version", "/api/chat", "/api/chat"]
    assert json.loads(server.requests[-1].body)["truncate"] is False
    assert server.requests[-1].headers["authorization"] == "Bearer test-key-123456"


@pytest.mark.usefixtures("on_ollamas_port")
def test_ollamas_port_is_checked_before_any_prompt_and_an_outage_settles_nothing(connect, server):
    server.replies = [(502, b"Bad Gateway")]
    client = connect(settings_for("openai", server.url, MODEL) | QUIET)
    with pytest.raises(ServerError):
        client.chat("Hi")
    server.replies = [VERSION, NATIVE]
    assert client.chat("Hi").text == "native"
    assert set(paths(server)) == {"/api/version", "/api/chat"}


@pytest.mark.parametrize("no_version", [(404, b"Not Found"), b"<html>A web app</html>"])
def test_a_proxy_without_ollamas_api_is_asked_once_and_keeps_its_protocol(connect, server, no_version):
    server.replies = [PASSED_ON, no_version, PASSED_ON]
    client = connect(settings_for("openai", server.url, MODEL) | QUIET)
    assert [client.chat("Hi").text for _ in range(2)] == ["over /v1"] * 2
    assert paths(server) == ["/v1/chat/completions", "/api/version", "/v1/chat/completions"]


def test_a_server_that_shows_no_sign_is_asked_nothing(connect, server):
    server.replies = [whole("openai", "plain")]
    assert connect(settings_for("openai", server.url, MODEL) | QUIET).chat("Hi").text == "plain"
    assert paths(server) == ["/v1/chat/completions"]


@pytest.mark.usefixtures("on_ollamas_port")
def test_an_api_that_the_user_names_is_kept(connect, server):
    server.replies = [PASSED_ON]
    client = connect(settings_for("openai", server.url, MODEL, api="chat-completions") | QUIET)
    assert client.chat("Hi").text == "over /v1"
    assert paths(server) == ["/v1/chat/completions"]


def test_the_stream_that_is_set_aside_is_read_to_its_end_and_never_shown():
    happened = []

    def passed_on():
        yield sse(chunk(content="over /v1") | {"system_fingerprint": "fp_ollama"})
        yield last_events("openai")
        happened.append("read to the end")

    def answer(request):
        happened.append(request.url.path)
        bodies = {"/api/version": json.dumps(VERSION), "/api/chat": streamed("ollama", ["native"])}
        return httpx.Response(200, content=bodies.get(request.url.path) or passed_on())

    settings = settings_for("openai", "http://127.0.0.1:1", MODEL) | QUIET | {"state": "memory"}
    container = create_container(settings=settings)
    container.http_client.override(httpx.MockTransport(answer))
    with container.client().stream("Hi") as stream:
        assert "".join(stream) == "native"
    assert happened == ["/v1/chat/completions", "/api/version", "read to the end", "/api/chat"]
