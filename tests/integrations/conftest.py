import json

import pytest

from registry import create_container
from registry.testing import faults


def pytest_configure(config):
    for marker in ("benchmark", "vcr"):
        config.addinivalue_line("markers", f"{marker}: set by LangChain's standard tests")


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.fixture
def build():
    """Makes containers that close with the test."""
    made = []

    def build(settings, **options):
        made.append(create_container(settings={"state": "memory", **settings}, **options))
        return made[-1]

    yield build
    for container in made:
        container.client().close()


@pytest.fixture
def signing_claude(serve):
    """A server whose first answer is signed thinking and a call of `weight`, and whose others are text."""

    def answer(request):
        first = len(request.body["messages"]) == 1
        thinking = {"type": "thinking", "thinking": "I need the weight.", "signature": "c2lnbmVk"}
        call = {"type": "tool_use", "id": "toolu_1", "name": "weight", "input": {"patient": "17"}}
        blocks = [thinking, call] if first else [{"type": "text", "text": "70 kg"}]
        end, usage = (
            {"stop_reason": "tool_use" if first else "end_turn"},
            {"input_tokens": 9, "output_tokens": 4},
        )
        if not request.body.get("stream"):
            return faults.raw(
                json.dumps({"type": "message", "content": blocks, "usage": usage, **end}).encode()
            )
        events = [{"type": "message_start", "message": {"usage": usage}}]
        for index, block in enumerate(blocks):
            opened, deltas = _streamed(block)
            events.append({"type": "content_block_start", "index": index, "content_block": opened})
            events += [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events += [{"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"}]
        frames = [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode() for each in events]
        return faults.raw(*frames, headers={"content-type": "text/event-stream"})

    return serve().always(answer)


def _streamed(block):
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        text = json.dumps(block["input"])
        return block | {"input": {}}, [
            {"type": "input_json_delta", "partial_json": piece} for piece in (text[:5], text[5:])
        ]
    return {"type": "thinking", "thinking": ""}, [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]
