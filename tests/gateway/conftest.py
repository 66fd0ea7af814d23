import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from fastapi import FastAPI

from registry import create_container
from registry.gateway import create_app
from tests.gateway.browser import Browser
from tests.gateway.site import Site
from tests.gateway.support import Host, Web, until, write_config
from tests.ports import reserved_port


@pytest.fixture(scope="session")
def host():
    """One for all these tests, since stopping it takes longer than most tests."""
    with Host() as host:
        yield host


@pytest.fixture
def gateway(host, clock):
    """Serves a gateway from this process. `wrap` puts it inside another application."""
    with ExitStack() as stack:

        def start(settings=None, file=None, wrap=lambda app: app, clock=clock):
            container = create_container(file, settings={"state": "memory", **(settings or {})}, clock=clock)
            close = container.async_client().aclose
            stack.callback(lambda: asyncio.run_coroutine_threadsafe(close(), host.loop).result(60))
            host.app = wrap(create_app(container))
            web = stack.enter_context(Web(host.url))
            web.container = container
            return web

        yield start


@pytest.fixture
def launch(tmp_path):
    """Runs `modelreg serve` on `application.yml`, or on the file named."""
    processes = []

    def start(settings, *options, name="application"):
        config, log = write_config(tmp_path / f"{name}.yml", settings), tmp_path / f"{name}.log"
        command = [sys.executable, "-m", "registry", "--config", config, "serve", *options]
        command += ["--port", str(reserved_port())]
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        processes.append(process)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving (\S+)/v1", log.read_text())

        web = stack.enter_context(Web(until(address)[1]))
        web.process, web.config, web.log = process, config, log
        return web

    with ExitStack() as stack:
        yield start
    for process in processes:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture(params=["alone", "under FastAPI, on Redis"])
def site(request, gateway, browser):
    mounted = request.param != "alone"

    def mount(gateway_app):
        app = FastAPI()
        app.mount("/llm", gateway_app)
        return app

    def start(settings=None, file=None):
        state = {"state": request.getfixturevalue("redis_server").url} if mounted else {}
        web = gateway({**(settings or {}), **state}, file, **({"wrap": mount} if mounted else {}))
        return Site(web, "/llm" * mounted, browser)

    yield start
    assert not browser.seen("Runtime.exceptionThrown")


@pytest.fixture
def pair(serve):
    return serve(models=["a"]), serve(models=["b"])
