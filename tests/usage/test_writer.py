"""When call records reach the store."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from registry import create_container
from registry.testing import faults
from tests.budget.support import start
from tests.fleet import chain

WITHOUT_LIFESPAN = """
import json, sys, uvicorn, registry
client = registry.create_container(settings=json.loads(sys.argv[1])).async_client()
async def app(scope, receive, send):
    reply = await client.chat("hi")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": reply.text.encode()})
uvicorn.run(app, fd=int(sys.argv[2]), lifespan="off", log_level="error")
"""


@pytest.fixture
def batches():
    """Gives the size of each batch that a container writes from now on."""

    def watch(container):
        sizes, store = [], container.store()
        append = store.append_calls
        store.append_calls = lambda records, *rest: (append(records, *rest), sizes.append(len(records)))
        return sizes

    return watch


@pytest.fixture
def no_timer(monkeypatch):
    monkeypatch.setattr("registry.usage.writer.FLUSH_SECONDS", 600)


def wait_until(condition):
    give_up_at = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.005)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_uvicorn_with_no_lifespan_loses_no_record_when_it_is_stopped(serve):
    settings = chain(serve(), state="s.db")
    ledger = create_container(settings=settings).usage()
    ledger.check_store()
    with socket.create_server(("127.0.0.1", 0)) as listener, httpx.Client(timeout=60) as http:
        app = start(WITHOUT_LIFESPAN, settings, str(listener.fileno()), pass_fds=[listener.fileno()])
        try:
            for _ in range(5):
                http.get(f"http://127.0.0.1:{listener.getsockname()[1]}").raise_for_status()
        finally:
            app.terminate()
        assert app.wait(60) == -signal.SIGTERM
    assert ledger.report().total.calls == 5


def test_records_wait_for_the_last_call_in_flight_and_no_longer(connect, serve, batches, no_timer):
    gate = threading.Event()
    server = serve().script(lambda _: gate.wait(20) and faults.answer())
    client = connect(chain(server))
    sizes = batches(client.container)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(client.container.client().chat, "slow")
        assert server.wait_for_requests(1, 20)
        for _ in range(3):
            client.chat("hi")
        gate.set()
    wait_until(lambda: sizes)
    assert sizes == [4]


def test_calls_that_are_made_back_to_back_share_their_writes(connect, batches, no_timer):
    client = connect({"layer1": "own"}, chat_models={"own": Instant()})
    sizes = batches(client.container)
    for _ in range(300):
        client.chat("hi")
    wait_until(lambda: sum(sizes) == 300)
    assert len(sizes) < 30


OPEN_AT_EXIT = """
import json, sys, registry
container = registry.create_container(settings=json.loads(sys.argv[1]))
client = container.client()
def ask():  # With a function in it, the module is a cycle, which the garbage collector ends.
    return iter(client.stream("hi"))
client.chat("hi")
words = ask()
next(words)
"""


def test_a_stream_that_is_still_open_at_exit_is_recorded(serve, tmp_path):
    server = serve().script(faults.answer(), faults.stall(after=2))
    settings = chain(server) | {"state": str(tmp_path / "state.db")}
    assert start(OPEN_AT_EXIT, settings).wait(60) == 0
    assert create_container(settings=settings).usage().report().total.calls == 2


class Instant:
    def complete(self, request):
        return "ok"
