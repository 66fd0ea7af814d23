"""Against a real llama.cpp, whose chat template takes only one system message."""

from typing import Literal

import pytest
from pydantic import BaseModel

from registry import Image, Message
from registry.core.errors import BadRequestError, ContextLengthError
from tests.providers.support import settings_for

QUESTION = "What is the capital of France?"
TWO_SYSTEM_MESSAGES = [
    Message("system", "Be brief."),
    Message("user", QUESTION),
    Message("system", "Be kind."),
]


class Answer(BaseModel):
    city: Literal["Paris", "Rome"]


def weather(city: Literal["Paris", "Rome"]) -> str:
    """Looks outside."""
    return "Rain"


def clock(zone: Literal["UTC"]) -> str:
    """Tells the time."""
    return "Noon"


@pytest.fixture
def client(connect, real_llamacpp):
    return connect(settings_for("llamacpp", real_llamacpp))


@pytest.mark.parametrize(("api", "limit"), [("chat-completions", 7), ("responses", 16)])
def test_a_stream_equals_the_whole_reply(api, limit, connect, real_llamacpp):
    client = connect(settings_for("llamacpp", real_llamacpp, api=api))
    reply = client.chat(QUESTION, temperature=0, max_tokens=limit)
    with client.stream(QUESTION, temperature=0, max_tokens=limit) as stream:
        assert "".join(stream) == reply.text
    assert "Paris" in reply.text
    assert (stream.reply.usage.output_tokens, stream.reply.usage.estimated) == (
        reply.usage.output_tokens,
        False,
    )


def test_a_schema_is_enforced_by_the_server(client):
    reply = client.chat(QUESTION, output=Answer, temperature=0, max_tokens=60)
    assert isinstance(reply.output, Answer)
    assert len(reply.attempts) == 1


def test_a_tool_may_have_patterns_that_the_server_cannot_compile(client):
    properties = {
        "code": {"type": "string", "pattern": r"^\d{3}$"},
        "word": {"type": "string", "pattern": "abc"},
    }
    tool = {"name": "find", "parameters": {"type": "object", "properties": properties}}
    assert client.chat("Hello", tools=[tool], temperature=0, max_tokens=1).usage.output_tokens == 1


def test_log_probabilities_spell_the_answer(client):
    reply = client.chat(QUESTION, temperature=0, max_tokens=4, top_logprobs=2, min_p=0.1)
    assert "".join(each.token for each in reply.logprobs) == reply.text
    assert ({len(each.top) for each in reply.logprobs}, reply.attempts[0].adjustments) == ({2}, ())


def test_the_named_tool_is_called_although_the_model_prefers_another(client):
    example = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    messages = [*[Message("user", "Again."), Message("assistant", example)] * 2, Message("user", "Again.")]
    options = {"temperature": 0, "max_tokens": 50, "parallel_tool_calls": False}
    reply = client.chat(messages, tools=[weather, clock], tool_choice="clock", **options)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("clock", {"zone": "UTC"})]


def test_a_history_that_the_template_refuses_is_fitted_to_it(client, connect, real_llamacpp):
    assert client.chat(TWO_SYSTEM_MESSAGES, max_tokens=1).usage.output_tokens == 1
    with pytest.raises(BadRequestError, match="must be at the beginning"):
        connect(settings_for("openai", real_llamacpp)).chat(TWO_SYSTEM_MESSAGES, max_tokens=1)


def test_what_the_model_cannot_take_is_the_requests_fault(client):
    with pytest.raises(ContextLengthError):
        client.chat("word " * 2000, max_tokens=1)
    with pytest.raises(BadRequestError):
        client.chat([Message("user", ("What is this?", Image.from_bytes(b"\x89PNG", "image/png")))])


def test_its_model_is_listed(client):
    assert len(client.container.directory().list_models("r")) == 1
