"""What is particular to a SQLite file."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from registry.core.errors import StoreError
from registry.core.ledger import Tally
from registry.core.limits import RateLimit
from registry.stores.contract import Denial, Spend, StoredDocument
from tests.stores.samples import (
    AMPLE,
    MONTH,
    NOW,
    admitted,
    attempt,
    call,
    denial,
    moment,
    reservation,
    settle,
    total,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file semantics")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_a_file_of_the_first_format_opens_whole(opened, path):
    run_sql(path, Path(__file__).with_name("state_v1.sql").read_text(encoding="utf-8"))
    store, limit = opened(path, "clinic"), RateLimit("gpu", 1, 100, 1)
    assert total(store) == Spend(85, 10)
    assert denial(store, 0, AMPLE, limit) == Denial("rate_limit", "gpu", 60)
    assert denial(store, 0, AMPLE, RateLimit("gpu", concurrent_calls=1)) is None  # Nobody renews its slots.
    assert settle(store, reservation(10, 100, limit, id="open", tokens=40), 3, 0) == []
    settle(store, reservation(5, 100, id="expired", at=NOW - 100), 1, 0)
    assert total(store) == Spend(84, 0)
    assert store.share_cooldowns({}, NOW) == {"http://gpu": NOW + 9}
    assert store.read_document("run") == StoredDocument(1, b"{}")
    record = call(attempt("large", 7, error_kind="server"), attempt(), user_id="ann", fallback_cause="server")
    assert store.find_calls("request", 5) == [replace(record, tier="layer1", requested_tier="layer1")]
    month = store.month_totals(int(moment("2026-06-01T00:00Z")), int(moment("2026-07-01T00:00Z")))
    assert month.by_user["ann"] == month.timeline[NOW] == Tally(1, 0, 1, 200, 40, cost_nanos=1007)
    assert month.by_model["large"] == Tally(1, 1, 0, 100, 20, cost_nanos=7)
    assert month.answered_chats == Tally(1, 0, 1, 100, 20, cost_nanos=1007)
    assert month.fallbacks_by_cause == {"server": 1}
    assert list(month.latencies_ms) == [pytest.approx(100, rel=0.01)]
    with pytest.raises(StoreError, match="belongs to the application 'clinic', not 'shop'"):
        total(opened(path, "shop"))


def test_a_newer_format_is_refused(opened, path):
    total(opened(path))
    run_sql(path, "INSERT INTO modelreg_migrations SELECT count(*) + 1, 'later' FROM modelreg_migrations")
    with pytest.raises(StoreError, match="Upgrade modelreg"):
        total(opened(path))


def test_a_file_that_is_not_ours_is_refused_and_left_as_it_was(opened, path):
    run_sql(path, "CREATE TABLE patients (name)")
    foreign = path.read_bytes()
    for content, reason in (foreign, "another program's database"), (b"notes\n" * 500, "not a database"):
        path.write_bytes(content)
        with pytest.raises(StoreError, match=reason):
            total(opened(path))
        assert path.read_bytes() == content


def test_damaged_pages_are_a_store_error(opened, path):
    store = opened(path)
    admitted(store, 5)
    store.close()
    content = path.read_bytes()
    path.write_bytes(content[:8192].ljust(len(content), b"\xff"))
    with pytest.raises(StoreError, match="malformed"):
        admitted(store, 5)


def test_a_folder_that_cannot_be_made_is_a_store_error(opened, path):
    path.touch()
    with pytest.raises(StoreError, match=r"inner\.db"):
        total(opened(path / "inner.db"))


@posix_only
def test_a_deleted_file_never_becomes_a_fresh_budget_but_can_be_restored(opened, path):
    store = opened(path)
    store.add_spend(MONTH, {"total": 90})
    store.close()
    backup = path.read_bytes()
    total(store)
    path.unlink()
    for operation in total, admitted, lambda store: store.recent_calls(1), total:
        with pytest.raises(StoreError, match="deleted"):
            operation(store)
    path.write_bytes(backup)
    assert total(store) == Spend(90, 0)


def with_a_long_log(opened, path):
    """Gives two running stores, and a backup in which 90 is spent."""
    first = opened(path)
    first.add_spend(MONTH, {"total": 90})
    first.close()
    backup, second = path.read_bytes(), opened(path)
    for number in range(40):
        first.write_document(f"run {number}", os.urandom(5000), 0)
        second.add_spend(MONTH, {"total": 1})
    return first, second, backup


@posix_only
@pytest.mark.parametrize("first_to_look", ["a running store", "a new store", "one that saw the loss"])
@pytest.mark.parametrize("lose", [Path.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
def test_a_backup_is_restored_under_running_stores(opened, path, lose, first_to_look):
    first, second, backup = with_a_long_log(opened, path)
    lose(path)
    if first_to_look == "one that saw the loss":
        with pytest.raises(StoreError, match="Restore it"):
            total(first)
    else:
        path.unlink(missing_ok=True)
    path.write_bytes(backup)
    for store in opened(path) if first_to_look == "a new store" else first, second, first:
        store.add_spend(MONTH, {"total": 1})
    assert (total(second), first.document_keys("")) == (Spend(93, 0), [])
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@posix_only
def test_a_folder_that_is_copied_whole_keeps_its_log(opened, path, tmp_path_factory):
    _running = with_a_long_log(opened, path)
    copy = shutil.copytree(path.parent, tmp_path_factory.mktemp("moved") / "state")
    assert total(opened(copy / path.name)) == Spend(130, 0)


@posix_only
def test_an_emptied_file_is_refused_until_it_is_deleted(opened, path, caplog):
    path.touch()
    store = opened(path)
    store.add_spend(MONTH, {"total": 90})
    assert "is empty, so spend counts from zero" in caplog.text
    store.close()
    path.write_bytes(b"")
    for each in opened(path), store, opened(path):
        with pytest.raises(StoreError, match="emptied"):
            total(each)
    path.unlink()
    assert total(opened(path)) == Spend()


@posix_only
def test_files_and_their_folder_are_private(opened, tmp_path):
    folder = tmp_path / "new"
    admitted(opened(folder / "state.db"))
    modes = {path.name: path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())}
    assert modes == {"new": 0o700} | {f"state.db{end}": 0o600 for end in ("", "-wal", "-shm", "-id")}


def test_neither_a_providers_words_nor_a_deleted_document_stay_on_disk(opened, path):
    store = opened(path)
    store.append_calls([call(attempt(error_kind="server", error="diagnosis"))])
    store.write_document("run", b"diagnosis" * 2000, 0)
    store.delete_documents(["run"])
    store.close()
    assert not any(b"diagnosis" in file.read_bytes() for file in path.parent.iterdir())
