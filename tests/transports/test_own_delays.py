"""Bursts, stalled event loops, open files, and attempts that end before anything is sent."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import httpx
import pytest

import registry
from registry import ExecutionContext, create_container
from registry.core.clock import Deadline
from registry.testing import faults
from registry.transports.watchdog import Wait
from tests.fleet import chain, kinds

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's backlog and /proc")
PAID = {"runtimes": {"on-a": {"local": False}}, "models": {"a": {"price": {"input": 10, "output": 30}}}}


@pytest.fixture
def silent_host():
    """A port whose backlog is full, so that connecting to it never ends."""
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        with suppress(TimeoutError):
            while True:
                sockets.enter_context(socket.create_connection(listener.getsockname(), 0.1))
        yield SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")


def gather(settings, count, beside=None, context=None, **options):
    async def main():
        async with create_container(
            settings={"state": "memory", **settings}, **options
        ).async_client() as client:
            calls = [client.chat(f"hi {n}", context and context()) for n in range(count)]
            results = await asyncio.gather(*calls, *([beside()] if beside else []), return_exceptions=True)
            return results[:count]

    return asyncio.run(main())


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("after", [0, 0.05], ids=["connecting", "waiting"])
def test_a_stalled_loop_is_not_the_servers_fault(serve, own, after):
    async def stall():
        await asyncio.sleep(after)
        time.sleep(1.2)  # noqa: ASYNC251

    primary, backup = serve().always(faults.answer(delay=0.1)), serve()
    quick = {"on-a": {"connect-timeout-ms": 500}}
    settings = chain(primary, backup, layer={"timeout-ms": 1000}, runtimes=quick)
    replies = gather(settings, 8, stall, async_http_client=httpx.AsyncClient() if own else None)
    assert [kinds(reply) for reply in replies] == [[("a", None)]] * 8 and not backup.requests


def test_the_callers_own_deadline_is_never_postponed(serve):
    async def stall():
        await asyncio.sleep(0.05)
        time.sleep(1)  # noqa: ASYNC251

    settings = chain(serve().always(faults.hang()))
    (error,) = gather(settings, 1, stall, lambda: ExecutionContext(timeout_ms=1000))
    assert error.error_kind == "timeout" and error.attempts[0].latency_ms < 1800


@on_linux
def test_a_burst_waits_once_for_a_host_that_swallows_packets(serve, silent_host):
    settings = chain(silent_host, serve(), runtimes={"on-a": {"connect-timeout-ms": 300}})
    replies = gather(settings, 200)
    assert {tuple(kinds(reply)) for reply in replies} == {(("a", "connection"), ("b", None))}
    assert max(reply.attempts[0].latency_ms for reply in replies) < 30_000


@pytest.mark.parametrize(
    ("act", "answerer"), [(faults.answer(delay=0.1), "a"), (faults.hang(), "b")], ids=["slow", "hung"]
)
def test_time_in_our_queue_counts_only_while_the_server_answers_nobody(serve, monkeypatch, act, answerer):
    monkeypatch.setattr("registry.transports.aiohttp_transport.files_for_one_runtime", lambda: 2)
    primary = serve().always(act)
    replies = gather(chain(primary, serve(), layer={"timeout-ms": 700}), 24)
    assert {reply.model_id for reply in replies} == {answerer}
    assert answerer == "a" or len(primary.requests) < 12


def test_callers_who_leave_the_queue_give_their_places_back(serve, monkeypatch):
    monkeypatch.setattr("registry.transports.aiohttp_transport.files_for_one_runtime", lambda: 2)
    server = serve().always(faults.hang())

    async def main():
        async with create_container(settings=chain(server, state="memory")).async_client() as client:
            calls = asyncio.gather(*[client.chat("hi") for _ in range(100)], return_exceptions=True)
            await asyncio.to_thread(server.wait_for_requests, 2)
            calls.cancel()
            await asyncio.wait([calls])
            server.always(faults.answer())
            return await asyncio.gather(*[client.chat("hi") for _ in range(4)])

    assert len(asyncio.run(main())) == 4 and len(server.requests) == 6


BURST = """
import asyncio, collections, json, resource, sys
from registry import create_container

async def main():
    client = create_container(settings=json.loads(sys.argv[1])).async_client()
    await client.chat("hi")
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    taken = [open(sys.executable, "rb") for _ in range(int(sys.argv[3]))]
    replies = await asyncio.gather(*[client.chat("hi") for _ in range(int(sys.argv[2]))])
    print(collections.Counter((reply.model_id, len(reply.attempts)) for reply in replies))

asyncio.run(main())
"""


@on_linux
@pytest.mark.parametrize(("calls", "files_taken"), [(2000, 0), (200, 105)])
def test_a_burst_far_beyond_the_limit_on_open_files_all_succeeds(serve, root, calls, files_taken):
    settings = json.dumps(chain(serve(), serve(), state="memory"))
    command = [sys.executable, "-c", BURST, settings, str(calls), str(files_taken)]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(root)}, capture_output=True, text=True
    )
    assert done.stdout.strip() == str(Counter({("a", 1): calls})), done.stderr


@on_linux
@pytest.mark.parametrize("own", [False, True])
def test_a_deadline_that_ends_an_attempt_while_it_connects_costs_nothing(connect, silent_host, own):
    clients = {"http_client": httpx.Client(), "async_http_client": httpx.AsyncClient()} if own else {}
    client = connect(chain(silent_host, **PAID, **{"monthly-usd": 5}), **clients)
    with pytest.raises(registry.RequestTimeoutError) as caught:
        client.chat("hi", ExecutionContext(timeout_ms=700))
    assert [attempt.cost_nanos for attempt in caught.value.attempts] == [0]


@on_linux
@pytest.mark.parametrize("reached", [False, True])
def test_a_cancelled_attempt_is_charged_only_if_it_was_sent(serve, silent_host, reached):
    server = serve().always(faults.hang()) if reached else silent_host
    container = create_container(settings=chain(server, **PAID, **{"monthly-usd": 5}, state="memory"))

    async def main():
        call = asyncio.create_task(container.async_client().chat("hi"))
        await (asyncio.to_thread(server.wait_for_requests, 1) if reached else asyncio.sleep(0.5))
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(main())
    assert (container.usage().report().budgets[0].spent > 0) is reached


@on_linux
@pytest.mark.parametrize("own", [False, True])
def test_a_silent_connection_is_probed_within_a_minute(connect, serve, own):
    server = serve()
    clients = {"http_client": httpx.Client(), "async_http_client": httpx.AsyncClient()} if own else {}
    connect(chain(server), **clients).chat("hi")
    idle_times = []
    for number in [int(link.name) for link in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError), socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.getpeername() == ("127.0.0.1", httpx.URL(server.url).port):
                assert copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                idle_times.append(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE))
    assert idle_times == [60]


def test_a_loop_that_is_never_shut_down_leaves_no_warning_at_exit(serve, root):
    script = f"""
import asyncio, registry
client = registry.create_container(settings={chain(serve("fine"), state="memory")!r}).async_client()
print(asyncio.new_event_loop().run_until_complete(client.chat("hi")).text)
"""
    command, environment = [sys.executable, "-c", script], {**os.environ, "PYTHONPATH": str(root)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("fine\n", "")


def test_a_pause_while_deadlines_are_being_checked_is_made_up_for():
    looked_again = Event()

    class PausedOnce(Deadline):
        looks: int = 0

        def remaining(self):
            self.looks += 1
            if self.looks == 1:
                time.sleep(0.6)
            elif self.looks > 3:
                looked_again.set()
            return super().remaining()

    deadline = PausedOnce(time, time.monotonic() + 0.5, time.monotonic() + 60)
    ours, theirs = socket.socketpair()
    wait = Wait(deadline, ours)
    with ours, theirs, wait:
        assert looked_again.wait(10)
    assert not wait.expired


@on_linux
def test_a_paused_process_does_not_blame_the_server(serve, root):
    def packets():
        yield b'{"choices": [{"message": {"content": "fine"},'
        time.sleep(0.3)
        caller.send_signal(signal.SIGSTOP)
        time.sleep(2)
        caller.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        yield b'"finish_reason": "stop"}]}'

    primary = serve().script(faults.Act(packets=packets()))
    settings = chain(primary, serve("backup"), state="memory", layer={"timeout-ms": 2000})
    script = (
        f"import registry; print(registry.create_container(settings={settings!r}).client().chat('hi').text)"
    )
    environment = {**os.environ, "PYTHONPATH": str(root)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.read() == b"fine\n"
