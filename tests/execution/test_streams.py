import asyncio
import random
from itertools import pairwise
from threading import Thread

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import registry
from registry import ExecutionContext, ReasoningDelta, Restart, TextDelta, ToolCall, create_container
from registry.execution.continuation import OverlapTrimmer
from registry.testing import faults
from tests.fleet import chain, dead, kinds

TEXT = "The capital of France is Paris."
BREAKS = [
    faults.cut(3),
    faults.cut(3, cleanly=True),
    faults.stall(3),
    faults.keep_alive(3),
    faults.error_event(3),
    faults.garbage(3),
]
SILENCES = [faults.stall(3), faults.keep_alive(3), faults.keep_alive(), faults.trickle()]
HI = b'data: {"choices": [{"delta": {"content": "hi"}}]}\n\n'
STOP = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'
either_protocol = pytest.mark.parametrize("provider", ["vllm", "ollama"])


def limits_for(fault):
    """A short time limit on the first model's later words, where only that ends the fault."""
    return {"a": {"first-token-timeout-ms": 300_000, "timeout-ms": 400}} if fault in SILENCES else {}


def read(client, **options):
    with client.stream("hi", **options) as stream:
        return "".join(stream), stream.reply


@either_protocol
def test_the_final_reply_equals_the_unstreamed_one_on_one_connection(connect, serve, provider):
    server = serve().always(faults.answer(TEXT, reasoning="Let me see.", tool_calls=[("look", {"at": 1})]))
    client = connect(chain(server, provider=provider, **{"health-interval-ms": 0}))
    with client.stream("hi") as stream:
        events = list(stream.events())
    streamed, whole = stream.reply, client.chat("hi")
    for field in ("text", "reasoning", "finish_reason", "usage", "metadata"):
        assert getattr(streamed, field) == getattr(whole, field)
    assert "".join(event.text for event in events if isinstance(event, ReasoningDelta)) == "Let me see."
    assert isinstance(events[-1], ToolCall) and events[-1].arguments == {"at": 1}
    assert read(client)[0] == TEXT and server.connections_made <= 2


@either_protocol
@pytest.mark.parametrize(
    "fault", [faults.error_event(), faults.keep_alive(), faults.cut(0), faults.trickle()]
)
def test_failover_before_the_first_content_is_invisible(connect, serve, provider, fault):
    models = {"a": {"first-token-timeout-ms": 100}} if fault in SILENCES else {}
    text, reply = read(connect(chain(serve().always(fault), serve(TEXT), provider=provider, models=models)))
    assert (text, reply.text, reply.model_id) == (TEXT, TEXT, "b")


@either_protocol
@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_stream_is_never_a_success(connect, serve, provider, fault):
    backup, seen = serve(), []
    client = connect(chain(serve(TEXT).always(fault), backup, provider=provider, models=limits_for(fault)))
    with pytest.raises(registry.StreamInterruptedError) as caught, client.stream("hi") as stream:
        seen.extend(stream)
    assert "".join(seen) == caught.value.partial_text == "The capital of"
    assert len(caught.value.attempts) == 1 and not backup.requests
    with pytest.raises(registry.InvalidRequestError):
        _ = stream.reply


@pytest.mark.parametrize("fault", BREAKS)
def test_continue_has_the_next_model_finish(connect, serve, fault):
    backup = serve(" of France is Paris.")
    layer, models = {"stream-recovery": "continue"}, limits_for(fault)
    text, reply = read(connect(chain(serve(TEXT).always(fault), backup, layer=layer, models=models)))
    assert text == reply.text == TEXT
    assert [(seam["offset"], seam["modelId"]) for seam in reply.metadata["streamSeams"]] == [(14, "a")]
    assert backup.requests[0].body["messages"][1] == {"role": "assistant", "content": "The capital of"}


def test_continue_survives_a_second_break_and_a_model_that_starts_over(connect, serve):
    servers = serve(TEXT).always(faults.cut(2)), dead(serve()), serve(TEXT).always(faults.cut(4)), serve(TEXT)
    text, reply = read(connect(chain(*servers, layer={"stream-recovery": "continue"})))
    assert text == reply.text == TEXT and len(reply.metadata["streamSeams"]) == 2


def test_continue_that_finds_nobody_is_still_an_interruption(connect, serve):
    primary = serve(TEXT).script(faults.cut(2)).always(faults.error(400))
    with pytest.raises(registry.StreamInterruptedError) as caught:
        read(connect(chain(primary, layer={"stream-recovery": "continue"})))
    assert caught.value.partial_text == "The capital"


@pytest.mark.parametrize("options", [{"output": dict}, {"tools": [{"name": "look"}]}])
def test_continue_is_not_for_json_or_tools(connect, serve, options):
    client = connect(
        chain(serve('{"a": 1}').always(faults.cut(1)), serve(), layer={"stream-recovery": "continue"})
    )
    with pytest.raises(registry.StreamInterruptedError):
        read(client, **options)


def test_restart_takes_text_back_through_events_alone(connect, serve):
    client = connect(
        chain(serve(TEXT).always(faults.cut(2)), serve("Paris."), layer={"stream-recovery": "restart"})
    )
    with client.stream("hi") as stream:
        events = list(stream.events())
    assert events == [TextDelta("The"), TextDelta(" capital"), Restart("a: connection"), TextDelta("Paris.")]
    assert events[2].error_kind == "connection"
    assert stream.reply.text == "Paris."
    with pytest.raises(registry.StreamInterruptedError):
        read(client)


def test_reasoning_that_the_caller_never_saw_does_not_commit(connect, serve):
    thinking = faults.raw(b'data: {"choices": [{"delta": {"reasoning_content": "hmm"}}]}\n\n')
    assert read(connect(chain(serve().always(thinking), serve(TEXT))))[0] == TEXT


@pytest.mark.parametrize("body", [HI + STOP, HI + b"data: [DONE]\n\n"])
def test_a_finish_reason_or_a_terminator_alone_completes(connect, serve, body):
    assert read(connect(chain(serve().always(faults.raw(body)))))[0] == "hi"


def test_one_byte_packets_give_the_same_text(connect, serve):
    body = (HI.replace(b"hi", "가\u2028é".encode()) + STOP).replace(b"\n", b"\r\n")
    server = serve().always(faults.raw(*(bytes([byte]) for byte in body)))
    assert read(connect(chain(server)))[0] == "가\u2028é"


def test_a_slow_reader_is_not_a_slow_model(connect, serve, clock):
    client = connect(chain(serve(TEXT).always(faults.answer(word_delay=0.01)), layer={"timeout-ms": 5000}))
    with client.stream("hi") as stream:
        for _ in stream:
            clock.advance(60)
    assert stream.reply.text == TEXT


def test_the_calls_deadline_ends_a_stream_that_keeps_flowing(connect, serve, clock):
    client = connect(chain(serve("word " * 500).always(faults.answer(word_delay=0.01))))
    opened = client.stream("hi", ExecutionContext(timeout_ms=30_000))
    with pytest.raises(registry.StreamInterruptedError, match="ran out of time"), opened as stream:
        for _ in stream:
            clock.advance(20)


def test_breaking_out_closes_the_socket_and_is_recorded(connect, serve):
    server = serve(TEXT).always(faults.stall(2))
    client = connect(chain(server))
    with client.stream("hi", ExecutionContext(request_id="left")) as stream:
        assert next(iter(stream)) == "The"
    assert server.wait_until_idle()
    [record] = client.container.usage().find("left")
    assert (record.error_kind, record.usage.estimated) == ("cancelled", True)


@pytest.mark.parametrize("fault", [faults.hang(), faults.stall(1)])
def test_cancelling_closes_the_socket(serve, fault):
    server = serve().always(fault)
    container = create_container(settings=chain(server, state="memory"))

    async def main():
        task = asyncio.create_task(container.async_client().chat("hi"))
        await asyncio.to_thread(server.wait_for_requests, 1)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), await asyncio.to_thread(server.wait_until_idle)

    assert asyncio.run(main()) == (True, True)


@pytest.mark.parametrize("hedge", ["off", 60_000])
@pytest.mark.parametrize("fault", [faults.hang(), faults.stall(1)])
def test_a_close_from_elsewhere_stops_the_reader_and_is_settled_once(connect, serve, fault, hedge):
    def close_it(_):
        if client.mode == "async":
            loop.call_soon_threadsafe(stream.close)
        else:
            Thread(target=stream.close).start()
        return fault

    server, backup = serve().always(close_it), serve()
    layer = {"hedge-after-ms": hedge, "stream-recovery": "continue"}
    client = connect(chain(server, backup, layer=layer, breaker={"failure-threshold": 1}))
    loop = client.run(running_loop()) if client.mode == "async" else None
    with (
        client.stream("hi", ExecutionContext(request_id="r")) as stream,
        pytest.raises(registry.InvalidRequestError, match="closed"),
    ):
        list(stream)
    [record] = client.container.usage().find("r")
    assert len(record.attempts) == 1 and not backup.requests
    server.always(faults.answer())
    assert client.chat("hi").model_id == "a"


async def running_loop():
    return asyncio.get_running_loop()


def test_a_stream_that_is_closed_while_it_waits_for_its_budget_sends_nothing(serve):
    async def main():
        stream = container.async_client().stream("hi", max_tokens=5)
        reader = asyncio.ensure_future(anext(aiter(stream)))
        await asyncio.sleep(0)
        stream.close()
        with pytest.raises(registry.InvalidRequestError, match="closed"):
            await reader
        await container.async_client().aclose()

    server, models = serve(), {"a": {"price": {"input": 1, "output": 1}}}
    container = create_container(settings=chain(server, models=models, **{"monthly-usd": 1}))
    asyncio.run(main())
    assert not server.requests


def test_a_model_that_cannot_stream_is_asked_for_a_whole_reply(connect, serve):
    server = serve(TEXT)
    text, reply = read(connect(chain(server, models={"a": {"capabilities": {"streaming": False}}})))
    assert (text, kinds(reply), server.requests[0].body.get("stream", False)) == (TEXT, [("a", None)], False)


def joined(shown, pieces):
    trimmer = OverlapTrimmer(shown)
    return shown + "".join(map(trimmer.feed, pieces)) + trimmer.finish(is_cut=False)


@pytest.mark.parametrize(
    ("shown", "new", "whole"),
    [
        ("Give 10", "0 mg", "Give 100 mg"),
        ("a bal", "loon", "a balloon"),
        ("It is ", " so", "It is so"),
        ("Dr. No is done", ".", "Dr. No is done."),
    ],
)
def test_a_chance_match_at_the_seam_is_kept(shown, new, whole):
    assert joined(shown, new) == whole


@pytest.mark.parametrize(("shown", "new"), [("I", "I think so"), ("1.", "1. Rest"), ("네", "네, 맞습니다")])
def test_a_very_short_text_that_is_written_again_is_not_doubled(shown, new):
    assert joined(shown, new) == joined(shown, [" " + new]) == new


def test_a_number_that_may_be_written_again_or_go_on_is_not_guessed_at():
    with pytest.raises(registry.InvalidOutputError, match="number"):
        joined("1", "1 mg")


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(1, 29), st.integers(0, 29), st.integers())
def test_any_repeated_words_are_trimmed_however_they_arrive(cut, repeat, seed):
    words = [f" word{number}" for number in range(30)]
    new, chance = "".join(words[max(cut - repeat, 0) :]), random.Random(seed)
    edges = [0, *sorted(chance.sample(range(len(new)), 4)), len(new)]
    pieces = [new[start:end] for start, end in pairwise(edges)]
    assert joined("".join(words[:cut]), pieces) == "".join(words)
