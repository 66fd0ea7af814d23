import asyncio
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import pytest
from msgspec import structs

from registry.pipeline import END, Pipeline, PipelineError, RunChangedError, RunStoppedError
from registry.testing import faults
from tests.pipeline.sample import INPUT, STEPS, asked, chain, credit, echo, prompt_of, settings_for
from tests.temporal_server import temporal_server  # noqa: F401

pytest.importorskip("temporalio")

from temporalio.client import Client

from registry.pipeline.temporal import create_worker, run_on_temporal


@pytest.fixture
def address(temporal_server):  # noqa: F811
    return temporal_server


@pytest.fixture
def on_temporal(address, build, request):
    """Runs `scenario(run, temporal)` beside a worker for the pipeline, under the test's own run ID."""
    name = request.node.name

    async def beside_a_worker(pipeline, scenario):
        temporal = await Client.connect(address)

        def run(pipeline=pipeline, input=INPUT):
            return run_on_temporal(temporal, pipeline, input, run_id=name, task_queue=name)

        async with create_worker(temporal, pipeline, build(), task_queue=name):
            return await scenario(run, temporal)

    return lambda pipeline, scenario=lambda run, _: run(): asyncio.run(beside_a_worker(pipeline, scenario))


def timeless(receipt):
    steps = tuple(structs.replace(step, started_at="", ended_at="") for step in receipt.steps)
    return structs.replace(receipt, steps=steps).sealed()


def test_a_run_outlives_one_of_two_workers_and_gives_the_local_receipt(
    address, spawn, build, primary, backup
):
    async def run():
        temporal = await Client.connect(address)
        return await run_on_temporal(
            temporal, credit(lease_seconds=3), INPUT, run_id="1", task_queue="killed"
        )

    primary.script(faults.error(503))
    settings = settings_for(primary, backup)
    workers = [spawn(settings, "inside verify", address) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        try:
            running = threads.submit(asyncio.run, asyncio.wait_for(run(), 120))
            halts = {threads.submit(worker.halted.recv): worker for worker in workers}
            halts[next(as_completed(halts, 120))].kill()
            outcome = running.result()
        finally:
            for worker in workers:
                worker.kill()

    assert (asked(primary), asked(backup)) == (["collect"], ["collect", "verify", "verify", "decide"])
    assert prompt_of(backup.requests[1]) == prompt_of(backup.requests[2])
    primary.script(faults.error(503))
    local = credit().run(build(), INPUT, run_id="1")
    assert (outcome.results, timeless(outcome.receipt)) == (local.results, timeless(local.receipt))


def test_an_outage_stops_the_run_and_the_same_id_resumes_it(on_temporal, primary, backup, monkeypatch):
    monkeypatch.setenv("MODELREG_RECEIPT_KEY", "a key that is long enough")
    primary.script(echo, faults.error(404, code="model_not_found"))
    backup.script(faults.error(400))

    async def scenario(run, _):
        with pytest.raises(RunStoppedError, match=r"step 'verify'.*No model answered") as stopped:
            await run()
        assert stopped.value.receipt.status == "stopped"
        with pytest.raises(RunChangedError, match="another input"):
            await run(input={})
        first, second = await asyncio.gather(run(), run())
        assert first == second == await run()
        return first

    on_temporal(credit(), scenario).receipt.verify("a key that is long enough")
    answered = asked(primary) + asked(backup)
    assert [answered.count(step) for step in STEPS] == [1, 3, 1]


def test_a_worker_with_another_definition_runs_no_step(on_temporal, monkeypatch):
    monkeypatch.setattr("registry.pipeline.temporal._RETRIES.backoff_coefficient", 1)
    with pytest.raises(RunStoppedError, match="other steps") as stopped:
        on_temporal(chain(pytest.fail), lambda run, _: run(credit()))
    assert stopped.value.error_kind == "run_changed"


def test_heartbeats_keep_a_step_that_outlasts_the_lease(on_temporal):
    entries = []

    def slow(run):
        entries.append(run.visit)
        Event().wait(3)

    on_temporal(chain(slow, lease_seconds=2))
    assert entries == [1]


def test_a_loop_goes_on_in_a_new_history(on_temporal, request):
    pipeline = Pipeline("loop")
    pipeline.step(name="count", then=["count", END])(
        lambda run: run.go("count" if run.visit < 10 else END, run.visit)
    )

    async def scenario(run, temporal):
        outcome = await run()
        assert await run() == outcome
        history = await temporal.get_workflow_handle(f"modelreg/loop/{request.node.name}/1").fetch_history()
        assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return outcome

    outcome = on_temporal(pipeline, scenario)
    assert (outcome.result, len(outcome.receipt.steps)) == (10, 10)


def test_results_that_outgrow_a_payload_are_refused(on_temporal):
    with pytest.raises(RunStoppedError, match=r"step 'decide'.*over the limit") as stopped:
        on_temporal(chain(*[lambda run: "x" * 940_000] * 3))
    assert len(stopped.value.receipt.steps) == 2


def test_a_workflow_cancelled_on_temporal_is_a_clear_error(on_temporal, request):
    entered, over = asyncio.Event(), asyncio.Event()

    async def wait(run):
        entered.set()
        await over.wait()

    async def scenario(run, temporal):
        running = asyncio.create_task(run())
        await entered.wait()
        await temporal.get_workflow_handle(f"modelreg/credit/{request.node.name}/1").cancel()
        with pytest.raises(PipelineError, match="was ended on Temporal"):
            await running
        over.set()

    on_temporal(chain(wait), scenario)
