"""A real Redis server on a free loopback port."""

import shutil
import subprocess
import time

import pytest

from tests.ports import reserved_port


class RedisServer:
    """It has an append-only file, as budgets need, unless `options` say otherwise."""

    def __init__(self, folder, *options):
        self._folder = folder
        self._options = options
        self.process = None
        self.port = reserved_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        log = self._folder / "redis.log"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--appendonly", "yes", "--appendfsync", "no"]
        with log.open("wb") as output:
            self.process = subprocess.Popen([*command, *self._options], cwd=self._folder, stdout=output)
        deadline = time.monotonic() + 30
        while b"Ready to accept connections" not in log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.005)

    def stop(self):
        """As a crash does."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self, *options):
        """New `options` replace the old."""
        self.stop()
        self._options = options or self._options
        self.start()

    def command(self, *words):
        import redis

        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*words)


@pytest.fixture
def redis_server(tmp_path_factory):
    if not shutil.which("redis-server"):
        pytest.skip("needs a real server: redis-server is not installed")
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server
