"""A turn's parts keep their order, and tool calls stream as they come."""

import json

import pytest

import registry
from registry import CacheMarker, Message, ToolCall, ToolCallDelta
from registry.testing import faults
from tests.fleet import chain, kinds

TOOLS = [{"name": "look", "parameters": {"type": "object"}}]
BLOCKS = [
    {"type": "thinking", "thinking": "First.", "signature": "s1"},
    {"type": "text", "text": "One."},
    {"type": "tool_use", "id": "a", "name": "look", "input": {"q": 1}},
    {"type": "thinking", "thinking": "Second.", "signature": "s2"},
    {"type": "tool_use", "id": "b", "name": "look", "input": {"q": 2}},
    {"type": "text", "text": "Two."},
]


def test_a_turn_goes_back_to_its_maker_in_the_order_that_it_came(connect, serve):
    body = json.dumps({"type": "message", "content": BLOCKS, "stop_reason": "tool_use"}).encode()
    server = serve().always(faults.raw(body))
    client = connect(chain(server, provider="anthropic"))
    reply = client.chat("hi", tools=TOOLS)
    results = [Message("tool", "ok", tool_call_id=call.id) for call in reply.tool_calls]
    client.chat([*reply.messages, *results], tools=TOOLS)
    assert server.requests[1].body["messages"][1]["content"] == BLOCKS


def test_a_message_lists_its_parts_and_calls():
    call = ToolCall("a", "look", {})
    assert Message("assistant", "Hi", (call,)).parts == ("Hi", call)
    assert Message("assistant", [call, "Hi"]).tool_calls == (call,)
    assert Message("assistant").with_parts(["Hi", call]) == Message("assistant", "Hi", (call,))
    assert Message("user", ("a", CacheMarker(), "b")).text == "a\nb"


def fragments(*pieces, end=b""):
    calls = [{"index": 0, "function": {"arguments": piece}} for piece in pieces]
    calls[0] = {"index": 0, "id": "c1", "function": {"name": "look", "arguments": pieces[0]}}
    chunks = (json.dumps({"choices": [{"delta": {"tool_calls": [call]}}]}).encode() for call in calls)
    return faults.raw(*[b"data: %b\n\n" % chunk for chunk in chunks], end)


def test_tool_arguments_stream_for_a_caller_who_asks(connect, serve):
    ending = b'data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}\n\n'
    client = connect(chain(serve().always(fragments('{"q"', ": 1}", end=ending))))
    call = ToolCall("c1", "look", {"q": 1})
    with client.stream("hi", tools=TOOLS) as stream:
        deltas = [ToolCallDelta(0, "c1", "look", piece) for piece in ('{"q"', ": 1}")]
        assert list(stream.events(tool_deltas=True)) == [*deltas, call]
    with client.stream("hi", tools=TOOLS) as stream:
        assert list(stream.events()) == [call]


def test_cut_arguments_fail_over_only_while_nobody_has_seen_them(connect, serve):
    client = connect(chain(serve().always(fragments('{"q"')), serve(), layer={"stream-recovery": "continue"}))
    with client.stream("hi", tools=TOOLS) as stream:
        list(stream.events())
    assert [model for model, _ in kinds(stream.reply)] == ["a", "b"]
    with pytest.raises(registry.StreamInterruptedError), client.stream("hi", tools=TOOLS) as stream:
        list(stream.events(tool_deltas=True))
