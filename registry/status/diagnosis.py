"""Judges one model on one server: by the guards, its latest calls and its latest health check."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from math import inf

from msgspec import structs

from registry.core.refusal import Refusal
from registry.health.outcomes import Outcome
from registry.status.report import Finding
from registry.status.words import in_words
from registry.upstream.probe import ServerCheck

IN_A_ROW = 3
"""Consecutive failures before a model counts as failing."""
RECENT_SECONDS = 300
"""How long a failure or a refusal counts as current, if no call follows it."""

_UNREACHED = ("connection", "timeout")
_LASTING = ("authentication", "quota")
"""These don't pass by themselves, and a list of models seldom shows them."""
_OUTAGES = (*_UNREACHED, *_LASTING, "cut", "server", "model_not_found")
_OF_THE_SERVER = (*_OUTAGES, "rate_limit")
"""Any other kind can be one caller's doing. It takes several to be told, and never makes a model down."""


@dataclass(frozen=True, slots=True)
class Evidence:
    """All that is known of one model on one server. Times are seconds since the epoch."""

    now: float
    refusal: Refusal | None
    breaker_closed: bool
    outcomes: Sequence[Outcome]
    answered_at: float
    check: ServerCheck | None
    listed: bool | None
    """Whether the check found the model; `None` where the server's list does not tell."""
    recovery_seconds: float


def diagnose(known: Evidence) -> Finding:
    outcomes = known.outcomes
    answered_at = max([known.answered_at, *(at for at, kind in outcomes if not kind)])
    failures = list(takewhile(lambda each: each[1] and each[0] >= answered_at, reversed(outcomes)))
    check = known.check
    if check and check.error and check.error.error_kind in _UNREACHED and answered_at < check.at:
        cause = check.error.error_kind
        return Finding("down", f"its server does not answer: {in_words(cause)}", str(check.error), cause)
    of_calls = _of_failures(failures, known) if failures else None
    if refusal := known.refusal:
        after = f"; {of_calls.problem}" if of_calls else ""
        cause = "health_check" if refusal.cause == "breaker" and known.breaker_closed else refusal.cause
        return Finding("down", in_words(cause) + after, refusal.reason, cause)
    return of_calls or _of_check(known, answered_at) or _of_history(known, answered_at)


def _of_failures(failures: Sequence[Outcome], known: Evidence) -> Finding | None:
    """`failures` are those since the last answer, latest first."""
    count, last_at = len(failures), failures[0][0]
    kinds = Counter([kind or "" for _, kind in failures])
    kind, check, age = kinds.most_common(1)[0][0], known.check, known.now - last_at
    if count < IN_A_ROW and kind not in _OF_THE_SERVER:
        return None
    is_back = kind == "connection" or (kind == "model_not_found" and known.listed)
    if is_back and check and not check.error and check.at > last_at:
        return None
    calls = "call" if count == 1 else f"{count} calls"
    finding = Finding("degraded", f"its last {calls} got no answer: {in_words(kind)}", cause=kind)
    if age > RECENT_SECONDS and kind not in _LASTING and not (check and check.error):
        return structs.replace(finding, health="unchecked", problem=f"not called since {finding.problem}")
    if count < IN_A_ROW:
        return finding
    health = "down" if kind in _OUTAGES else "degraded"
    return structs.replace(finding, health=health, failing=True, on_trial=age > known.recovery_seconds)


def _of_check(known: Evidence, answered_at: float) -> Finding | None:
    """Some servers answer calls, yet give no list of models or leave this one out of it."""
    if (check := known.check) is None or answered_at > check.same_since:
        return None
    if error := check.error:
        problem = f"its health check failed: {in_words(error.error_kind)}"
        return Finding("degraded", problem, str(error), error.error_kind)
    if known.listed is False:
        return Finding("degraded", "its server does not list this model", cause="model_not_found")
    return None


def _of_history(known: Evidence, answered_at: float) -> Finding:
    recent = [kind for at, kind in known.outcomes if known.now - at <= RECENT_SECONDS]
    faults = [kind for kind in recent if kind and kind in _OF_THE_SERVER]
    # One outage that has ended is one run of failures, however long it was.
    runs = sum(failed for failed, _ in groupby(recent, lambda kind: kind in _OF_THE_SERVER))
    if runs >= IN_A_ROW:
        kind = Counter(faults).most_common(1)[0][0]
        problem = f"{len(faults)} of its last {len(recent)} calls got no answer: {in_words(kind)}"
        return Finding("degraded", problem, cause=kind)
    return Finding("healthy" if known.check or answered_at > -inf else "unchecked")


def of_pool(findings: Sequence[Finding]) -> Finding:
    """A model is as well as its servers, and down only if all of them are."""
    ranked = sorted(
        findings, key=lambda each: ("down", "degraded", "healthy", "unchecked").index(each.health)
    )
    worst, troubled = ranked[0], [each for each in ranked if each.in_trouble]
    if len(findings) == 1 or not troubled:
        return worst
    return structs.replace(
        worst,
        health="down" if ranked[-1].health == "down" else "degraded",
        problem=f"on {len(troubled)} of {len(findings)} servers, {worst.problem}",
        failing=all(each.failing or each.health == "down" for each in findings),
        on_trial=any(each.on_trial for each in findings),
    )
