"""A conversation stays on the server of a pool that has its prompt cached."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from registry import ExecutionContext, Image, Message
from registry.testing import faults
from tests.fleet import chain, kinds

SYSTEM = "You answer questions about the ward's rota. " * 10


@pytest.fixture
def pool(serve):
    return [serve(models=["a"]) for _ in range(3)]


def server_of(reply):
    return reply.attempts[-1].server


def follow_up(client, reply, text="And then?"):
    return client.chat([*reply.messages, {"role": "user", "content": text}])


def test_processes_agree_with_nothing_shared_whatever_the_order_of_their_lists(connect, pool):
    clients, used = [connect(chain(pool)), connect(chain(pool[::-1]))], Counter()
    for number in range(45):
        first = clients[0].chat(f"Who works on day {number}?", system=SYSTEM)
        second = follow_up(clients[1], first)
        assert server_of(first) == server_of(second) == server_of(follow_up(clients[0], second))
        used[server_of(first)] += 1
    assert len(used) == 3


def test_conversations_that_open_alike_spread_and_each_stays(connect, pool):
    client = connect(chain(pool))
    turns = [(first := client.chat("Hello"), follow_up(client, first, f"Case {n}")) for n in range(6)]
    assert sorted(Counter(server_of(first) for first, _ in turns).values()) == [2, 2, 2]
    assert all(server_of(a) == server_of(b) == server_of(follow_up(client, b)) for a, b in turns)


def test_users_and_attachments_tell_conversations_apart(connect, pool):
    client = connect(chain(pool))
    by_user = {server_of(client.chat(SYSTEM, ExecutionContext(user_id=f"u{n}"))) for n in range(20)}
    scans = [Message("user", (SYSTEM, Image.from_bytes(bytes([n]) * 9, "image/png"))) for n in range(20)]
    assert len(by_user) > 1 and len({server_of(client.chat([scan])) for scan in scans}) > 1


def test_a_failed_server_gives_way_and_only_its_conversations_move(connect, pool):
    client = connect(chain(pool))
    firsts = [client.chat(f"Day {number}?", system=SYSTEM) for number in range(12)]
    failed = next(server for server in pool if f"{server.url}/v1" == server_of(firsts[0]))
    failed.stop()
    for first in firsts:
        second = follow_up(client, first)
        assert (server_of(second) == server_of(first)) is (server_of(first) != server_of(firsts[0]))
        assert server_of(follow_up(client, second)) == server_of(second)


def held_calls(client, pool, prompts):
    """Starts the calls one by one, and lets them end together."""
    gate, calls = threading.Event(), []
    arrived = threading.Semaphore(0)
    for server in pool:
        server.always(lambda _: arrived.release() or (gate.wait(20) and faults.answer()))
    with ThreadPoolExecutor(len(prompts)) as threads:
        for prompt in prompts:
            calls.append(threads.submit(client.container.client().chat, prompt))
            assert arrived.acquire(timeout=20)
        gate.set()
    return [call.result() for call in calls]


def test_opening_turns_leave_no_server_idle_and_are_found_again(connect, pool):
    client = connect(chain(pool))
    firsts = held_calls(client, pool, [f"{SYSTEM} {number}" for number in range(6)])
    assert [len(server.requests) for server in pool] == [2, 2, 2]
    assert all(server_of(follow_up(client, first)) == server_of(first) for first in firsts)


def test_a_follow_up_waits_behind_a_short_queue_but_not_a_long_one(connect, pool):
    client = connect(chain(pool))
    firsts = [client.chat(f"Day {number}?", system=SYSTEM) for number in range(13)]
    ((home, _),) = Counter(map(server_of, firsts)).most_common(1)
    histories = [[*each.messages, Message("user", "More")] for each in firsts if server_of(each) == home]
    seconds = held_calls(client, pool, histories[:4])
    assert [server_of(reply) == home for reply in seconds] == [True, True, True, False]


def test_prompts_that_share_their_examples_do_not_queue_on_one_server(connect, pool):
    examples = [Message("user", "2+2"), Message("assistant", "4")]
    held_calls(connect(chain(pool)), pool, [[*examples, Message("user", f"{n}+1")] for n in range(3)])
    assert [len(server.requests) for server in pool] == [1, 1, 1]


def take_turns(client, name, conversations=3):
    """Opens the conversations, then continues each, and gives the servers that they stayed on."""
    firsts = [client.chat(f"{name} {number}?", system=SYSTEM) for number in range(conversations)]
    assert all(server_of(follow_up(client, first)) == server_of(first) for first in firsts)
    return [server_of(first) for first in firsts]


def test_once_conversations_have_collided_each_new_one_gets_a_server_to_itself(connect, pool):
    client = connect(chain(pool))
    take_turns(client, "Four on three servers", 4)
    assert [len(set(take_turns(client, f"Ward {number}"))) for number in range(8)] == [3] * 8


def test_a_process_that_is_sent_anothers_follow_up_goes_back_to_the_hash(connect, pool):
    client, other = connect(chain(pool)), connect(chain(pool))
    take_turns(client, "Four on three servers", 4)
    follow_up(client, other.chat("Elsewhere?", system=SYSTEM))
    firsts = [client.chat(f"Day {number}?", system=SYSTEM) for number in range(12)]
    assert all(server_of(follow_up(other, first)) == server_of(first) for first in firsts)


def test_a_reload_forgets_no_conversation(connect, pool, clock):
    file = Path("application.yml")
    file.write_text(yaml.safe_dump(chain(pool)))
    client = connect(file=file)
    firsts = [client.chat("Hello") for _ in range(2)]
    file.write_text(yaml.safe_dump(chain(pool, layer={"options": {"seed": 7}})))
    clock.advance(5)
    second = follow_up(client, firsts[1])
    assert server_of(second) == server_of(firsts[1]) != server_of(firsts[0])
    assert any(request.body.get("seed") == 7 for server in pool for request in server.requests)


def test_a_conversation_stays_where_it_was_answered_and_not_where_a_hedge_lost(connect, pool):
    hedged = threading.Event()

    def first_waits_for_the_hedge(request):
        if next(arrivals, None) == "first":
            hedged.wait(30)
        elif not hedged.is_set():
            hedged.set()
            return faults.hang()
        return faults.answer()

    arrivals = iter(["first"])
    for server in pool:
        server.always(first_waits_for_the_hedge)
    client = connect(chain(pool, layer={"hedge-after-ms": 200}))
    first = client.chat("Who works today?", system=SYSTEM)
    assert kinds(first) == [("a", "cancelled"), ("a", None)]
    assert server_of(follow_up(client, first)) == server_of(first)
