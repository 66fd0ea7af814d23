"""Budgets and rate limits in SQLite, each inside a transaction. reservations.lua is its twin."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import inf
from sqlite3 import Connection

from msgspec import Struct, json

from registry.core.limits import RateLimit
from registry.stores.contract import ALERT_PERCENTS, BudgetAlert, Denial, Reservation, Spend
from registry.stores.rules import (
    LATE_SETTLEMENT_SECONDS,
    MAX_AMOUNT,
    SWEEP_SIZE,
    WINDOW_SECONDS,
    alert_threshold,
    with_expired_as_spent,
)

_ADD_SPEND = """INSERT INTO spend VALUES (?, ?, ?, ?) ON CONFLICT (month, scope)
    DO UPDATE SET spent = spent + excluded.spent, reserved = reserved + excluded.reserved"""
_ADD_IN_FLIGHT = """INSERT INTO in_flight VALUES (?, ?) ON CONFLICT (scope)
    DO UPDATE SET calls = calls + excluded.calls"""
_ADD_REQUEST = """INSERT INTO rate_windows VALUES (?, ?, ?, 1, ?) ON CONFLICT (scope, second) DO UPDATE
    SET latest = max(latest, excluded.latest), requests = requests + 1, tokens = tokens + excluded.tokens"""
_WINDOW = "FROM rate_windows WHERE scope = ? AND second >= ? AND latest > ?"


class _Hold(Struct):
    """What a reservation has taken, for whichever process finds it expired."""

    month: str
    nanos: int
    scopes: list[str]
    places: list[str]

    @classmethod
    def of(cls, reservation: Reservation) -> _Hold:
        places = [limit.scope for limit in reservation.limits if limit.concurrent_calls is not None]
        return cls(reservation.month, min(reservation.nanos, MAX_AMOUNT), list(reservation.caps), places)

    def change(self, db: Connection, *, spent: int, held: int) -> None:
        """`held` is 1 to take the hold, -1 to release it, and 0 to leave it."""
        if spent or self.nanos:
            for scope in self.scopes:
                db.execute(_ADD_SPEND, (self.month, scope, spent, held * self.nanos))
        for scope in self.places:
            db.execute(_ADD_IN_FLIGHT, (scope, held))


_decode_hold = json.Decoder(_Hold).decode


def check(db: Connection, reservation: Reservation) -> Denial | None:
    _sweep(db, reservation.at)
    return _longest(_denials(db, reservation))


def admit(db: Connection, reservation: Reservation) -> tuple[Denial | None, list[BudgetAlert]]:
    _sweep(db, reservation.at)
    if not (denials := _denials(db, reservation)):
        _take(db, reservation)
    alerts: list[BudgetAlert] = []
    for denial in denials:
        if denial.cause == "budget" and denial.retry_after is None:
            spent, cap = (
                _spend_of(db, reservation.month, denial.scope)[0],
                reservation.caps[denial.scope] or 0,
            )
            if spent >= alert_threshold(cap, ALERT_PERCENTS[0]):
                alerts += _new_alerts(db, reservation.month, denial.scope, ALERT_PERCENTS, spent, cap)
    return _longest(denials), alerts


def _denials(db: Connection, reservation: Reservation) -> list[Denial]:
    denials: list[Denial] = []
    for scope, cap in reservation.caps.items():
        if cap is None or not reservation.nanos:
            continue
        spent, reserved = _spend_of(db, reservation.month, scope)
        if spent + reservation.nanos > cap:
            denials.append(Denial("budget", scope, None))
        elif spent + reserved + reservation.nanos > cap:
            denials.append(Denial("budget", scope, 0.0))
    for limit in reservation.limits:
        if wait := _window_wait(db, limit, reservation):
            denials.append(Denial("rate_limit", limit.scope, None if wait == inf else wait))
        elif _is_full(db, limit):
            denials.append(Denial("rate_limit", limit.scope, 0.0))
    return denials


def _longest(denials: list[Denial]) -> Denial | None:
    return max(denials, key=lambda each: inf if each.retry_after is None else each.retry_after, default=None)


def settle(db: Connection, reservation: Reservation, nanos: int, tokens: int) -> list[BudgetAlert]:
    remove = "DELETE FROM claims WHERE due = ? AND id = ?"
    hold, nanos = _Hold.of(reservation), min(nanos, MAX_AMOUNT)
    if db.execute(remove, (reservation.expires_at, reservation.id)).rowcount:
        hold.change(db, spent=nanos, held=-1)
    elif db.execute(remove, (reservation.expires_at + LATE_SETTLEMENT_SECONDS, reservation.id)).rowcount:
        hold.change(db, spent=nanos - hold.nanos, held=0)
    else:
        return []
    for limit in reservation.limits:
        if limit.tokens_per_minute is not None:
            db.execute(
                "UPDATE rate_windows SET tokens = tokens + ? WHERE scope = ? AND second = ?",
                (min(tokens, MAX_AMOUNT) - reservation.tokens, limit.scope, int(reservation.at)),
            )
    alerts: list[BudgetAlert] = []
    for scope, cap in reservation.caps.items():
        if cap is not None and (spent := _spend_of(db, reservation.month, scope)[0]):
            reached = [percent for percent in ALERT_PERCENTS if spent >= alert_threshold(cap, percent)]
            alerts += _new_alerts(db, reservation.month, scope, reached, spent, cap)
    return alerts


def add_spend(db: Connection, month: str, nanos_by_scope: Mapping[str, int]) -> None:
    db.executemany(_ADD_SPEND, [(month, scope, min(n, MAX_AMOUNT), 0) for scope, n in nanos_by_scope.items()])


def spend(db: Connection, month: str, now: float) -> dict[str, Spend]:
    rows = db.execute("SELECT scope, spent, reserved FROM spend WHERE month = ?", (month,))
    found = {scope: Spend(spent, reserved) for scope, spent, reserved in rows}
    expired = db.execute("SELECT hold FROM claims WHERE due <= ? AND NOT expired", (now,))
    holds = [_decode_hold(encoded) for (encoded,) in expired]
    return with_expired_as_spent(found, [(hold.nanos, hold.scopes) for hold in holds if hold.month == month])


def _sweep(db: Connection, now: float) -> None:
    """A reservation falls due twice: to become spent, and then to be forgotten."""
    overdue = db.execute("SELECT * FROM claims WHERE due <= ? LIMIT ?", (now, SWEEP_SIZE)).fetchall()
    for due, claim_id, expired, encoded in overdue:
        db.execute("DELETE FROM claims WHERE due = ? AND id = ?", (due, claim_id))
        if not expired:
            hold = _decode_hold(encoded)
            hold.change(db, spent=hold.nanos, held=-1)
            db.execute(
                "INSERT INTO claims VALUES (?, ?, 1, ?)", (due + LATE_SETTLEMENT_SECONDS, claim_id, encoded)
            )


def _take(db: Connection, reservation: Reservation) -> None:
    hold = _Hold.of(reservation)
    row = (reservation.expires_at, reservation.id, json.encode(hold))
    if not db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, 0, ?)", row).rowcount:
        return
    hold.change(db, spent=0, held=1)
    second = int(reservation.at)
    for limit in reservation.limits:
        if _has_window(limit):
            tokens = 0 if limit.tokens_per_minute is None else reservation.tokens
            db.execute(_ADD_REQUEST, (limit.scope, second, reservation.at, tokens))
            # One window more is kept, for a call that waited for the lock and so has an earlier time.
            stale = second - 2 * WINDOW_SECONDS
            db.execute("DELETE FROM rate_windows WHERE scope = ? AND second < ?", (limit.scope, stale))


def _spend_of(db: Connection, month: str, scope: str) -> tuple[int, int]:
    query = "SELECT spent, reserved FROM spend WHERE month = ? AND scope = ?"
    return db.execute(query, (month, scope)).fetchone() or (0, 0)


def _new_alerts(
    db: Connection, month: str, scope: str, percents: Iterable[int], spent: int, cap: int
) -> list[BudgetAlert]:
    mark = "INSERT OR IGNORE INTO alerts VALUES (?, ?, ?, ?)"
    return [
        BudgetAlert(scope, month, percent, spent, cap)
        for percent in percents
        if db.execute(mark, (month, scope, str(cap), percent)).rowcount
    ]


def _has_window(limit: RateLimit) -> bool:
    return limit.requests_per_minute is not None or limit.tokens_per_minute is not None


def _window_wait(db: Connection, limit: RateLimit, reservation: Reservation) -> float:
    """A window has one row a second, which leaves it 60 seconds after that row's latest request."""
    if not _has_window(limit):
        return 0
    request_room = inf if limit.requests_per_minute is None else limit.requests_per_minute - 1
    token_room = inf if limit.tokens_per_minute is None else limit.tokens_per_minute - reservation.tokens
    since = reservation.at - WINDOW_SECONDS
    window = (limit.scope, int(since), since)
    requests, tokens = db.execute(f"SELECT total(requests), total(tokens) {_WINDOW}", window).fetchone()
    if requests <= request_room and tokens <= token_room:
        return 0
    seconds = db.execute(f"SELECT latest, requests, tokens {_WINDOW} ORDER BY second", window).fetchall()
    for latest, leaving_requests, leaving_tokens in seconds:
        requests -= leaving_requests
        tokens -= leaving_tokens
        if requests <= request_room and tokens <= token_room:
            return float(latest - since)
    return inf


def _is_full(db: Connection, limit: RateLimit) -> bool:
    if limit.concurrent_calls is None:
        return False
    row = db.execute("SELECT calls FROM in_flight WHERE scope = ?", (limit.scope,)).fetchone()
    return (row[0] if row else 0) >= limit.concurrent_calls
