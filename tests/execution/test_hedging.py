"""A second attempt beside a slow one."""

import asyncio
import socket
from collections import Counter
from threading import Event, current_thread

import pytest

import registry
from registry import ExecutionContext, create_container
from registry.health.hedge_history import HedgeHistory
from registry.testing import faults
from tests.fleet import chain, kinds

HEDGE = {"hedge-after-ms": 30}
LATE = faults.answer("late", delay=0.3)
WON = [("a", "cancelled"), ("b", None)]


def after(other, act):
    """A step that acts only once another server has its request."""
    return lambda _: other.wait_for_requests(1, 30) and act


def ask(client, streams, context=None):
    if not streams:
        return client.chat("hi", context)
    with client.stream("hi", context) as stream:
        text = "".join(stream)
    assert text == stream.reply.text
    return stream.reply


def is_closed(client, server):
    if client.mode == "async":
        return client.run(asyncio.sleep(0.01)) or server.wait_until_idle()
    return server.wait_until_idle()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("slow", [faults.hang(), faults.keep_alive()])
def test_the_next_candidate_wins_and_the_loser_is_closed_and_charged(connect, serve, streams, slow, caplog):
    primary, models = serve().script(slow), {"a": {"price": {"input": 1, "output": 1}}}
    backup = serve().always(after(primary, faults.answer("quick")))
    client = connect(chain(primary, backup, layer=HEDGE, models=models, breaker={"failure-threshold": 1}))
    reply = ask(client, streams, ExecutionContext(request_id="r"))
    assert (reply.text, kinds(reply)) == ("quick", WON) and reply.attempts[0].cost_nanos > 0
    assert reply.metadata["modelSelectionFailure"].startswith("a: hedged") and not caplog.records
    assert dict(client.container.usage().find("r")[0].counts) == {"hedges": 1, "hedge_wins": 1}
    assert is_closed(client, primary)
    assert client.chat("hi", ExecutionContext(allow_fallback=False)).model_id == "a"


def test_another_server_comes_before_the_next_candidate(connect, serve):
    slow_once = iter([faults.hang()])
    pool = [serve(models=["a"]).always(lambda _: next(slow_once, faults.answer())) for _ in range(2)]
    backup = serve()
    reply = connect(chain(pool, backup, layer={"hedge-after-ms": 200})).chat("hi")
    assert kinds(reply) == [("a", "cancelled"), ("a", None)] and not backup.requests
    assert len({each.server for each in reply.attempts}) == 2


@pytest.mark.parametrize(
    ("hedge", "kind"), [(faults.hang(), "cancelled"), (faults.error(401), "authentication")]
)
def test_the_first_may_still_win(connect, serve, hedge, kind):
    backup, hedge_ended = serve().always(hedge), Event()
    if kind == "cancelled":
        hedge_ended.set()
    late = after(backup, faults.answer("late"))
    primary = serve().always(lambda request: hedge_ended.wait(30) and late(request))
    reply = connect(chain(primary, backup, layer=HEDGE), observers=[lambda _: hedge_ended.set()]).chat("hi")
    assert (reply.text, kinds(reply)) == ("late", [("b", kind), ("a", None)])
    assert not reply.metadata["modelSelectionFallbackUsed"]


def test_when_both_fail_the_call_goes_on_and_asks_neither_again(connect, serve):
    first_ended, empty = Event(), faults.answer("")
    second = serve().always(lambda _: first_ended.wait(30) and empty)
    settings = chain(serve().always(after(second, empty)), second, serve(), layer=HEDGE)
    reply = connect(settings, observers=[lambda _: first_ended.set()]).chat("hi")
    assert kinds(reply) == [("a", "invalid_output"), ("b", "invalid_output"), ("c", None)]


def test_a_refusal_by_the_first_ends_the_call_as_it_would_unhedged(connect, serve):
    filtered, backup = faults.answer("", finish_reason="content_filter"), serve().always(faults.hang())
    with pytest.raises(registry.ContentFilterError) as caught:
        connect(chain(serve().always(after(backup, filtered)), backup, layer=HEDGE)).chat("hi")
    assert kinds(caught.value) == [("b", "cancelled"), ("a", "content_filter")]


def test_the_slow_one_gets_another_turn_if_the_winner_will_not_do(connect, serve):
    primary = serve("good").script(faults.hang())
    client = connect(chain(primary, serve().always(after(primary, faults.answer("bad"))), layer=HEDGE))
    assert client.chat("hi", accept=lambda reply: reply.text == "good").model_id == "a"


def test_a_stream_that_has_begun_is_not_hedged(connect, serve):
    thinking, backup = faults.answer("done", reasoning="one two three four", word_delay=0.15), serve()
    reply = ask(connect(chain(serve().always(thinking), backup, layer={"hedge-after-ms": 400})), streams=True)
    assert kinds(reply) == [("a", None)] and not backup.requests


@pytest.mark.parametrize(
    ("context", "top"),
    [({"local_only": True}, {}), ({"allow_fallback": False}, {}), ({}, {"monthly-usd": 0})],
)
def test_a_hedge_passes_every_guard(connect, serve, context, top):
    backup, models = serve(), {"b": {"price": {"input": 1, "output": 1}}}
    runtimes = {"on-a": {"local": True}, "on-b": {"local": False}}
    client = connect(
        chain(serve().always(LATE), backup, layer=HEDGE, models=models, runtimes=runtimes, **top)
    )
    assert kinds(client.chat("hi", ExecutionContext(**context))) == [("a", None)] and not backup.requests


def test_an_overload_is_not_doubled(serve):
    backup = serve()
    client = create_container(
        settings=chain(serve().always(LATE), backup, layer=HEDGE, state="memory")
    ).client()
    answered = Counter(each.reply.model_id for each in client.batch(["hi"] * 60, concurrency=30))
    client.close()
    assert answered.total() == 60 and 5 <= len(backup.requests) <= 9


def test_auto_waits_for_twenty_calls_and_then_hedges_a_straggler(connect, serve):
    primary = serve().script(LATE)
    client = connect(chain(primary, serve(), layer={"hedge-after-ms": "auto"}))
    assert {client.chat("hi").model_id for _ in range(20)} == {"a"}
    primary.always(faults.hang())
    assert kinds(client.chat("hi")) == WON


def test_auto_follows_the_recent_95th_percentile():
    history = HedgeHistory()
    for scale in (10, 1):
        for number in range(200):
            history.add_wait(scale * (number % 100 + 1))
        assert history.percentile_95 == scale * 95


def test_the_deadline_and_a_cancellation_end_both(serve):
    servers = serve().always(faults.hang()), serve().always(faults.hang())
    container = create_container(settings=chain(*servers, layer=HEDGE, state="memory"))
    with pytest.raises(registry.RequestTimeoutError) as caught:
        container.client().chat("hi", ExecutionContext(timeout_ms=400))
    assert sorted(kinds(caught.value)) == [("a", "timeout"), ("b", "timeout")]

    async def main():
        task = asyncio.create_task(container.async_client().chat("hi", ExecutionContext(request_id="r")))
        await asyncio.to_thread(servers[1].wait_for_requests, 2)
        task.cancel()
        await asyncio.wait([task])
        return [await asyncio.to_thread(server.wait_until_idle) for server in servers]

    assert asyncio.run(main()) == [True, True]
    assert [each.error_kind for each in container.usage().find("r")[0].attempts] == ["cancelled"] * 2


def test_a_hedge_does_not_wait_for_an_identical_call_that_the_cache_knows_of(serve):
    backup = serve().always(faults.hang())
    primary = serve().always(lambda _: backup.wait_for_requests(2, 30) and faults.answer())
    settings = chain(primary, backup, layer=HEDGE, state="memory", cache={"ttl-ms": 60_000})
    client = create_container(settings=settings).async_client()

    async def main():
        stuck = asyncio.create_task(client.chat("hi", ExecutionContext(preferred_model="b")))
        await asyncio.to_thread(backup.wait_for_requests, 1)
        reply = await asyncio.wait_for(client.chat("hi"), 10)
        stuck.cancel()
        return kinds(reply)

    assert asyncio.run(main()) == [("b", "cancelled"), ("a", None)]


def test_a_filter_that_a_hedge_meets_stops_the_call_as_it_would_unhedged(connect, serve):
    hedge_ended, last = Event(), serve()
    primary = serve().always(lambda _: hedge_ended.wait(30) and faults.answer(""))
    settings = chain(primary, serve().always(faults.content_filter()), last, layer=HEDGE)
    client = connect(settings, observers=[lambda _: hedge_ended.set()])
    with pytest.raises(registry.ContentFilterError):
        client.chat("hi")
    assert not last.requests


def test_a_sync_loser_that_is_still_connecting_is_free_and_sends_nothing(serve, monkeypatch):
    primary, threads, create_connection = serve(), [], socket.create_connection
    connecting, lost = Event(), Event()

    def connect_late(address, *args, **options):
        if f":{address[1]}" in primary.url:
            threads.append(current_thread())
            connecting.set()
            lost.wait(30)
        return create_connection(address, *args, **options)

    monkeypatch.setattr(socket, "create_connection", connect_late)
    backup = serve().always(lambda _: connecting.wait(30) and faults.answer())
    models, top = {"a": {"price": {"input": 1, "output": 1}}}, {"health-interval-ms": 0, "state": "memory"}
    settings = chain(primary, backup, layer=HEDGE, models=models, **top)
    reply = create_container(settings=settings).client().chat("hi")
    lost.set()
    threads[0].join(10)
    assert (kinds(reply), reply.attempts[0].cost_nanos) == (WON, 0)
    assert primary.wait_until_idle() and not primary.requests
