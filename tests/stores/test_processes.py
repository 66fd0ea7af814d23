"""Real processes that race for one store, die in it, and fork with it open."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from registry.core.limits import RateLimit
from registry.stores.contract import Spend
from registry.stores.factory import open_store
from tests.stores.samples import (
    AMPLE,
    DAY,
    MONTH,
    NOW,
    SCOPES,
    admit,
    admitted,
    call,
    reservation,
    settle,
    total,
)

spawning = multiprocessing.get_context("spawn")


def run_together(work, state, processes=4):
    barrier, results = spawning.Barrier(processes), spawning.Queue()
    workers = [spawning.Process(target=race, args=(work, state, barrier, results)) for _ in range(processes)]
    for worker in workers:
        worker.start()
    outcomes = [results.get(timeout=120) for _ in workers]
    for worker in workers:
        worker.join()
    return outcomes


def race(work, state, barrier, results):
    store = open_store(state, "racer", None, 90)
    barrier.wait()
    try:
        with ThreadPoolExecutor(8) as pool:
            results.put(list(pool.map(work, [store] * 8)))
    except Exception as error:
        results.put([repr(error)])


def take_all_there_is(store):
    billed, alerts = 0, []
    while True:
        each = reservation(10, 2100)
        denied, heard = admit(store, each)
        alerts += heard
        if denied is None:
            billed += 7
            alerts += settle(store, each, 7, 0)
        elif denied.retry_after is None:
            break
    requests = sum(admit(store, reservation(0, AMPLE, RateLimit("gpu", 50)))[0] is None for _ in range(5))
    store.append_calls([call()])
    return billed, [alert.percent for alert in alerts], requests, store.write_document("lease", b"", 0)


def test_processes_that_race_for_a_new_store_share_it_exactly(shared_state, opened):
    outcomes = [outcome for process in run_together(take_all_there_is, shared_state) for outcome in process]
    assert [outcome for outcome in outcomes if isinstance(outcome, str)] == []
    billed, alerts, requests, leases = zip(*outcomes, strict=True)
    store = opened(shared_state, "racer")
    assert sum(billed) == 2093
    assert total(store) == Spend(2093, 0)
    assert sorted(percent for heard in alerts for percent in heard) == [80, 100]
    assert (sum(requests), sum(leases), len(store.recent_calls(100))) == (50, 1, 32)


def work_for_ever(state, busy):
    store = open_store(state, None, None, 90)
    while True:
        settle(store, admitted(store, 1000, caps={"total": AMPLE, "model:a": AMPLE}), 1, 0)
        store.append_calls([call()] * 10)
        busy.release()


def test_a_killed_process_leaves_each_operation_whole_or_undone(shared_state, opened):
    store = opened(shared_state)
    signals = [spawning.Semaphore(0) for _ in range(3)]
    workers = [spawning.Process(target=work_for_ever, args=(shared_state, busy)) for busy in signals]
    try:
        for worker in workers:
            worker.start()
        for worker, busy in zip(workers, signals, strict=True):
            assert all(busy.acquire(timeout=60) for _ in range(5))
            worker.kill()
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    spend = store.spend(MONTH, NOW, SCOPES)
    assert spend["total"] == spend["model:a"]
    assert spend["total"].spent_nanos >= 15
    assert spend["total"].reserved_nanos in (0, 1000, 2000, 3000)
    assert total(store, NOW + 30) == Spend(spend["total"].spent_nanos + spend["total"].reserved_nanos, 0)
    (slot,) = store.timeline(int(NOW), int(NOW) + DAY).values()
    assert slot.calls == len(store.recent_calls(10**6))


def spend_one_by_one(store, times):
    for _ in range(times):
        settle(store, admitted(store, 5), 1, 0)


def outlive_the_parents_connection(store, started, closed):
    spend_one_by_one(store, 5)
    started.release()
    closed.wait()
    spend_one_by_one(store, 5)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork()")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forking_while_a_thread_writes_loses_nothing(shared_state, opened):
    forking, store, done = multiprocessing.get_context("fork"), opened(shared_state), threading.Event()
    started, closed = forking.Semaphore(0), forking.Event()
    arguments = store, started, closed
    children = [forking.Process(target=outlive_the_parents_connection, args=arguments) for _ in range(4)]

    def keep_writing():
        written = 0
        while not done.is_set():
            spend_one_by_one(store, 1)
            written += 1
        return written

    spend_one_by_one(store, 1)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(keep_writing)
        for child in children:
            child.start()
        done.set()
    all_started = all(started.acquire(timeout=30) for _ in children)
    store.close()
    closed.set()
    for child in children:
        child.join(30)
        child.kill()
    assert all_started
    assert total(store) == Spend(1 + writing.result() + 40, 0)
