import json
from decimal import Decimal

import msgspec
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter, ValidationError

from registry import CacheMarker, Completion, Document, Image, Message, Reply, ToolCall, Usage
from registry import create_container as create
from registry.core.messages import Thought
from registry.core.prompts import read_messages
from registry.testing import ScriptedModel

HISTORY = TypeAdapter(list[Message])
SIGNED = Thought("anthropic", "Let me see.", "c2ln")

text = st.text(max_size=5)
calls = st.builds(ToolCall, text, text, st.dictionaries(text, st.none() | st.integers(-9, 9) | text))
parts = st.one_of(
    text,
    calls,
    st.builds(Image, text, st.just("image/png")),
    st.builds(Document, text, text, text),
    st.builds(Thought, text, text, text, text, text),
    st.builds(CacheMarker, st.none() | text),
)
messages = st.builds(
    lambda role, parts, replaceable: Message(role, "", (), "c1", "", replaceable).with_parts(parts),
    st.sampled_from(["system", "user", "assistant", "tool"]),
    st.lists(parts, max_size=4),
    st.booleans(),
)


class Stage(BaseModel):
    stage: str


@pytest.fixture
def model():
    answer = '{"stage": "T1"}'
    return ScriptedModel(Completion(answer, usage=Usage(3, 4), parts=(SIGNED, answer)))


@pytest.fixture
def client(model):
    own = {"state": "memory", "default-model": "own", "models": {"own": {"price": {"input": 1, "output": 2}}}}
    with create(settings=own, chat_models={"own": model}).client() as client:
        yield client


@pytest.mark.filterwarnings("error")
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(messages, min_size=1, max_size=3))
def test_any_conversation_comes_back_whole_by_every_way(history):
    saved = HISTORY.dump_json(history)
    assert json.loads(saved) == json.loads(msgspec.json.encode(history))
    assert HISTORY.validate_json(saved) == HISTORY.validate_python(HISTORY.dump_python(history)) == history
    assert msgspec.json.decode(saved, type=list[Message]) == history
    assert list(read_messages(json.loads(saved))) == history


@pytest.mark.filterwarnings("error")
def test_a_reply_comes_back_with_its_typed_output_cost_and_signed_reasoning(client):
    class Saved(BaseModel):
        reply: Reply[Stage]
        usage: Usage

    reply = client.chat("Stage it", output=Stage)
    loaded = Saved.model_validate_json(Saved(reply=reply, usage=reply.usage).model_dump_json())
    assert (loaded.reply, loaded.usage) == (reply, Usage(3, 4))
    assert loaded.reply.cost == Decimal("0.000011") and loaded.reply.messages[-1].thoughts == (SIGNED,)


def test_a_loaded_system_message_is_still_replaced_by_the_next(client, model):
    saved = HISTORY.dump_json(list(client.chat("hi", system="Old").messages))
    client.chat([*json.loads(saved), Message("user", "More")], system="New")
    assert [each.text for each in model.requests[1].messages if each.role == "system"] == ["New"]


@pytest.mark.parametrize("part", [{"text": "lost"}, {"type": "video"}, {"type": "thought"}, 7])
def test_a_part_that_cannot_be_read_is_refused_and_not_dropped(part):
    with pytest.raises(ValidationError):
        HISTORY.validate_python([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("declared", [None, Reply, Reply[Stage]], ids=str)
def test_fastapi_takes_a_conversation_and_returns_a_reply(client, model, declared):
    app = FastAPI()

    @app.post("/chat", response_model=declared)
    def chat(history: list[Message]):
        return client.chat(history, output=Stage)

    @app.get("/wrapped")
    def wrapped() -> dict:
        return {"reply": client.chat("hi")}

    web, question = TestClient(app), {"role": "user", "content": "hi"}
    first = web.post("/chat", json=[question]).json()
    web.post("/chat", json=[*first["messages"], question]).raise_for_status()
    assert model.requests[1].messages[1].thoughts == (SIGNED,)
    assert TypeAdapter(Reply[Stage]).validate_python(first).output == Stage(stage="T1")
    assert web.get("/wrapped").json()["reply"]["usage"]["output_tokens"] == 4
    assert "signature" in web.get("/openapi.json").text
