"""Reservations and budgets in SQLite, each function inside a transaction. reservations.lua is its twin."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from sqlite3 import Connection

from msgspec import Struct, json

from registry.core.ledger import Mark
from registry.stores.contract import (
    ALERT_PERCENTS,
    BudgetAlert,
    Denial,
    Reservation,
    Settlement,
    Spend,
    Step,
    StepResult,
)
from registry.stores.rules import (
    LATE_SETTLEMENT_SECONDS,
    LEASE_SECONDS,
    MARK_SECONDS,
    MAX_AMOUNT,
    SWEEP_SIZE,
    alert_threshold,
    with_expired_as_spent,
)
from registry.stores.sqlite import rate_limits

_ADD_SPEND = """INSERT INTO spend VALUES (?, ?, ?, ?) ON CONFLICT (month, scope)
    DO UPDATE SET spent = spent + excluded.spent, reserved = reserved + excluded.reserved"""
_SET_SPEND = """INSERT INTO spend VALUES (?, ?, ?, ?) ON CONFLICT (month, scope)
    DO UPDATE SET spent = excluded.spent, reserved = excluded.reserved"""
_REMOVE_CLAIM = "DELETE FROM claims WHERE due = ? AND id = ?"


class _Hold(Struct, gc=False):
    """The money that a reservation has taken, for whichever process finds it expired."""

    month: str
    nanos: int
    scopes: tuple[str, ...]
    holder: str = ""

    @classmethod
    def of(cls, reservation: Reservation) -> _Hold:
        return cls(
            reservation.month, min(reservation.nanos, MAX_AMOUNT), tuple(reservation.caps), reservation.holder
        )


_decode_hold = json.Decoder(_Hold).decode


class _Books(dict[tuple[str, str], tuple[int, int]]):
    """What each month's scopes have spent and reserved. A transaction reads and writes each row once."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self._changed: set[tuple[str, str]] = set()

    def __missing__(self, key: tuple[str, str]) -> tuple[int, int]:
        query = "SELECT spent, reserved FROM spend WHERE month = ? AND scope = ?"
        return self.setdefault(key, self.db.execute(query, key).fetchone() or (0, 0))

    def change(self, hold: _Hold, *, spent: int, held: int) -> None:
        """`held` is 1 to take the hold, -1 to release it, and 0 to leave it."""
        for scope in hold.scopes if spent or hold.nanos else ():
            was_spent, was_reserved = self[key := (hold.month, scope)]
            self[key] = was_spent + spent, was_reserved + held * hold.nanos
            self._changed.add(key)

    def save(self) -> None:
        self.db.executemany(_SET_SPEND, [(*key, *self[key]) for key in self._changed])


def check(db: Connection, reservation: Reservation) -> Denial | None:
    books = _Books(db)
    _sweep(books, reservation.at)
    books.save()
    return _longest(_denials(books, reservation))


def apply(db: Connection, steps: Sequence[Step]) -> list[StepResult]:
    books = _Books(db)
    if first := next((step for step in steps if isinstance(step, Reservation)), None):
        _sweep(books, first.at)
    results = [
        _admit(books, step) if isinstance(step, Reservation) else _settle(books, step) for step in steps
    ]
    books.save()
    return results


def renew(db: Connection, holder: str, slots: Sequence[Reservation], now: float) -> None:
    db.execute("REPLACE INTO holders VALUES (?, ?)", (holder, now + LEASE_SECONDS))
    for each in slots:
        claim = each.expires_at, each.expires_at + LATE_SETTLEMENT_SECONDS, each.id
        if db.execute("SELECT 1 FROM claims WHERE due IN (?, ?) AND id = ?", claim).fetchone():
            rate_limits.lease_slots(db, each, now)


def is_repeat(db: Connection, mark: Mark | None) -> bool:
    """True if this was the writer's last write. Otherwise it now is."""
    if mark is None:
        return False
    if db.execute("SELECT 1 FROM writers WHERE name = ? AND number = ?", mark).fetchone():
        return True
    db.execute("DELETE FROM writers WHERE until < ?", (now := time.time(),))
    db.execute("REPLACE INTO writers VALUES (?, ?, ?)", (*mark, now + MARK_SECONDS))
    return False


def add_spend(db: Connection, month: str, nanos_by_scope: Mapping[str, int], mark: Mark | None) -> None:
    if is_repeat(db, mark):
        return
    db.executemany(_ADD_SPEND, [(month, scope, min(n, MAX_AMOUNT), 0) for scope, n in nanos_by_scope.items()])


def spend(db: Connection, month: str, now: float, scopes: Sequence[str]) -> dict[str, Spend]:
    books = _Books(db)
    found = {scope: Spend(*books[month, scope]) for scope in scopes}
    expired = db.execute("SELECT hold FROM claims WHERE due <= ? AND NOT expired", (now,))
    holds = [_decode_hold(encoded) for (encoded,) in expired]
    return with_expired_as_spent(found, [(hold.nanos, hold.scopes) for hold in holds if hold.month == month])


def _admit(books: _Books, reservation: Reservation) -> StepResult:
    if not (denials := _denials(books, reservation)):
        _take(books, reservation)
        return None, []
    alerts: list[BudgetAlert] = []
    for denial in denials:
        if denial.cause == "budget" and denial.retry_after is None and denial.left_nanos is None:
            spent, cap = books[reservation.month, denial.scope][0], reservation.caps[denial.scope]
            if spent >= alert_threshold(cap, ALERT_PERCENTS[0]):
                alerts += _new_alerts(books.db, reservation.month, denial.scope, ALERT_PERCENTS, spent, cap)
    return _longest(denials), alerts


def _denials(books: _Books, reservation: Reservation) -> list[Denial]:
    denials: list[Denial] = []
    for scope, cap in reservation.caps.items() if reservation.nanos else ():
        spent, reserved = books[reservation.month, scope]
        if spent + reservation.nanos > cap:
            can_shrink = reservation.least_nanos is not None and spent + reservation.least_nanos <= cap
            denials.append(Denial("budget", scope, None, cap - spent if can_shrink else None))
        elif spent + reserved + reservation.nanos > cap:
            denials.append(Denial("budget", scope, 0.0))
    for limit in reservation.limits:
        if denial := rate_limits.denial(books.db, limit, reservation):
            denials.append(denial)
    return denials


def _longest(denials: list[Denial]) -> Denial | None:
    return max(denials, key=lambda each: inf if each.retry_after is None else each.retry_after, default=None)


def _take(books: _Books, reservation: Reservation) -> None:
    hold = _Hold.of(reservation)
    row = (reservation.expires_at, reservation.id, json.encode(hold))
    if books.db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, 0, ?)", row).rowcount:
        books.change(hold, spent=0, held=1)
        if reservation.limits:
            rate_limits.take(books.db, reservation)


def _settle(books: _Books, settlement: Settlement) -> StepResult:
    db, reservation = books.db, settlement.reservation
    hold, nanos = _Hold.of(reservation), min(settlement.nanos, MAX_AMOUNT)
    if db.execute(_REMOVE_CLAIM, (reservation.expires_at, reservation.id)).rowcount:
        books.change(hold, spent=nanos, held=-1)
    elif db.execute(
        _REMOVE_CLAIM, (reservation.expires_at + LATE_SETTLEMENT_SECONDS, reservation.id)
    ).rowcount:
        books.change(hold, spent=nanos - hold.nanos, held=0)
    else:
        return None, []
    rate_limits.settle(db, reservation, settlement.tokens)
    alerts: list[BudgetAlert] = []
    for scope, cap in reservation.caps.items():
        spent = books[reservation.month, scope][0]
        if spent and spent >= alert_threshold(cap, ALERT_PERCENTS[0]):
            reached = [percent for percent in ALERT_PERCENTS if spent >= alert_threshold(cap, percent)]
            alerts += _new_alerts(db, reservation.month, scope, reached, spent, cap)
    return None, alerts


def _sweep(books: _Books, now: float) -> None:
    """A reservation falls due twice: to become spent, and then to be forgotten."""
    db = books.db
    overdue = db.execute("SELECT * FROM claims WHERE due <= ? LIMIT ?", (now, SWEEP_SIZE)).fetchall()
    if dead := {name for (name,) in db.execute("SELECT name FROM holders WHERE until <= ?", (now,))}:
        db.execute("DELETE FROM holders WHERE until <= ?", (now,))
        open_claims = db.execute("SELECT * FROM claims WHERE due > ? AND NOT expired", (now,))
        overdue += [claim for claim in open_claims if _decode_hold(claim[-1]).holder in dead]
    for due, claim_id, expired, encoded in overdue:
        db.execute(_REMOVE_CLAIM, (due, claim_id))
        if not expired:
            hold = _decode_hold(encoded)
            books.change(hold, spent=hold.nanos, held=-1)
            db.execute(
                "INSERT INTO claims VALUES (?, ?, 1, ?)", (due + LATE_SETTLEMENT_SECONDS, claim_id, encoded)
            )


def _new_alerts(
    db: Connection, month: str, scope: str, percents: Iterable[int], spent: int, cap: int
) -> list[BudgetAlert]:
    mark = "INSERT OR IGNORE INTO alerts VALUES (?, ?, ?, ?)"
    return [
        BudgetAlert(scope, month, percent, spent, cap)
        for percent in percents
        if db.execute(mark, (month, scope, str(cap), percent)).rowcount
    ]
