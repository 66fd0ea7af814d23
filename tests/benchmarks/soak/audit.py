"""Compares the ledger, call by call, with what the callers saw and what the stub served."""

import json
from collections import Counter, defaultdict
from decimal import Decimal

from registry.core.limits import TOTAL_SCOPE
from registry.core.money import to_nanos
from tests.benchmarks.soak.load import PRICE


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def mismatches(records, outcomes, requests):
    recorded, served = defaultdict(list), defaultdict(list)
    for record in records:
        recorded[record.request_id].append(record)
    for request_id, model, usage, _ in requests:
        served[request_id].append((model, usage))
    for request_id, outcome in outcomes:
        if problem := _mismatch(outcome, recorded[request_id], served[request_id]):
            yield f"{request_id} ({outcome}): {problem}: {recorded[request_id]}, served {served[request_id]}"


def _mismatch(outcome, records, served):
    attempts = [attempt for record in records for attempt in record.attempts]
    endings = {record.error_kind for record in records}
    if outcome == "answered" and endings != {None}:
        return "not recorded as answered"
    if outcome == "failed" and not endings - {None, "cancelled"}:
        return "not recorded as failed"
    if len(served) > len(attempts) + sum(not usage for _, usage in served):  # A dropped one may be resent.
        return "more requests than attempts"
    whole = Counter((model, *usage) for model, usage in served if usage)
    answers = [attempt for attempt in attempts if attempt.error_kind is None]
    if Counter((a.model_id, a.usage.input_tokens, a.usage.output_tokens) for a in answers) - whole:
        return "an answer's tokens were never served"
    owed = sum(_nanos(model, *usage) for model, usage in served if usage)
    charged = sum(record.cost_nanos for record in records)
    if not any(attempt.usage.estimated for attempt in attempts):
        return None if charged == owed else f"charged {charged} for {owed}"
    # What was never read can only be estimated, and only a budget promises an estimate from above.
    budgeted = all(record.allowance or record.user_id for record in records)
    return f"charged {charged} under a budget for {owed}" if budgeted and charged < owed else None


def _nanos(model, input_tokens, output_tokens):
    return 0 if model == "free" else 1000 * (input_tokens * PRICE["input"] + output_tokens * PRICE["output"])


def most_spent(records, spender):
    """The most dollars that one `spender(record)` spent."""
    nanos = Counter()
    for record in records:
        nanos[spender(record)] += record.cost_nanos
    return Decimal(max(spent for name, spent in nanos.items() if name)) / 10**9


def features_used(records):
    used = Counter(name for record in records for name, count in record.counts if count)
    used["canary"] = sum(record.group is not None and record.group[0] == "canary" for record in records)
    return used


def totals_agree(records, report, spend):
    cost = sum(record.cost_nanos for record in records)
    return (
        (report.total.calls, to_nanos(report.total.cost)) == (len(records), cost)
        and spend[TOTAL_SCOPE].spent_nanos == cost
        and not any(scope.reserved_nanos for scope in spend.values())
    )
