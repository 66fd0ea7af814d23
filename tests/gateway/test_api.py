import base64
import json
import struct
from urllib.parse import unquote

import pytest
from fastapi import FastAPI

from registry.testing import faults
from tests.fleet import chain, dead
from tests.gateway.support import ANSWER, CHAT, events, refusal, text_of, until, write_config

TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}


@pytest.fixture
def upstream(serve):
    return serve()


@pytest.fixture
def web(gateway, upstream):
    settings = chain(upstream, upstream, models={"b": {"aliases": ["big"]}}, layer2={"model": "b"})
    settings["models"]["e"] = {"runtime": "on-a", "type": "embedding"}
    return gateway(settings)


def test_a_name_picks_its_model_and_the_reply_says_why(web):
    for name, model, source in [
        ("layer1", "a", "tier:1"),
        ("layer2", "b", "tier:2"),
        ("auto", "a", "primary_chat_model"),
        ("b", "b", "explicit_model"),
        ("big", "b", "explicit_model"),
    ]:
        response = web.chat(name)
        assert (response.json()["model"], response.json()["choices"][0]["message"]["content"]) == (
            model,
            ANSWER,
        )
        assert (response.headers["x-modelreg-source"], response.headers["x-modelreg-fallback"]) == (
            source,
            "false",
        )


def test_a_fallback_is_told_and_can_be_found_by_its_request_id(gateway, serve):
    web = gateway(chain(dead(serve()), serve()))
    response = web.chat(user="ann")
    assert response.json()["model"] == response.headers["x-modelreg-model"] == "b"
    assert (response.headers["x-modelreg-source"], response.headers["x-modelreg-fallback"]) == (
        "tier:1:backup",
        "true",
    )
    [record] = web.container.usage().find(response.headers["x-request-id"])
    assert (record.user_id, record.fallback_cause) == ("ann", "connection")


def test_a_name_that_is_not_listed_reaches_nothing(web, upstream):
    for name in ("", "layer3", "qwen2.5:7b", "on-a/other", f"{upstream.url}/a"):
        assert refusal(web.chat(name)) == refusal(web.embed(name)) == (404, "model_not_found")
    assert not upstream.requests


def test_models_are_listed(web):
    names = [each["id"] for each in web.get("/v1/models").json()["data"]]
    assert sorted(names) == ["a", "auto", "b", "big", "e", "layer1", "layer2"]
    assert web.get("/v1/models/big").json()["owned_by"] == "on-b"
    assert refusal(web.get("/v1/models/c")) == (404, "model_not_found")


def test_options_tools_and_images_reach_the_model(web, upstream):
    upstream.script(faults.answer("", tool_calls=[("look_up", {"id": 7})]))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    sent = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "What?"}, image]}],
        "tool_choice": {"type": "function", "function": {"name": "look_up"}},
        "temperature": 0,
        "stop": ["END"],
        "seed": 3,
    }
    response = web.chat(tools=[TOOL], max_completion_tokens=9, n=1, logprobs=None, **sent)

    body = upstream.requests[0].body
    assert {name: body[name] for name in sent} == sent
    assert (body["max_tokens"], body["tools"][0]["function"]["name"]) == (9, "look_up")
    [choice] = response.json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "look_up", "arguments": '{"id":7}'}
    assert "x-modelreg-ignored" not in response.headers


def test_a_field_that_cannot_be_honoured_is_refused_by_name(web, upstream):
    for name, value in {
        "n": 2,
        "logit_bias": {"1": 5},
        "functions": [{"name": "f"}],
        "temprature": 1,
        "api_base": upstream.url,
        "base_url": upstream.url,
        "api_key": "mine",
        "extra_headers": {"authorization": "mine"},
        "stream": "yes",
        "stream_options": 1,
        "tool_choice": "any",
        "response_format": {"type": "xml"},
        "user": "u" * 257,
        "messages": "Hello",
    }.items():
        response = web.chat(**{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert not upstream.requests


def test_a_hint_that_is_ignored_is_reported(web):
    response = web.chat(
        store=True,
        drop_params=True,
        repeat_last_n=64,
        service_tier="auto",
        tools=[TOOL | {"colour": "red"}],
        messages=[{"role": "user", "content": "x", "weight": 1}],
    )
    assert (
        response.headers["x-modelreg-ignored"]
        == "store, drop_params, repeat_last_n, tools.colour, messages.weight"
    )


def test_what_was_changed_or_estimated_is_reported(gateway, serve):
    upstream = serve().always(faults.answer(usage=None))
    web = gateway(chain(upstream, models={"a": {"capabilities": {"max-output-tokens": 5}}}))
    headers = web.chat(max_tokens=50).headers
    assert "max_tokens to 5" in headers["x-modelreg-adjustments"]
    assert headers["x-modelreg-usage-estimated"] == "true"
    closing = events(web.chat(max_tokens=50, stream=True).text)[-2]["modelreg"]
    assert (closing["adjustments"], closing["usage_estimated"]) == ([headers["x-modelreg-adjustments"]], True)


def test_a_callers_text_stays_text_in_headers(web):
    name = "x\r\nset-cookie: 한=%0a"
    response = web.chat(
        messages=[{"role": "user", "content": "x", name: 1}], headers={"x-request-id": "a b<c>"}
    )
    assert unquote(response.headers["x-modelreg-ignored"]) == f"messages.{name}"
    assert "set-cookie" not in response.headers
    assert response.headers["x-request-id"].isalnum()
    assert web.chat(headers={"x-request-id": "job-7"}).headers["x-request-id"] == "job-7"


def test_a_callers_headers_do_not_go_upstream(web, upstream):
    web.chat(key="mine", headers={"x-api-key": "mine", "openai-organization": "mine"})
    assert "mine" not in json.dumps(upstream.requests[0].headers)


@pytest.mark.parametrize("stream", [False, True])
def test_json_comes_bare_and_checked(web, upstream, stream):
    schema = {"type": "object", "properties": {"dose": {"type": "integer"}}, "required": ["dose"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "dose", "schema": schema}}
    upstream.script(faults.answer('Here:\n```json\n{"dose": 125}\n```'))
    response = web.chat(response_format=wanted, stream=stream)
    text = text_of(events(response.text)) if stream else response.json()["choices"][0]["message"]["content"]
    assert text == '{"dose":125}'

    upstream.always(faults.answer('{"dose": 12', finish_reason="length"))
    response = web.chat(response_format=wanted, stream=stream)
    assert (events(response.text)[-1] if stream else response.json())["error"]["code"] == "invalid_output"


def test_embeddings_come_as_floats_or_base64(web):
    answer = web.embed("auto", input=["ab", "abc"], dimensions=2).json()
    assert (answer["model"], [each["embedding"] for each in answer["data"]]) == ("e", [[2, 1], [3, 1]])
    packed = web.embed(input="abcd", encoding_format="base64").json()["data"][0]["embedding"]
    assert struct.unpack("<3f", base64.b64decode(packed)) == (4, 1, 1)


def test_bad_embedding_requests_are_refused(web, upstream):
    for fields in (
        {"input": []},
        {"input": [1, 2]},
        {"input": ["x"] * 2049},
        {"input": ["x", ""]},
        {"encoding_format": "int8"},
        {"dimensions": "2"},
        {"api_base": upstream.url},
        {"model": "layer1"},
    ):
        assert web.embed(**fields).status_code == 400
    assert "check_embedding_ctx_length=False" in web.embed(input=[[1, 2]]).text
    assert web.chat("e").status_code == 400
    assert not upstream.requests


def test_auto_needs_an_embedding_model(gateway, upstream):
    assert refusal(gateway(chain(upstream)).embed("auto")) == (404, "model_not_found")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (faults.error(500), (502, "upstream_server")),
        (faults.drop(), (502, "upstream_connection")),
        (faults.error(401), (502, "upstream_authentication")),
        (faults.error(404, code="model_not_found"), (502, "upstream_model_not_found")),
        (faults.error(400, code="context_length_exceeded"), (400, "context_length_exceeded")),
        (faults.error(400, code="content_filter"), (400, "content_filter")),
        (faults.hang(), (504, "upstream_timeout")),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_an_upstream_failure_gets_its_status(gateway, serve, fault, expected, stream):
    limit = {"timeout-ms": 50} if fault.mishap == "hang" else {}
    assert refusal(gateway(chain(serve().always(fault), **limit)).chat(stream=stream)) == expected


def test_a_rate_limit_says_how_long_to_wait(gateway, serve):
    web = gateway(chain(serve().always(faults.error(429, retry_after=900))))
    for response in (web.chat(), web.chat()):
        assert refusal(response) == (429, "rate_limit_exceeded")
        assert 0 < int(response.headers["retry-after"]) <= 900


def test_wrong_paths_and_methods_get_errors_in_the_same_shape(web):
    assert refusal(web.post("/v1/images", json={})) == (404, "unknown_url")
    assert refusal(response := web.get(CHAT)) == (405, "method_not_allowed")
    assert response.headers["allow"] == "POST"


def test_our_own_failure_is_a_500_that_quotes_nothing(web, monkeypatch, caplog):
    def fail(messages, *_, **__):
        raise KeyError(messages)

    monkeypatch.setattr(web.container.async_client(), "chat", fail)
    response = web.chat()
    assert refusal(response) == (500, "internal_error")
    assert f"KeyError in request {response.headers['x-request-id']}" in caplog.text
    assert "Hello" not in caplog.text + response.text


def test_readiness_follows_the_models_and_liveness_does_not(gateway, serve, clock):
    upstream = serve(models=["a"])
    web = gateway(chain(upstream, breaker={"failure-threshold": 1}))
    assert web.get("/health/ready").status_code == 200
    upstream.stop()
    web.chat()
    assert (web.get("/health/ready").status_code, web.get("/health/live").status_code) == (503, 200)
    upstream.start()
    clock.advance(600)
    until(lambda: web.get("/health/ready").status_code == 200)


def test_with_nothing_configured_it_finds_ollama_or_says_what_to_do(gateway, serve, monkeypatch):
    ollama = dead(serve(models=["qwen2.5:7b"]))
    monkeypatch.setenv("OLLAMA_HOST", ollama.url)
    web = gateway()
    assert refusal(response := web.chat("auto")) == (503, "not_configured")
    assert "ollama pull" in response.text
    ollama.start()
    assert web.chat("qwen2.5:7b").json()["model"] == "qwen2.5:7b"


def test_an_edit_applies_and_a_bad_one_does_not(gateway, upstream, tmp_path, clock):
    settings = chain(upstream, upstream)
    web = gateway(file=(file := write_config(tmp_path / "live.yml", settings)))

    def answers_after(edit):
        write_config(file, edit)
        for _ in range(3):
            clock.advance(1)
            model = web.chat().json()["model"]
        return model

    assert answers_after(settings | {"layer1": {"model": "b"}}) == "b"
    assert answers_after("layer1: {modle: a}") == "b"
    assert "modle" in web.get("/status.json").json()["alerts"][0]["details"][0]


def test_it_can_be_mounted_in_fastapi(gateway, upstream):
    def mounted(gateway_app):
        app = FastAPI()
        app.middleware("http")(lambda request, call_next: call_next(request))
        app.mount("/llm", gateway_app)
        return app

    web = gateway(chain(upstream), wrap=mounted)
    web.base_url = f"{web.url}/llm"
    assert web.chat().json()["model"] == "a"
    assert text_of(events(web.chat(stream=True).text)) == ANSWER
    assert web.get("/v1/models/a").json()["id"] == "a"
    assert web.get("/status.json").json()["month"]["total"]["calls"] == 2
    assert refusal(web.chat(headers={"origin": "https://other.example"})) == (403, "origin_not_allowed")
