"""An application's own models: streamed, and for embeddings."""

import asyncio
import threading

import pytest

import registry
from registry import Completion, ExecutionContext, ReasoningDelta, ToolCall, ToolCallDelta, Usage
from registry.testing import ScriptedModel
from tests.fleet import kinds

SETTINGS = {"layer1": {"model": "own", "backup": "spare"}}


class Streaming:
    local = True

    def __init__(self, *items):
        self.items = items

    def complete(self, request):
        return "whole"

    def stream(self, request):
        for item in self.items:
            if isinstance(item, Exception):
                raise item
            yield item


class AsyncStreaming(Streaming):
    async def stream(self, request):
        for item in super().stream(request):
            await asyncio.sleep(0)
            yield item


@pytest.fixture(params=[Streaming, AsyncStreaming])
def streaming(request, connect):
    return lambda *items: connect(
        SETTINGS, chat_models={"own": request.param(*items), "spare": ScriptedModel("b")}
    )


def test_a_model_streams_its_pieces_and_may_end_with_its_usage(streaming):
    client = streaming(
        ReasoningDelta("hm"), "one ", "two", Completion(usage=Usage(3, 2), finish_reason="length")
    )
    with client.stream("hi") as stream:
        assert list(stream) == ["one ", "two"]
    reply = stream.reply
    assert (reply.text, reply.reasoning, reply.usage, reply.finish_reason) == (
        "one two",
        "hm",
        Usage(3, 2),
        "length",
    )
    assert client.chat("hi").text == "whole"


def test_a_failure_is_invisible_before_the_first_piece_and_an_error_after(streaming):
    with streaming(OSError("down")).stream("hi") as stream:
        assert list(stream) == ["b"]
    with (
        pytest.raises(registry.StreamInterruptedError) as caught,
        streaming("one", OSError()).stream("hi") as cut,
    ):
        list(cut)
    assert caught.value.partial_text == "one"


def test_a_stalled_stream_times_out(connect):
    released = threading.Event()
    stalled = Streaming()
    stalled.stream = lambda request: iter(released.wait, True)
    settings = {**SETTINGS, "models": {"own": {"first-token-timeout-ms": 30}}}
    with connect(settings, chat_models={"own": stalled, "spare": ScriptedModel("b")}).stream("hi") as stream:
        assert list(stream) == ["b"]
    released.set()
    assert kinds(stream.reply) == [("own", "timeout"), ("spare", None)]


def test_a_whole_tool_call_is_also_given_as_one_delta(streaming):
    call = ToolCall("c1", "look", {"q": 1})
    with streaming(Completion(tool_calls=(call,), finish_reason="tool_calls")).stream("hi") as stream:
        assert list(stream.events(tool_deltas=True)) == [ToolCallDelta(0, "c1", "look", '{"q":1}'), call]


class Lengths:
    def __init__(self, local=True):
        self.local = local

    def embed(self, request):
        return [(len(text), 0) for text in request.texts]


def test_an_own_embedding_model_is_the_default_and_is_guarded(connect):
    result = connect(embedding_models={"lengths": Lengths()}).embed(["a", "bcd"])
    assert (result.vectors, result.model_id, result.cost) == ([[1.0, 0.0], [3.0, 0.0]], "lengths", 0)
    with pytest.raises(registry.ModelSelectionError, match="local-only"):
        connect(embedding_models={"far": Lengths(local=False)}).embed("a", ExecutionContext(local_only=True))
    with pytest.raises(registry.BadRequestError, match="ignores `dimensions`"):
        connect(embedding_models={"lengths": Lengths()}).embed("a", dimensions=3)
