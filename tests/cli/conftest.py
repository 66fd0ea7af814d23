import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from registry.cli import main


@pytest.fixture
def modelreg(monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setattr(logging.getLogger("modelreg"), "handlers", [])

    def run(*args, stdin=None, encoding="utf-8"):
        return CliRunner(encoding).invoke(main, list(map(str, args)), input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def spawn(root):
    """Starts the command as a process, for what signals and pipes do to it."""
    started = []
    # A shell's background job ignores SIGINT, and so would its children.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(*args, env=None, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        environment = {**os.environ, "PYTHONPATH": str(root), **(env or {})}
        started.append(
            subprocess.Popen([sys.executable, "-m", "registry", *args], env=environment, **streams)
        )
        return started[-1]

    yield start
    signal.signal(signal.SIGINT, inherited)
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def on_terminal(modelreg, monkeypatch):
    """All that the command writes to an 80-column terminal."""
    pty = pytest.importorskip("pty")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")

    def read(descriptor):
        shown = b""
        with os.fdopen(descriptor, "rb", buffering=0) as screen, suppress(OSError):
            while piece := screen.read(4096):
                shown += piece
        return shown

    def run(*args, encoding):
        ours, theirs = pty.openpty()
        with ThreadPoolExecutor(1) as reader:
            shown = reader.submit(read, ours)
            with (
                os.fdopen(theirs, "w", encoding=encoding) as terminal,
                redirect_stdout(terminal),
                redirect_stderr(terminal),
                pytest.raises(SystemExit) as ended,
            ):
                main(args)
        assert ended.value.code == 0, shown.result()
        return shown.result()

    return run


@pytest.fixture
def site(serve):
    """A configuration with two local servers on layer 1, and a priced cloud on layer 2."""
    return Site(serve("From small.", ["small"]), serve("From spare.", ["spare"]), serve("From big.", ["big"]))


class Site:
    def __init__(self, small, spare, cloud):
        self.small, self.spare, self.cloud = small, spare, cloud
        self.configure()

    def configure(self, extra=""):
        Path("application.yml").write_text(f"""\
layer1: {{model: small, backup: spare}}
layer2: {{model: big}}
runtimes:
  gpu1: {{provider: ollama, base-url: {json.dumps(self.small.url)}}}
  gpu2: {{provider: ollama, base-url: {json.dumps(self.spare.url)}}}
  cloud: {{provider: openai, base-url: {json.dumps(self.cloud.url)}, local: false, api-key: dummy-key-123}}
models:
  small: {{runtime: gpu1}}
  spare: {{runtime: gpu2, aliases: [second]}}
  big: {{runtime: cloud, price: {{input: 0.0001, output: 0}}}}
{extra}
""")
