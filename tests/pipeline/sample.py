"""A three-step pipeline and its models, shared by the tests and by the processes that they kill."""

import asyncio
import os
import tempfile
from pathlib import Path
from threading import Event

from registry import ExecutionContext, create_container
from registry.pipeline import Pipeline
from registry.testing import faults

STEPS = ("collect", "verify", "decide")
INPUT = {"applicant": "Zoë", "amount": 12000}


def settings_for(primary, backup, state="memory", **layer):
    return {
        "state": state,
        "health-interval-ms": 0,
        "layer1": {"model": "primary", "backup": "backup"},
        "layer2": {"model": "primary", "backup": "backup", **layer},
        "models": {"primary": {"runtime": "first"}, "backup": {"runtime": "second"}},
        "runtimes": {
            "first": {"provider": "openai", "base-url": primary.url, "local": True},
            "second": {"provider": "openai", "base-url": backup.url, "local": True},
        },
    }


def prompt_of(request):
    return request.body["messages"][-1]["content"]


def asked(server):
    return [prompt_of(request).split()[0] for request in server.requests]


def echo(request):
    return faults.answer(f"confidential answer to {prompt_of(request)}")


def ask(run, word, **context):
    return run.client.chat(f"{word} {run.idempotency_key}", ExecutionContext(**{"tier": 2, **context})).text


def chain(*functions, **options):
    pipeline = Pipeline("credit", **options)
    names = STEPS[: len(functions)]
    for position, function in enumerate(functions):
        pipeline.step(name=names[position], then=names[position + 1 : position + 2])(function)
    return pipeline


def credit(reach=lambda point: None, **options):
    """`reach` hears when the run is before and inside each step."""

    def step(name):
        def function(run):
            reach(f"before {name}")
            answer = ask(run, name)
            reach(f"inside {name}")
            return {"answer": answer, "seen": dict(run.results), "input": run.input}

        return function

    return chain(*map(step, STEPS), **options)


def _halt_at(wanted, pipe):
    def reach(point):
        if point == wanted:
            try:
                Path("halted").touch(exist_ok=False)
            except FileExistsError:
                return  # Of two workers, only the first to get here halts.
            pipe.send(point)
            Event().wait()

    return reach


def _run(container, reach):
    store = container.store()
    write = store.write_document

    def watched_write(key, content, revision):
        written = write(key, content, revision)
        if "/moves/" in key and b'"name":"verify"' in content:
            reach("saving verify")
        if b'"step":"END"' in content:
            reach("after decide")
        return written

    store.write_document = watched_write
    credit(reach, lease_seconds=3600).run(container, INPUT, run_id="run-1")


async def _work(container, reach, address):
    from temporalio.client import Client

    from registry.pipeline.temporal import create_worker

    temporal, pipeline = await Client.connect(address), credit(reach, lease_seconds=3)
    await create_worker(temporal, pipeline, container, task_queue="killed").run()


def main(environ, settings, point, pipe, address):
    os.environ.clear()
    os.environ.update(environ)
    tempfile.tempdir = environ["TMPDIR"]
    arguments = create_container(settings=settings), _halt_at(point, pipe)
    if address:
        asyncio.run(_work(*arguments, address))
    else:
        _run(*arguments)
