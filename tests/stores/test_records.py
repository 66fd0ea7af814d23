"""Rests, documents and call records, on every backend."""

import subprocess

import pytest
from msgspec.structs import asdict, replace

from registry import create_container
from registry.core.ledger import Attempt, Tally, Usage
from registry.stores.contract import BudgetNote, StoredDocument
from registry.stores.ledger import PRUNE_SIZE
from registry.stores.sqlite.store import MEMORY_CALLS
from registry.testing import ManualClock
from tests.stores.samples import DAY, NOW, attempt, call


def calls_around(store, at):
    return Tally.total(list(store.timeline(int(at) - DAY, int(at) + DAY).values()))


def test_the_later_rest_wins_and_past_ones_are_dropped(store):
    store.share_cooldowns({"a": NOW + 20.123456, "b": NOW + 5}, NOW)
    assert store.share_cooldowns({"a": NOW + 10, "b": NOW + 6}, NOW) == {"a": NOW + 20.123456, "b": NOW + 6}
    assert store.share_cooldowns({}, NOW + 6) == {"a": NOW + 20.123456}


def test_a_document_is_written_only_over_the_revision_that_was_read(store):
    assert store.read_document("run") is None
    assert not store.write_document("run", b"", 1)
    assert store.write_document("run", b"", 0)
    assert store.read_document("run") == StoredDocument(1, b"")
    assert not store.write_document("run", b"late", 0)
    assert store.write_document("run", bytes(range(256)), 1)
    store.close()
    assert store.read_document("run") == StoredDocument(2, bytes(range(256)))


def test_a_prefix_of_document_keys_is_plain_text(store):
    keys = ["a", "a%", "a*/1", "a*/\U0010ffff", "a*/한", "a_", "A*/1", "b"]
    for key in keys:
        store.write_document(key, b"x", 0)
    assert store.document_keys("") == sorted(keys)
    assert store.document_keys("a*/") == ["a*/1", "a*/한", "a*/\U0010ffff"]
    assert store.document_keys("a%") == ["a%"]
    store.delete_documents(["a%", "absent"])
    assert store.document_keys("a%") == []
    assert store.read_document("a%") is None


def test_a_record_comes_back_whole_but_for_the_providers_words(store):
    usage = Usage(9, 8, 3, 2, 1, True, 4, "flex", 7)
    failed = Attempt("a", "r", 1.5, "server", "the prompt", "p", "http://s", NOW, usage, None, ("top_k",))
    failed = replace(failed, local=False, masked=True, audited=True, ending="cut")
    record = call(
        failed,
        attempt(),
        user_id="김\0'\"",
        allowance="team",
        requested_model="a",
        fallback_cause="server",
        error_kind="cancelled",
        passed_over=(("c", "budget"),),
        tier="vision",
        group=("canary", "a b"),
        counts=(("hedges", 2),),
        team="ward",
        labels={"purpose": "triage"},
        priority="background",
        waited_ms=2.5,
        refused_by=(("c", "key:team"),),
        requested_tier="vision",
    )
    assert all(asdict(record).values()), "a new field needs a value here, and a place in the stored format"
    store.append_calls([record])
    assert store.find_calls("request", 5) == [
        replace(record, attempts=(replace(failed, error=None), attempt()))
    ]


def test_a_request_id_finds_each_of_its_calls_and_no_other(store):
    for second in range(520):
        store.append_calls([call(request_id="twice" if second in (0, 519) else "other", at=NOW + second)])
    # These two have the same CRC-32.
    store.append_calls([call(request_id="plumless"), call(request_id="buckeroo")])
    assert [record.started_at for record in store.find_calls("twice", 5)] == [NOW + 519, NOW]
    assert [record.request_id for record in store.find_calls("plumless", 5)] == ["plumless"]
    assert len(store.find_calls("other", 600)) == 518
    assert store.find_calls("", 5) == []


def test_recent_calls_come_newest_first_across_batches(store):
    assert store.recent_calls(3) == []
    store.append_calls([])
    store.append_calls([call(at=NOW + second) for second in range(1002)])
    assert [record.started_at - NOW for record in store.recent_calls(3)] == [1001, 1000, 999]


def test_one_odd_record_does_not_lose_its_batch(store):
    store.append_calls([call(), call(request_id="\ud800", user_id="\udfff")])
    store.append_calls([call(), call(attempt(usage=Usage(10**30)), latency_ms=0.0)])
    store.append_calls([call(attempt(cost=2**63))])
    assert calls_around(store, NOW).calls == 5
    assert [record.user_id for record in store.find_calls("\ud800", 5)] == ["\\udfff"]


def test_totals_are_exact_beyond_what_a_float_holds(store):
    for _ in range(21):
        store.append_calls([call(attempt(cost=10**15 - 1))])
    assert calls_around(store, NOW).cost_nanos == 21 * (10**15 - 1)


def test_old_calls_are_pruned_in_steps_but_not_by_a_clock_that_jumped(store):
    for _ in range(PRUNE_SIZE + 2):
        store.append_calls([call(request_id="old")])
    for days, left in (365, PRUNE_SIZE + 2), (90, PRUNE_SIZE + 2), (91, PRUNE_SIZE + 2), (92, 2), (92, 0):
        store.append_calls([call(at=NOW + days * DAY)])
        assert len(store.find_calls("old", 100)) == left
    assert calls_around(store, NOW).calls == PRUNE_SIZE + 2


def test_memory_keeps_only_the_latest_calls(opened):
    store = opened("memory")
    store.append_calls([call()] * (MEMORY_CALLS + 2000))
    assert len(store.recent_calls(2 * MEMORY_CALLS)) == MEMORY_CALLS
    assert calls_around(store, NOW).calls == MEMORY_CALLS + 2000


@pytest.mark.parametrize("then", ["a call", "a command"])
def test_an_expired_answer_is_erased_from_the_file_though_no_other_is_cached(opened, then):
    store, many = opened("state.db"), {b"%d" % n: b"a private answer" for n in range(1200)}
    store.cache.write(many, NOW, 60, 2**30)
    store.cache.write({b"kept": b"a lasting answer"}, NOW, 3600, 2**30)
    if then == "a call":
        store.append_calls([call(at=NOW + 61)])
    else:
        create_container(settings={"state": "state.db"}, clock=ManualClock(NOW + 61)).release()
    stored = subprocess.check_output("cat state.db*", shell=True)  # Reading it here would drop its locks.
    assert b"a private answer" not in stored and b"a lasting answer" in stored


def test_all_of_many_budget_notes_are_read(store):
    notes = {f"monthly:user:{n}": BudgetNote(n, NOW) for n in range(4500)}
    store.note_budgets("2026-06/users", notes)
    assert store.budget_notes("2026-06/users", None) == notes
    assert store.budget_notes("2026-06/users", ["monthly:user:7", "none"]) == {
        "monthly:user:7": BudgetNote(7, NOW)
    }
