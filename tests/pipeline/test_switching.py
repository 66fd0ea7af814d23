import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from registry import AuthenticationError, ExecutionContext, ProviderError, StreamInterruptedError, use_context
from registry.pipeline import RunStoppedError
from registry.pipeline.stepper import MAX_REPEATS
from registry.testing import ScriptedModel, faults
from tests import fleet
from tests.pipeline.sample import ask, asked, chain, credit, echo, settings_for


def switches(receipt):
    return [(each.step, each.from_model, each.to_model, each.cause) for each in receipt.switches]


def models(outcome):
    return [step.model for step in outcome.receipt.steps]


def collect(run):
    return ask(run, "collect")


def streamed(run, **context):
    with run.client.stream("verify", ExecutionContext(tier=2, **context)) as stream:
        return "".join(stream)


def test_later_steps_stay_on_the_new_model_though_the_first_is_back(run, primary, backup):
    primary.script(echo, faults.error(503))
    outcome = run(credit())

    assert switches(outcome.receipt) == [("verify", "primary", "backup", "server")]
    assert (asked(primary), asked(backup)) == (["collect", "verify"], ["verify", "decide"])


def test_other_tiers_runs_and_callers_are_not_moved(run, primary):
    primary.script(faults.error(503))
    pipeline = chain(
        collect, lambda run: ask(run, "verify", tier=1), lambda run: ask(run, "x", preferred_model="primary")
    )
    assert models(run(pipeline)) == ["backup", "primary", "primary"]
    assert models(run(pipeline, run_id="run-2")) == ["primary"] * 3
    assert run.container.client().chat("hello", ExecutionContext(tier=2)).model_id == "primary"


def test_a_fault_of_one_request_does_not_move_the_tier(run, primary):
    primary.script(faults.error(400, code="context_length_exceeded"))
    outcome = run(credit())

    assert models(outcome) == ["backup", "primary", "primary"]
    assert switches(outcome.receipt) == [("collect", "primary", "backup", "context_length")]


def test_an_interrupted_stream_repeats_that_step_alone_on_the_next_model(run, primary, backup):
    primary.script(echo, faults.cut(after=2))
    outcome = run(chain(collect, streamed, lambda run: ask(run, "decide")))

    assert outcome.results["verify"] == "confidential answer to verify"
    assert (asked(primary), asked(backup)) == (["collect", "verify"], ["verify", "decide"])
    assert switches(outcome.receipt) == [("verify", "primary", "backup", "connection")]


def test_an_error_from_a_task_group_also_switches(run, primary):
    async def read(run):
        async with run.async_client.stream("verify") as stream:
            return "".join([text async for text in stream])

    async def fan_out(run):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(read(run))
        return task.result()

    primary.script(faults.cut())
    assert models(run(chain(fan_out))) == ["backup"]


def test_repeats_end_when_every_model_has_failed(run, primary, backup):
    primary.always(faults.cut())
    backup.always(faults.cut())
    with pytest.raises(RunStoppedError) as stopped:
        run(chain(streamed))

    assert isinstance(stopped.value.__cause__, StreamInterruptedError)
    assert len(primary.requests) == len(backup.requests) == 1


def test_repeats_end_for_a_step_that_keeps_naming_new_models(start, primary, backup):
    settings = settings_for(primary, backup)
    settings["models"] |= {f"model{number}": {"runtime": "first"} for number in range(20)}
    names = (f"model{number}" for number in range(20))
    primary.always(faults.cut())
    with pytest.raises(RunStoppedError):
        start(settings)(chain(lambda run: streamed(run, preferred_model=next(names))))
    assert len(primary.requests) == 1 + MAX_REPEATS


@pytest.mark.parametrize("guard", [{"local_only": True}, {"allow_fallback": False}], ids=str)
class TestGuards:
    @pytest.fixture
    def run(self, start, primary, backup):
        settings = settings_for(primary, backup)
        settings["runtimes"]["second"] |= {"local": False, "api-key": "key"}
        return start(settings)

    def test_hold_when_a_step_would_be_repeated(self, run, guard, primary, backup):
        primary.script(faults.cut())
        with pytest.raises(RunStoppedError):
            run(chain(lambda run: streamed(run, **guard)))
        assert (len(primary.requests), backup.requests) == (1, [])

    def test_hold_after_the_tier_has_moved(self, run, guard, primary):
        primary.script(faults.error(503))
        outcome = run(chain(collect, lambda run: ask(run, "verify", **guard), lambda run: ask(run, "decide")))
        assert models(outcome) == ["backup", "primary", "backup"]


@pytest.mark.parametrize(
    ("kind", "fault"), [("authentication", faults.error(401)), ("content_filter", faults.content_filter())]
)
class TestKindsThatFailOverOnlyIfListed:
    def test_stop_the_run(self, run, kind, fault, primary, backup):
        primary.script(fault)
        with pytest.raises(RunStoppedError) as stopped:
            run(credit())
        assert (stopped.value.error_kind, backup.requests) == (kind, [])

    def test_do_not_lead_back_to_the_first_model(self, run, kind, fault, primary, backup):
        primary.script(faults.error(503))
        backup.script(echo, fault)
        with pytest.raises(RunStoppedError) as stopped:
            run(credit())
        assert (stopped.value.error_kind, asked(primary)) == (kind, ["collect"])

    def test_switch_when_listed(self, start, kind, fault, primary, backup):
        primary.script(fault)
        outcome = start(settings_for(primary, backup, fail_over_on=[kind]))(credit())
        assert switches(outcome.receipt) == [("collect", "primary", "backup", kind)]


def test_the_run_goes_back_when_the_new_model_dies(run, primary, backup):
    primary.script(faults.error(503))
    outcome = run(credit(lambda point: point == "inside collect" and backup.stop()))

    assert models(outcome) == ["backup", "primary", "primary"]
    assert switches(outcome.receipt) == [
        ("collect", "primary", "backup", "server"),
        ("verify", "backup", "primary", "connection"),
    ]


def test_the_run_goes_back_when_the_new_models_credential_cannot_be_fetched(start, primary, backup):
    expired = AuthenticationError("the identity service is away")
    expired.sent = False
    primary.script(faults.error(503))
    settings = settings_for(primary, backup)
    settings["layer1"] = settings["layer2"] = {"model": "primary", "backup": "own"}
    run = start(settings, chat_models={"own": ScriptedModel("collected", expired)})
    assert models(run(credit())) == ["own", "primary", "primary"]


def test_the_run_goes_back_for_one_call_that_the_new_model_cannot_take(start, primary, backup):
    settings = settings_for(primary, backup)
    settings["models"]["backup"]["capabilities"] = {"context-window": 100}
    primary.script(faults.error(503))
    pipeline = chain(collect, lambda run: ask(run, "long " * 2000), lambda run: ask(run, "decide"))
    assert models(start(settings)(pipeline)) == ["backup", "primary", "backup"]


def test_a_step_that_handles_the_new_models_death_frees_the_next(run, primary, backup):
    def verify(run):
        backup.stop()
        try:
            return ask(run, "verify")
        except ProviderError:
            return "unverified"

    primary.script(faults.error(503))
    outcome = run(chain(collect, verify, lambda run: ask(run, "decide")))
    assert models(outcome) == ["backup", None, "primary"]
    assert outcome.receipt.steps[2].attempts == 1


def test_a_total_outage_stops_the_run_and_it_resumes_on_the_new_model(start, primary, backup, tmp_path):
    settings = settings_for(primary, backup, str(tmp_path / "state.db"))
    primary.script(faults.error(503))
    with pytest.raises(RunStoppedError, match=r"resumes there\. No model answered") as stopped:
        start(settings)(credit(lambda point: point == "inside collect" and (primary.stop(), backup.stop())))
    receipt = stopped.value.receipt
    assert (stopped.value.error_kind, receipt.status, len(receipt.steps)) == ("connection", "stopped", 1)
    receipt.verify()

    primary.start()
    backup.start()
    outcome = start(settings)(credit())
    assert (asked(primary), asked(backup)) == (["collect"], ["collect", "verify", "decide"])
    assert outcome.receipt.trace_hash == start()(credit()).receipt.trace_hash


def test_a_hedge_that_fails_is_no_switch(start, serve):
    slow, failing = serve().always(faults.answer(delay=0.3)), serve().always(faults.error(503))
    run = start(fleet.chain(slow, failing, layer={"hedge-after-ms": 30}))
    assert switches(run(chain(lambda run: ask(run, "collect", tier=1))).receipt) == []


def test_an_escalation_is_a_switch_but_the_tier_stays_on_its_own_backup(start, serve):
    first, second = serve().script(faults.error(503)), serve().always(faults.answer(confidence=0.9))
    second.script(faults.answer(confidence=0.1))
    layer = {"backups": ["b"], "escalate": {"to": "layer2", "below-confidence": 0.6}}
    run = start(fleet.chain(first, second, serve(), layer=layer, layer2={"model": "c"}))
    outcome = run(chain(lambda run: ask(run, "collect", tier=1), lambda run: ask(run, "verify", tier=1)))

    assert (models(outcome), len(first.requests)) == (["c", "b"], 1)
    assert switches(outcome.receipt) == [("collect", "a", "b", "server"), ("collect", "b", "c", "escalated")]


def look_up(name: str):
    """Finds an applicant."""


@pytest.mark.parametrize(
    "call",
    [
        lambda client, *arguments: client.chat(*arguments),
        lambda client, *arguments: list(client.stream(*arguments)),
        lambda client, *arguments: client.run_tools(*arguments, tools=[look_up]),
        lambda client, *arguments: list(client.stream_tools(*arguments, tools=[look_up])),
        lambda client, prompt, context: list(client.batch([prompt], context)),
    ],
    ids=["chat", "stream", "run_tools", "stream_tools", "batch"],
)
def test_a_call_from_a_step_s_own_thread_is_in_the_receipt(run, primary, call):
    def step(run):
        with ThreadPoolExecutor() as pool:
            pool.submit(call, run.client, "collect", ExecutionContext(tier=2)).result()

    primary.script(faults.error(503))
    receipt = run(chain(step)).receipt
    assert (receipt.final_model, receipt.steps[0].attempts, len(receipt.switches)) == ("backup", 2, 1)


def test_a_thread_of_a_resumed_local_only_run_stays_local(build, primary, backup, tmp_path):
    settings, stops = settings_for(primary, backup, str(tmp_path / "state.db")), [OSError()]
    settings["runtimes"]["first"]["local"] = False

    def step(run):
        if stops:
            raise stops.pop()
        with ThreadPoolExecutor() as pool:
            return pool.submit(ask, run, "private").result()

    with use_context(ExecutionContext(local_only=True)), pytest.raises(RunStoppedError):
        chain(step).run(build(settings), run_id="1")
    container = build(settings)
    chain(step).run(container, run_id="1")
    container.client().chat("later", ExecutionContext(tier=2))
    assert (asked(primary), asked(backup)) == (["later"], ["private"])
