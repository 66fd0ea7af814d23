"""Runs programs, each in a process of its own, since one may set up what is global, or be killed.

Importing takes most of such a program's time, so each is forked from a server that has done so once.
"""

import ast
import asyncio
import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

ROOT = Path(__file__).parent.parent
PRELOADED = [
    *("tests.programs", "registry.container", "registry.testing"),
    *("aiohttp", "httpx", "httpcore", "genai_prices.data", "pytest"),
]
QUICK_START = "import gc, sys; gc.set_threshold(20_000); sys.modules['fastapi'] = None\n"
"""Opens a script that needs a real start or exit. dependency-injector imports FastAPI wherever it can."""

if sys.platform == "win32":
    PROCESSES = multiprocessing.get_context("spawn")
else:
    PROCESSES = multiprocessing.get_context("forkserver")
    PROCESSES.set_forkserver_preload(PRELOADED)


def run(program, *arguments):
    """Calls `program` in a new process, with this one's folder and environment."""
    with started(program, *arguments) as outcome:
        return outcome()


@contextmanager
def started(program, *arguments):
    """As `run`, but gives a function that waits for the outcome."""

    def outcome():
        process.join()
        return CompletedProcess(arguments, process.exitcode, *(path.read_text("utf-8") for path in outputs))

    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = PROCESSES.Process(target=_start, args=(dict(os.environ), outputs, program, arguments))
        with patch.dict(os.environ, PYTHONPATH=str(ROOT)):  # The first start also starts the server.
            process.start()
        try:
            yield outcome
        finally:
            process.kill()


def _start(environment, outputs, program, arguments):
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout, sys.stderr = (path.open("w", encoding="utf-8") for path in outputs)
    sys.path.insert(0, str(Path.cwd()))
    program(*arguments)


def run_file(path):
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")


def run_module(name, *arguments):
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__")


def run_blocks(page, sources):
    """Runs a page's blocks as one program. They may use a top-level `await`."""
    names = {"__name__": "__main__"}
    for source in sources:
        if awaited := eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(awaited)
