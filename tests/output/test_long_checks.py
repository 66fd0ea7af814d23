"""Long checks run in a child process, or with the garbage collector paused."""

import gc
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from pydantic import BaseModel

from registry import InvalidOutputError, extract_json
from registry.concurrency.collector import collector_paused
from registry.concurrency.processes import Processes
from registry.core.messages import Message
from registry.core.request import ChatRequest, OutputSpec, ToolSpec
from registry.output import output_types
from registry.providers.common.schemas import is_slow_to_encode
from tests.gateway.support import until

DRUGS = [f"drug-{n}" for n in range(3000)]
ONE_OF = {"type": "array", "items": {"oneOf": [{"const": drug} for drug in DRUGS]}}
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def processes():
    yield (processes := Processes(1))
    processes.close()


def in_a_fork(check):
    if not (child := os.fork()):
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@needs_fork
def test_a_waiting_call_goes_before_the_next_of_the_caller_who_had_the_process(processes, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def two_in_a_row():
        processes.run(pipe.read_bytes)
        return processes.run(time.monotonic_ns)

    with ThreadPoolExecutor(2) as threads:
        again = threads.submit(two_in_a_row)
        with pipe.open("wb"):
            waiting = threads.submit(processes.run, time.monotonic_ns)
            until(processes._next_in_line.locked)
    assert waiting.result() < again.result()


def test_a_large_check_is_made_in_another_process_with_the_same_result(monkeypatch):
    monkeypatch.setattr(output_types._JsonSchema, "check", lambda *_: pytest.fail("checked in this process"))
    assert extract_json(json.dumps(DRUGS[:300]), ONE_OF).value == DRUGS[:300]
    with pytest.raises(InvalidOutputError, match="300: should satisfy oneOf") as caught:
        extract_json(json.dumps([*DRUGS[:300], "Jane Roe"]), ONE_OF)
    assert "Jane Roe" in caught.value.feedback
    assert "Jane Roe" not in str(caught.value)


def test_a_huge_answer_with_errors_in_every_alternative_is_refused():
    schema = {"anyOf": [{"type": "array", "items": {"enum": DRUGS}}, {"type": "null"}]}
    assert len(extract_json(json.dumps(DRUGS * 10), schema).value) == 30_000
    with pytest.raises(InvalidOutputError, match="should satisfy the schema"):
        extract_json(json.dumps(["no such drug"] * 30_000), schema)


def test_a_type_takes_values_up_to_the_stated_limit():
    assert len(extract_json(json.dumps([1] * 250_000), list[int]).value) == 250_000
    with pytest.raises(InvalidOutputError, match="more than 250,000 commas"):
        extract_json(json.dumps([1] * 250_001), list[int])


def test_a_short_answer_under_a_large_schema_leaves_the_event_loop():
    assert output_types.output_type({"type": "array"}).is_quick(500)
    assert not output_types.output_type(ONE_OF).is_quick(500)


def test_schemas_are_slow_to_encode_by_their_size():
    def asking(**parts):
        return ChatRequest((Message("user", "hi"),), **parts)

    assert not is_slow_to_encode(asking(tools=(ToolSpec("a", "", {"type": "object"}),) * 40))
    assert is_slow_to_encode(asking(tools=(ToolSpec("a", "", ONE_OF),)))
    assert is_slow_to_encode(asking(output=OutputSpec("a", ONE_OF)))


def test_one_process_gives_each_thread_its_own_result_or_error(processes):
    child = processes.run(os.getpid)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: processes.run(str, n), range(40))) == list(map(str, range(40)))
    with pytest.raises(ValueError, match="invalid literal"):
        processes.run(int, "x")
    assert processes.run(os.write, 1, b"noise") == 5
    assert processes.run(os.getpid) == child != os.getpid()
    processes.close()
    assert not psutil.pid_exists(child)


def test_a_process_that_dies_is_an_error_and_is_replaced(processes):
    with pytest.raises(ChildProcessError, match="ended with 3"):
        processes.run(os._exit, 3)
    assert processes.run(abs, -1) == 1


@needs_fork
def test_an_interrupted_calls_result_never_reaches_the_next(processes):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            processes.run(os.kill, os.getpid(), signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert processes.run(abs, -2) == 2


@needs_fork
def test_a_fork_starts_a_process_of_its_own(processes):
    first = processes.run(os.getpid)
    assert in_a_fork(lambda: processes.run(os.getppid) == os.getpid())
    assert processes.run(os.getpid) == first


def test_a_frozen_application_does_the_work_itself(processes, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/ward/ward-app")
    assert processes.run(os.getpid) == os.getpid()


def test_the_collector_is_left_as_it_was_found():
    class Dose(BaseModel):
        mg: int

    with pytest.raises(InvalidOutputError):
        extract_json('{"mg": "some"}', Dose)
    assert gc.isenabled()
    gc.disable()
    try:
        extract_json('{"mg": 5}', Dose)
        assert not gc.isenabled()
    finally:
        gc.enable()


@needs_fork
def test_a_fork_during_a_pause_collects_again():
    with collector_paused():
        assert not gc.isenabled()
        assert in_a_fork(gc.isenabled)
