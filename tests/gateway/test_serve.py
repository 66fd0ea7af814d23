"""`modelreg serve` as a real process."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import aiohttp
import openai
import psutil
import pytest
from click.testing import CliRunner

from registry.cli import main
from registry.testing import faults
from tests.fleet import chain, dead
from tests.gateway.support import (
    CHAT,
    PAID,
    Web,
    events,
    held_open,
    is_refused,
    keys,
    question,
    text_of,
    until,
    write_config,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.parametrize(
    ("settings", "options", "complaint"),
    [
        ({}, ["--host", "0.0.0.0"], "needs a key"),
        ({}, ["--host", ""], "needs a key"),
        ({"gateway": keys(a={"key": "same"}, b={"key": "same"})}, [], "empty or shared"),
        ({"state": "memory"}, ["--workers", "2"], "its own budget"),
    ],
)
def test_an_unsafe_start_is_refused(serve, tmp_path, monkeypatch, settings, options, complaint):
    file = write_config(tmp_path / "unsafe.yml", chain(serve()) | settings)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It went on to listen."))
        result = CliRunner().invoke(main, ["--config", str(file), "serve", *options])
    assert (result.exit_code, complaint in " ".join(result.stderr.split())) == (2, True)


def test_a_port_in_use_is_named(serve):
    port = serve().url.rpartition(":")[2]
    result = CliRunner().invoke(main, ["serve", "--port", port])
    assert (result.exit_code, f"Cannot listen on 127.0.0.1:{port}" in result.stderr) == (1, True)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_lets_a_stream_finish_and_be_recorded(launch, serve, workers):
    release = Event()
    web = launch(chain(serve().always(held_open(release)), state="state.db"), "--workers", workers)
    assert web.url.startswith("http://127.0.0.1:")
    as_java = {"connection": "Upgrade", "upgrade": "h2c"}
    with web.stream("POST", CHAT, json=question(stream=True), headers=as_java) as response:
        web.process.send_signal(signal.SIGTERM)
        until(lambda: is_refused(web.port))
        release.set()
        chunks = events(response.read().decode())

    assert (text_of(chunks), chunks[-1]) == ("Hello world", "[DONE]")
    assert web.process.wait(60) == 0
    _, logged = web.log.read_text().splitlines()
    assert json.loads(logged)["request_id"] == response.headers["x-request-id"]
    found = CliRunner().invoke(main, ["usage", "--request", response.headers["x-request-id"]])
    assert found.exit_code == 0


def replace_worker(web):
    (worker,) = [p for p in psutil.Process(web.process.pid).children() if "spawn_main" in str(p.cmdline())]
    worker.kill()
    until(lambda: not worker.is_running() and not is_refused(web.port))


def test_the_last_good_configuration_outlasts_sighup_and_two_crashes_in_a_row(launch, serve):
    cloud = serve()
    settings = chain(cloud, serve("local"), runtimes={"on-a": {"local": False}})
    web = launch(settings)
    workers = psutil.Process(web.process.pid).children()

    def edit(text, logged):
        """Waits for the supervisor and its worker."""
        before = web.log.read_text().count(logged)
        write_config(web.config, text)
        until(lambda: web.log.read_text().count(logged) >= before + 2)

    edit(settings | {"local-only": True}, "Reloaded")
    edit("layer1: [", "not valid YAML")
    os.killpg(web.process.pid, signal.SIGHUP)
    assert web.chat().is_success and psutil.Process(web.process.pid).children() == workers

    replace_worker(web)
    assert web.chat().json()["model"] == "b"
    edit(settings, "'local-only' was set")
    replace_worker(web)
    assert web.chat().json()["model"] == "b" and not cloud.requests
    write_config(web.config, settings | {"local-only": False})
    until(lambda: web.chat().json()["model"] == "a")


def test_a_client_that_sends_a_whole_body_first_still_reads_its_refusal(launch, serve):
    web = launch(chain(serve(), gateway=keys(app={})))

    async def status(key):
        async with openai.AsyncOpenAI(base_url=web.url, api_key=key, max_retries=0) as client:
            with pytest.raises(openai.APIStatusError) as caught:
                await client.embeddings.create(model="e", input="x" * (40 << 20))
            return caught.value.status_code

    assert [asyncio.run(status(key)) for key in ("app-secret", "wrong")] == [413, 401]
    with web.begin_raw(b"content-length: 999\r\n\r\n") as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 401"


def test_metrics_add_up_over_workers(launch, serve):
    settings = chain(dead(serve()), serve(), models={"b": PAID}, state="state.db")
    web = launch(settings | {"monthly-usd": 100}, "--workers", "2")

    def totals(one):
        return [
            one.metric("calls_total", model="b", outcome="ok"),
            one.metric("tokens_total", type="output"),
            one.metric("fallbacks_total"),
            one.metric("call_duration_seconds_count"),
            one.metric("cost_usd_total"),
            one.metric("budget_limit_usd", scope="total"),
        ]

    def on_new_connections(action):
        """The kernel spreads them over the workers."""
        for _ in range(20):
            with Web(web.url) as fresh:
                yield action(fresh)

    web.await_workers(2)
    assert set(on_new_connections(lambda one: one.chat().status_code)) == {200}
    assert list(on_new_connections(totals)) == [pytest.approx([20, 100, 20, 20, 0.1, 100])] * 20


def test_odd_connections_are_served_or_refused_and_delay_no_stop(launch, serve):
    upstream = serve().script(faults.hang(), faults.stall(1), faults.answer(delay=0.4))
    web = launch(chain(upstream))
    with web.begin():
        assert upstream.wait_for_requests(1, 60)
    with web.begin(stream=True) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert upstream.wait_until_idle(60)

    with socket.create_connection(("127.0.0.1", web.port), 60) as as_nginx:
        as_nginx.sendall(b"GET /v1/models HTTP/1.0\r\nhost: 127.0.0.1\r\n\r\n")
        assert as_nginx.recv(12).endswith(b" 403")
    as_java = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAEAAEAAAAIAAAAA",
    }
    assert [web.chat(headers=as_java).json()["model"] for _ in range(2)] == ["a", "a"]
    assert web.chat(headers={"x-note": "x" * 60_000}).is_success
    with web.begin_raw(b"x-note: " + b"x" * (64 << 10)) as endless:
        assert endless.recv(12) == b"HTTP/1.1 431"

    with web.begin_raw(b"x-half"), web.begin_raw(b"content-length: 9\r\n\r\n{"):
        web.chat()
        web.process.terminate()
        assert web.process.wait(25) == 0
    assert [json.loads(line)["status"] for line in web.log.read_text().splitlines()[1:]] == [
        499,
        499,
        403,
        *[200] * 4,
    ]


def test_an_idle_connection_is_closed_and_a_killed_supervisor_leaves_no_worker(serve, tmp_path):
    config = write_config(tmp_path / "idle.yml", chain(serve()))
    script = (
        "from registry.gateway import server; server.IDLE_SECONDS = 1; from registry.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "--config", config, "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r":(\d+)/v1", process.stderr.readline())[1])
            with socket.create_connection(("127.0.0.1", port), 30) as silent:
                assert silent.recv(1) == b""
        finally:
            process.kill()
    until(lambda: is_refused(port))


def test_two_gateways_on_one_redis_keep_one_budget(launch, gateway, serve, redis_server):
    upstream = serve().always(faults.answer(usage=(10, 1000), delay=0.02))
    settings = chain(
        upstream, models={"a": PAID}, state=redis_server.url, gateway=keys(app={"monthly-usd": 10})
    )
    pair = [launch(settings), gateway(settings, clock=None)]

    def ask(turn):
        return pair[turn % 2].chat(key="app-secret", max_tokens=1000).status_code

    assert [ask(0), ask(1)] == [200, 200]
    with ThreadPoolExecutor(20) as threads:
        assert Counter(threads.map(ask, range(40))) == {200: 8, 429: 32}
    assert len(upstream.requests) == 10


@pytest.fixture
def many_open_files():
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_thousand_streams_and_a_reload_under_load_lose_no_request(launch, serve, many_open_files):
    release, short = Event(), faults.answer()
    hold = held_open(release)
    old = serve().always(lambda request: hold(request) if request.body.get("stream") else short)
    web = launch(chain(old))

    async def ask_until_the_edit_shows(session):
        while True:
            async with session.post(CHAT, json=question()) as response:
                assert response.status == 200
                if (await response.json())["choices"][0]["message"]["content"] == "New.":
                    return

    async def load():
        async with aiohttp.ClientSession(web.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            # Each has its 200, and so its first word, while none can have its last.
            streams = await asyncio.gather(
                *(session.post(CHAT, json=question(stream=True)) for _ in range(1000))
            )
            callers = asyncio.gather(*(ask_until_the_edit_shows(session) for _ in range(16)))
            await asyncio.to_thread(old.wait_for_requests, 1050, 60)
            write_config(web.config, chain(serve("New.")))
            await callers
            release.set()
            return [events(await stream.text()) for stream in streams]

    endings = Counter((text_of(chunks), str(chunks[-1])) for chunks in asyncio.run(load()))
    assert endings == {("Hello world", "[DONE]"): 1000}
    assert web.metric("calls_total", operation="stream", outcome="ok") == 1000
    assert web.metric("gateway_errors_total") == 0
