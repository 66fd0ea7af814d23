import json
from pathlib import Path
from threading import Event

import pytest

from registry import StoreError
from registry.pipeline import RunHeldError, RunStoppedError
from registry.testing import ManualClock, faults
from tests.pipeline.sample import INPUT, STEPS, ask, asked, chain, credit, prompt_of, settings_for

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=["sqlite", "redis"])
def settings(request, primary, backup, tmp_path):
    on_redis = request.param == "redis"
    state = request.getfixturevalue("redis_server").url if on_redis else str(tmp_path / "state.db")
    return settings_for(primary, backup, state)


def go(pipeline, container, run_id="run-1"):
    return pipeline.run(container, INPUT, run_id=run_id)


def statuses(container):
    return [(run.run_id, run.status, run.step) for run in credit().runs(container)]


def halted(process):
    assert process.halted.recv()
    return process


def kill(process):
    process.kill()
    process.join()


@pytest.mark.parametrize(
    ("point", "repeated"),
    [
        *((f"before {step}", []) for step in STEPS),
        ("inside verify", ["verify"]),
        ("saving verify", ["verify"]),
        ("after decide", []),
    ],
)
def test_a_killed_run_resumes_at_once_at_its_unfinished_step(
    settings, spawn, build, primary, backup, point, repeated
):
    primary.script(faults.error(503))
    kill(halted(spawn(settings, point)))

    outcome = go(credit(), build(settings))

    assert asked(primary) == ["collect"]
    assert sorted(asked(backup)) == sorted([*STEPS, *repeated])
    assert len(set(map(prompt_of, backup.requests))) == 3, "a repeated step keeps its idempotency key"
    assert len(outcome.receipt.switches) == 1
    unbroken = go(credit(), build())
    assert (outcome.result, outcome.receipt.trace_hash) == (unbroken.result, unbroken.receipt.trace_hash)


def test_a_live_holder_is_respected_and_an_unseen_one_until_its_lease_ends(
    settings, spawn, build, locks, clock
):
    container, process = build(settings), halted(spawn(settings, "before verify"))
    assert statuses(container) == [("run-1", "running", "verify")]
    with pytest.raises(RunHeldError, match="is held by process"):
        go(credit(), container)
    with pytest.raises(RunHeldError):
        credit().delete(container, "run-1")

    kill(process)
    assert statuses(container) == [("run-1", "stopped", "verify")]
    (lock,) = locks.iterdir()
    lock.unlink()  # As another machine or container sees it.
    with pytest.raises(RunHeldError) as held:
        go(credit(), container)

    clock.advance(held.value.retry_after)
    assert go(credit(), container).receipt.status == "completed"
    assert list(locks.iterdir()) == []


def test_a_long_step_keeps_its_lease(settings, build, clock, monkeypatch):
    container, renewed = build(settings), Event()
    write = container.store().write_document
    monkeypatch.setattr(container.store(), "write_document", lambda *args: (write(*args), renewed.set())[0])

    def long_step(run):
        for _ in range(3):
            renewed.clear()
            clock.advance(40)
            assert renewed.wait(30)
        with pytest.raises(RunHeldError):
            go(pipeline, build(settings))
        return "kept"

    pipeline = chain(long_step, lease_seconds=60)
    assert go(pipeline, container).result == "kept"


@pytest.mark.parametrize("deleted_first", [False, True])
def test_a_holder_that_lost_its_lease_cannot_write(settings, build, deleted_first):
    later = ManualClock()
    later.advance(3600)
    successor = build(settings, clock=later)

    def overtaken(run):
        if deleted_first:
            assert credit().delete(successor, "run-1")
        go(chain(lambda run: "fresh", lambda run: run.results["collect"]), successor)
        return "stale"

    with pytest.raises(RunHeldError, match="was not saved"):
        go(chain(overtaken, pytest.fail), build(settings))

    assert go(chain(pytest.fail, pytest.fail), successor).result == "fresh"
    store = successor.store()
    assert not [key for key in store.document_keys("") if b"stale" in store.read_document(key).content]


def test_a_write_that_is_sent_twice_still_counts_once(build, primary, monkeypatch):
    container, seen = build(), set()
    write = container.store().write_document

    def resend(key, content, revision):
        if (meaning := content.partition(b'"updated_at"')[0]) not in seen:
            seen.add(meaning)
            write(key, content, revision)
        return write(key, content, revision)

    monkeypatch.setattr(container.store(), "write_document", resend)
    assert len(go(credit(), container).receipt.steps) == 3
    assert asked(primary) == list(STEPS)


def test_a_run_resumes_when_its_store_is_back(redis_server, build, primary, backup):
    redis_server.restart("--appendonly", "yes", "--appendfsync", "always")
    settings = settings_for(primary, backup, redis_server.url)
    with pytest.raises(StoreError):
        go(credit(lambda point: point == "inside verify" and redis_server.stop()), build(settings))

    redis_server.start()
    go(credit(), build(settings))
    assert asked(primary) == ["collect", "verify", "verify", "decide"]


def test_runs_are_listed_and_deleted_one_by_one(settings, build):
    container = build(settings)
    go(credit(), container, "a")
    with pytest.raises(RunStoppedError):
        go(credit(lambda point: point == "before decide" and 1 / 0), container, "a/*é")
    assert statuses(container) == [("a", "completed", None), ("a/*é", "stopped", "decide")]

    assert credit().delete(container, "a")
    assert not credit().delete(container, "a")
    assert go(credit(), container, "a/*é").receipt.status == "completed"
    assert credit().delete(container, "a/*é")
    assert list(container.store().document_keys("")) == []


def test_a_deleted_run_leaves_none_of_its_text_in_the_file(build, primary, backup, tmp_path):
    container = build(settings_for(primary, backup, str(tmp_path / "state.db")))

    def on_disk():
        container.client().close()
        return b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))

    go(credit(), container)
    assert b"confidential" in on_disk()
    credit().delete(container, "run-1")
    assert b"confidential" not in on_disk()


def frozen(container, edit=lambda key, text: text):
    """A run of format 1 that moved to the backup in `collect`, and stopped in `verify`."""
    for key, document in json.loads((FIXTURES / "checkpoints-v1.json").read_bytes()).items():
        if text := edit(key, json.dumps(document)):
            container.store().write_document(key, text.encode(), 0)
    return container


def test_checkpoints_of_format_1_resume(build, primary, backup):
    pipeline = chain(pytest.fail, lambda run: ask(run, "verify"), lambda run: run.results["collect"])
    outcome = go(pipeline, frozen(build()))

    assert outcome.result == {"income": 58000, "name": "Zoë"}
    assert (primary.requests, prompt_of(backup.requests[0])) == (
        [],
        "verify 362c49af31fe6adcd3041a4ce91b6549",
    )
    assert [stop.step for stop in outcome.receipt.stops] == ["verify"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda key, text: text[:-9], "damaged"),
        (lambda key, text: text[:-9] if "/moves/" in key else text, "damaged"),
        (lambda key, text: None if key.endswith("-1") and "/moves/" in key else text, "lost a checkpoint"),
    ],
)
def test_a_damaged_run_is_refused_and_can_be_deleted(build, edit, words):
    container = frozen(build(), edit)
    with pytest.raises(StoreError, match=words):
        go(credit(), container)
    assert credit().delete(container, "run-1")
    assert list(container.store().document_keys("")) == []


def test_a_later_format_is_refused(build):
    container = frozen(build(), lambda key, text: text.replace('"version": 1', '"version": 3'))
    with pytest.raises(StoreError, match="format 3"):
        go(credit(), container)
