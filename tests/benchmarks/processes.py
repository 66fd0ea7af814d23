"""Starts what is measured, away from the user's keys and the network, and reads its CPU time."""

import atexit
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import yaml

from tests.benchmarks.scripts.clients import KEY, MODELS
from tests.benchmarks.stub import Stub

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")

_RUNTIMES = {
    "chat": {"provider": "openai", "api": "chat-completions"},
    "responses": {"provider": "openai", "api": "responses"},
    "messages": {"provider": "anthropic"},
}
_QUIET = {
    "OPENAI_API_KEY": KEY,
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "CRITICAL",
    "TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1",
    "RUST_LOG": "off",
    "NODE_ENV": "production",
}


class CouldNotRun(Exception):
    """Its message is the last line that the process wrote."""

    def __init__(self, output):
        super().__init__((output.strip().splitlines() or ["ended without a word"])[-1][:300])
        self.output = output


class Bench:
    """A stub and a scratch folder."""

    def __init__(self):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_000 if most < 0 else min(10_000, most), most))
        self._scratch = tempfile.mkdtemp(prefix="modelreg-bench-")
        atexit.register(shutil.rmtree, self._scratch)  # Only then have the ledgers' threads ended.
        self.stub = Stub(list(MODELS.values()))

    def close(self):
        self.stub.close()

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def configure(self, urls, protocol="chat", **settings):
        """Writes a modelreg file: a priced cloud model at each URL, in one chain, with a SQLite ledger."""
        folder, names = self.folder(), [f"model{n}" for n in range(len(urls))]
        runtime, name = {**_RUNTIMES[protocol], "api-key": KEY, "local": False}, MODELS[protocol]
        content = {
            "layer1": {"model": names[0], "backups": names[1:]},
            "runtimes": {f"at-{n}": {**runtime, "base-url": url} for n, url in zip(names, urls, strict=True)},
            "models": {n: {"runtime": f"at-{n}", "name": name} for n in names},
            "state": str(folder / "state.db"),
        }
        path = folder / "application.yml"
        path.write_text(yaml.safe_dump(content | settings))
        return path


@contextmanager
def running(command, folder, stdout=None, **variables):
    """`process.output()` is what it has logged."""
    log = folder / "output.log"
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8", **_QUIET, **variables}
    with log.open("w") as sink:
        pipes = {"stdin": subprocess.PIPE, "stdout": stdout or sink, "stderr": sink}
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, text=True, **pipes)
    process.output = lambda: log.read_text(errors="replace")[-4000:]
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.communicate(timeout=15)
        except subprocess.TimeoutExpired:
            for member in family(process.pid):
                member.kill()
            process.wait()


@contextmanager
def serving(command, folder, **variables):
    """`{port}` in the command becomes a free port. Yields the process and its URL, once it listens."""
    port = free_port()
    command = [str(part).replace("{port}", str(port)) for part in command]
    with running(command, folder, **variables) as process:
        deadline = time.monotonic() + 120
        while not _listens(process, port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise CouldNotRun(process.output())
            time.sleep(0.1)
        yield process, f"http://127.0.0.1:{port}/v1"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def run_timed(command, folder):
    """Runs a command to its end. Returns its `cpu` and `wall` seconds, its peak `memory`, and its output."""
    with running([sys.executable, "-IS", SCRIPTS / "timed.py", *command], folder, subprocess.PIPE) as process:
        printed, _, figures = process.stdout.read().rpartition("\0")
        if process.wait():
            raise CouldNotRun(printed[-2000:] + process.output())
    return json.loads(figures), printed


def cpu_seconds(pid, *, itself=True):
    """Of all threads of a process and its descendants, living or ended."""
    times = [member.cpu_times() for member in family(pid)]
    return sum(sum(member[:4]) for member in times) - (0 if itself else sum(times[0][:2]))


def check(condition, complaint):
    if not condition:
        raise CouldNotRun(complaint)


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def _listens(process, port):
    sockets = [s for member in family(process.pid) for s in member.net_connections("tcp")]
    addresses = {tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}
    check(all(host in ("127.0.0.1", "::1") for host, _ in addresses), "it listens beyond loopback")
    return ("127.0.0.1", port) in addresses
