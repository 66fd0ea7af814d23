import multiprocessing
import os
import tempfile

import pytest

from registry import create_container
from tests.pipeline import sample

_FIRST_CALL = ("registry.transports.httpx_transport", "httpcore", "registry.stores.sqlite.store")


@pytest.fixture(autouse=True)
def locks(monkeypatch, tmp_path_factory):
    """The temporary folder, where processes keep their lock files."""
    folder = tmp_path_factory.mktemp("locks")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def primary(serve):
    return serve().always(sample.echo)


@pytest.fixture
def backup(serve):
    return serve().always(sample.echo)


@pytest.fixture
def build(primary, backup, clock):
    containers = []

    def build(settings=None, observers=(), clock=clock):
        settings = settings or sample.settings_for(primary, backup)
        containers.append(create_container(settings=settings, observers=observers, clock=clock))
        return containers[-1]

    yield build
    for container in containers:
        container.client().close()


@pytest.fixture
def start(connect, primary, backup):
    """Gives `run(pipeline)`, which runs in sync mode and, in the test's other case, in async mode."""

    def start(settings=None, **options):
        face = connect(settings or sample.settings_for(primary, backup), **options)

        def run(pipeline, input=sample.INPUT, run_id="run-1"):
            if face.mode == "sync":
                return pipeline.run(face.container, input, run_id=run_id)
            return face.run(pipeline.arun(face.container, input, run_id=run_id))

        run.container = face.container
        return run

    return start


@pytest.fixture
def run(start):
    return start()


@pytest.fixture
def spawn():
    """Runs the sample in a process, which at `point` tells its `halted` pipe and waits to be killed."""
    context, processes = multiprocessing.get_context("forkserver"), []
    # Each process is then forked from one that has done the imports.
    context.set_forkserver_preload(["pytest", sample.__name__, *_FIRST_CALL])

    def spawn(settings, point, address=None):
        halted, pipe = context.Pipe(duplex=False)
        process = context.Process(target=sample.main, args=(dict(os.environ), settings, point, pipe, address))
        with pipe:
            process.start()
        process.halted = halted
        processes.append(process)
        return process

    yield spawn
    for process in processes:
        process.kill()
        process.join()
        process.halted.close()
