"""A real Temporal development server on free loopback ports."""

import shutil
import subprocess
import time

import pytest

from tests.ports import reserved_port


@pytest.fixture(scope="module")
def temporal_server(tmp_path_factory):
    """The server's address. It tells workflows to continue as new early, so that short tests see that."""
    if not shutil.which("temporal"):
        pytest.skip("needs a real server: the `temporal` command is not installed")
    port = reserved_port()
    log = tmp_path_factory.mktemp("temporal") / "server.log"
    command = [
        *("temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)),
        *("--disable-config-file", "--disable-config-env"),
        *("--dynamic-config-value", "limit.historyCount.suggestContinueAsNew=40"),
        # By default no timer fires within a second, so each retry would wait that long.
        *("--dynamic-config-value", 'history.timerProcessorMaxTimeShift="10ms"'),
        *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
    ]
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=log.parent, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 90
        # It prints the address of its metrics once it is serving.
        while b"/metrics" not in log.read_bytes():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"temporal did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield f"127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()
