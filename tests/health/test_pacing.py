"""Background work keeps a local server busy, but not queued."""

import heapq
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from threading import Barrier, Lock

import pytest

import registry
from registry import ExecutionContext, Usage, create_container
from registry.health.slots import SlotSearch
from registry.testing import faults
from tests.advisors.support import fleet
from tests.budget.test_queues import Held
from tests.fleet import chain
from tests.gateway.support import until
from tests.llamacpp_server import real_llamacpp  # noqa: F401

LENGTHS = {
    "equal": lambda chance: 50,
    "varied": lambda chance: chance.randint(25, 75),
    "far apart": lambda chance: chance.choice([5, 10, 20, 400]),
}


def simulated(slots, likely_slots, length, seed):
    """The share of time for which a server's slots work, and the usual number of calls in flight."""
    chance, search, loading = random.Random(seed), SlotSearch(likely_slots), 3 * (seed % 2)
    free_at, ends, in_flight, now, worked = [loading] * slots, [], [], 0, 0
    for number in range(400 + 110 * slots):
        while len(ends) >= min(search.limit, 64):
            in_flight.append(len(ends))
            ended_at, _, call, tokens, seconds = heapq.heappop(ends)
            now, worked = max(now, ended_at), worked + seconds
            search.ended(call, now, Usage(30, tokens), 64)
        now, tokens = now + 0.0005, length(chance)
        seconds = (0.03 + tokens / 100) * chance.uniform(0.97, 1.03)
        heapq.heappush(free_at, ended_at := max(heapq.heappop(free_at), now) + seconds)
        heapq.heappush(ends, (ended_at, number, search.sent(now), tokens, seconds))
    return worked / slots / (now - loading), median(in_flight)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("likely_slots", [1, None])
@pytest.mark.parametrize("slots", [1, 2, 4, 32])
def test_the_search_finds_a_servers_slots_whatever_the_answers_lengths(slots, likely_slots, lengths):
    for seed in range(2):
        busy, in_flight = simulated(slots, likely_slots, LENGTHS[lengths], seed)
        assert busy > 0.9 and slots * 0.9 <= in_flight <= slots * 1.2


def test_a_trial_on_one_slot_sends_one_pair():
    search, calls, limits = SlotSearch(1), [], []
    for now in range(20):
        calls += [search.sent(now) for _ in range(search.limit - len(calls))]
        limits.append(search.limit)
        search.ended(calls.pop(0), now + 1, Usage(30, 50), 8)
    assert limits == [1, 1, 2] + [1] * 17


def test_a_slow_first_answer_does_not_keep_other_slots_idle():
    search = SlotSearch(1)
    first = search.sent(0)
    search.hurry()
    for call in [first, *(search.sent(10) for _ in range(search.limit - 1))]:
        search.ended(call, 30, Usage(30, 500), 4)
    assert search.limit >= 4


def test_a_batch_sends_a_one_slot_server_one_call_at_a_time(serve, clock):
    slot, in_flight, seen = Lock(), set(), []

    def answer(request):
        in_flight.add(id(request))
        seen.append(len(in_flight))
        with slot:
            clock.advance(1)
            in_flight.remove(id(request))
        return faults.answer(delay=0.002)

    server = serve().always(answer)
    settings = chain(server, provider="ollama", state="memory", **{"timeout-ms": 10**6})
    with create_container(settings=settings, clock=clock).client() as client:
        results = list(client.batch(["Hello"] * 40))
    assert all(each.reply for each in results)
    assert set(seen[-15:]) == {1}


@pytest.mark.parametrize("case", ["cloud", "stated limit", "interactive"])
def test_other_calls_go_out_at_once(serve, case):
    together = Barrier(4, timeout=20)
    server = serve().always(lambda request: (together.wait(), faults.answer())[1])
    stated = {"on-a": {"rate-limit": {"concurrent-calls": 4}}} if case == "stated limit" else {}
    settings = fleet(server) if case == "cloud" else chain(server, provider="ollama", runtimes=stated)
    context = ExecutionContext(priority="interactive" if case == "interactive" else None)
    with create_container(settings=settings | {"state": "memory"}).client() as client:
        assert all(each.reply for each in client.batch(["Hello"] * 4, context))


def test_a_person_does_not_wait_for_a_slot_and_a_background_call_waits_only_until_its_deadline(
    connect, serve
):
    server = serve().script(faults.stall())
    client = connect(chain(server, provider="ollama"), clock=None)
    with client.stream("Hello", ExecutionContext(priority="background")) as stream:
        next(pieces := iter(stream))
        assert client.chat("Hello").text
        with pytest.raises(registry.RegistryError, match="busy with other background calls"):
            client.chat("Hello", ExecutionContext(priority="background", timeout_ms=30))
        pieces.close()
    assert client.chat("Hello", ExecutionContext(priority="background")).text
    assert len(server.requests) == 3


def test_a_background_call_that_waits_for_a_slot_shows_as_a_queue_and_its_wait_is_recorded(serve):
    server = serve().script(held := Held())
    container = create_container(settings=chain(server, provider="ollama", state="memory"))
    with container.client() as client, ThreadPoolExecutor(1) as thread:
        results = thread.submit(list, client.batch(["Hello"] * 3))
        try:
            until(lambda: [each.background for each in container.store().queues(time.time())] == [2])
            [queue] = container.store().queues(time.time())
        finally:
            held.go.set()
        waits = sorted(each.reply.metadata.get("waitedMs", 0) for each in results.result())
    assert (queue.name, queue.kind, queue.interactive) == ("model:a", "slot", 0)
    assert waits[0] == 0 < waits[1]


def test_llamacpp_is_asked_for_its_slots(real_llamacpp):  # noqa: F811
    runtimes = {"cpp": {"provider": "llamacpp", "base-url": f"{real_llamacpp.removesuffix('/v1')}/v1"}}
    container = create_container(
        settings={"default-model": "cpp/any", "runtimes": runtimes, "state": "memory"}
    )
    with container.client() as client:
        attempts = [each.reply.attempts[-1] for each in client.batch(["Count to 20"] * 3, max_tokens=2)]
    [pace] = container.guards()._paces._paces.values()
    assert (len(attempts), pace.reported_slots) == (3, 1)


def test_an_unknown_priority_is_refused(connect, serve):
    with pytest.raises(registry.InvalidRequestError, match="priority is"):
        connect(chain(serve())).chat("Hello", ExecutionContext(priority="high"))
