"""A real Ollama server that a test may kill."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.ports import reserved_port


class OllamaServer:
    def __init__(self, models):
        self.url = f"http://127.0.0.1:{reserved_port()}"
        variables = {
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": models,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NOPRUNE": "1",
        }
        self._process = subprocess.Popen(
            ["ollama", "serve"],
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait_until_ready(self):
        for _ in range(600):
            try:
                return httpx.get(f"{self.url}/api/version").raise_for_status()
            except httpx.TransportError:
                time.sleep(0.1)
        raise RuntimeError("Ollama did not start")

    def kill(self):
        """With its model runners, as when the machine goes down."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@pytest.fixture
def ollama_pair():
    with running_ollamas(2) as servers:
        yield servers


@contextmanager
def running_ollamas(count, models=None):
    """Without a folder of `models`, they have the tests' own."""
    usual = os.environ.get("MODELREG_TEST_OLLAMA_MODELS")
    if not (usual and shutil.which("ollama") and hasattr(os, "killpg")):
        pytest.skip(
            "needs a real server: put ollama on PATH, and its models' folder in MODELREG_TEST_OLLAMA_MODELS"
        )
    servers = [OllamaServer(models or usual) for _ in range(count)]
    try:
        for server in servers:
            server.wait_until_ready()
        yield servers
    finally:
        for server in servers:
            server.kill()
