import itertools
import re
from contextlib import nullcontext

import pytest

from registry import ExecutionContext
from registry.core.errors import InvalidRequestError, TruncatedAnswerError
from registry.core.messages import Message
from registry.testing import faults
from tests.providers import vendor_schemas
from tests.providers.support import (
    MODELS,
    PROTOCOLS,
    ask,
    chunk,
    dump,
    encode,
    settings_for,
    sse,
    target_for,
    whole,
)

PROVIDERS = (*MODELS, "mistral")
SIGNERS = ("anthropic", "bedrock", "gemini", "vertex")
ODD_ID = "functions.weather:0|" + "x" * 70


def weather(city: str) -> str:
    """Looks outside."""
    return f"Rain in {city}"


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PROVIDERS, 2)))
def test_a_conversation_with_tools_moves_to_another_provider_and_back(first, second, connect, serve):
    server = serve()
    one, other = settings_for(first, server.url), settings_for(second, server.url)
    client = connect(
        {
            "runtimes": {first: one["runtimes"]["r"], second: other["runtimes"]["r"]},
            "models": {
                f"{name}-model": {"runtime": name, "name": each["models"]["m"]["name"]}
                for name, each in ((first, one), (second, other))
            },
        }
    )
    messages = [Message("user", "Weather in Oslo, Rome and Bern?")]
    for provider, city in ((first, "Oslo"), (second, "Rome"), (first, "Bern")):
        calls = [(ODD_ID, "weather", {"city": city})]
        server.script(faults.raw(whole(provider, calls=calls, signed=city == "Oslo")))
        reply = client.chat(messages, ExecutionContext(preferred_model=f"{provider}-model"), tools=[weather])
        (call,) = reply.tool_calls
        messages = [*reply.messages, Message("tool", weather(**call.arguments), tool_call_id=call.id)]
        vendor_schemas.check(provider, server.requests[-1].body)

    away, back = (dump(request.body).decode() for request in server.requests[1:])
    assert "c2lnbmVk" not in away
    assert ("c2lnbmVk" in back) == (first in SIGNERS)
    assert re.findall(r"(?:\"|Rain in )(Oslo|Rome)", back) == ["Oslo", "Oslo", "Rome", "Rome"]
    if first != "vertex":
        ids = re.findall(r'"(?:id|tool_call_id|tool_use_id|toolUseId)": "(.*?)"', back)
        assert ids[0] == ids[1] != ids[2] == ids[3]
        assert first == "ollama" or all(re.fullmatch(r"[a-zA-Z0-9]{9}", each) for each in ids)


def test_openrouters_reasoning_details_return_whole_and_only_to_their_model(connect, serve):
    text = {"type": "reasoning.text", "format": "some-v1", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "id": name, "data": f"of {name}"} for name in "xy"]
    fragments = [
        text | {"text": "Look ", "signature": None},
        text | {"text": "outside."},
        text | {"signature": "c2ln"},
    ]
    call = {"index": 0, "id": "x", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    events = [chunk(reasoning_details=[each]) for each in (*fragments, *sealed)]
    server = serve().script(faults.raw(sse(*events, chunk("tool_calls", tool_calls=[call]))))
    client = connect(settings_for("openrouter", server.url))
    with client.stream("Weather?", tools=[weather]) as stream:
        list(stream)
    messages = [*stream.reply.messages, Message("tool", "Rain", tool_call_id="x")]
    for model in ("m", "r/another/model"):
        client.chat(messages, ExecutionContext(preferred_model=model), tools=[weather])
    assert [request.body["messages"][1].get("reasoning_details") for request in server.requests[1:]] == [
        [text | {"text": "Look outside.", "signature": "c2ln"}, *sealed],
        None,
    ]


@pytest.mark.parametrize(
    ("provider", "typed", "path", "header"),
    [
        ("ollama", "/v1/", "/api/chat", "authorization"),
        ("openai", "", "/v1/chat/completions", "authorization"),
        ("openai", "/v1/chat/completions", "/v1/chat/completions", "authorization"),
        ("groq", "", "/openai/v1/chat/completions", "authorization"),
        ("llama.cpp", "/v1", "/v1/chat/completions", "authorization"),
        ("azure", "", "/openai/v1/chat/completions", "api-key"),
        ("azure", "/openai/v1/", "/openai/v1/chat/completions", "api-key"),
        ("anthropic", "/proxy/v1", "/proxy/v1/messages", "x-api-key"),
        ("gemini", "/v1beta", "/v1beta/models/a%3Ab:generateContent", "x-goog-api-key"),
        ("bedrock", "", "/model/a%3Ab/converse", "authorization"),
    ],
)
def test_an_address_works_as_people_type_it(provider, typed, path, header, connect, serve):
    server = serve().always(faults.raw(whole(provider, "Hi")))
    assert connect(settings_for(provider, server.url + typed, "a:b")).chat("Hello").text == "Hi"
    (request,) = server.requests
    assert request.path == path
    assert request.headers[header] == ("Bearer " if header == "authorization" else "") + "test-key-123456"


def test_a_deployment_that_refuses_max_tokens_gets_the_newer_name(connect, serve):
    refusal = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    server = serve().script(faults.error(400, refusal))
    reply = connect(settings_for("azure", server.url)).chat("Hello", max_tokens=9)
    assert server.requests[-1].body["max_completion_tokens"] == 9
    assert "renamed max_tokens to max_completion_tokens" in reply.attempts[-1].adjustments


@pytest.mark.parametrize("provider", PROTOCOLS)
def test_text_that_is_not_unicode_is_refused_before_it_is_sent(provider, connect, serve):
    server = serve()
    with pytest.raises(InvalidRequestError):
        connect(settings_for(provider, server.url)).chat("\ud800")
    assert server.requests == []


@pytest.mark.parametrize(("model", "last"), [("smollm2", "assistant"), ("Qwen3-8B", "user")])
def test_llamacpp_gets_one_last_assistant_turn_and_none_for_a_model_that_thinks(model, last):
    history = [Message("user", "A"), Message("assistant", "B"), Message("assistant", "C")]
    body, _ = encode("llamacpp", ask(history), target_for("llamacpp", model))
    roles = [message["role"] for message in body["messages"]]
    assert (roles.count("assistant"), roles[-1]) == (1, last)


def test_gemini_is_offered_a_tool_whose_name_starts_with_a_digit(connect, serve):
    tool = {"type": "function", "function": {"name": "2fa", "parameters": {"type": "object"}}}
    server = serve().always(faults.raw(whole("gemini", calls=[("c1", "_2fa", {})])))
    client = connect(settings_for("gemini", server.url))
    reply = client.chat("Hello", tools=[tool], tool_choice="2fa")
    assert [call.name for call in reply.tool_calls] == ["2fa"]
    result = {"role": "tool", "tool_call_id": "c1", "content": "Done."}
    client.chat([*reply.messages, result], tools=[tool], tool_choice="2fa")
    sent = str(server.requests[-1].body)
    assert (sent.count("'_2fa'"), sent.count("'2fa'")) == (4, 0)


@pytest.mark.parametrize(
    ("model", "extra", "made", "is_ours"),
    [
        ("unknown", None, 4096, True),
        ("unknown", None, 700, False),
        ("unknown", {"max_tokens": 9000}, 9000, False),
        ("claude-haiku-4-5", None, 64_000, False),
    ],
)
def test_a_cut_is_an_error_only_at_a_limit_that_the_codec_chose(connect, serve, model, extra, made, is_ours):
    body = whole("anthropic", "The dose is", finish="max_tokens").replace(b": 5}", b": %d}" % made)
    server = serve().always(faults.raw(body))
    client = connect(settings_for("anthropic", server.url, model, **{"extra-body": extra}))
    with pytest.raises(TruncatedAnswerError) if is_ours else nullcontext():
        assert client.chat("Hello").finish_reason == "length"
