"""Finds how many calls a server really runs at once, from when it answers them.

A server takes calls in the order in which they came. So when one is known to be running, each earlier one
that has not ended is running too. A call is known to be running for as long before its end as its tokens
would take at the best speed seen. Neither fact depends on how long the answers are.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from heapq import nlargest
from math import inf
from statistics import median_high

from msgspec import Struct

from registry.core.ledger import Usage

_INPUT_TOKENS_AN_OUTPUT_TOKEN = 20
"""Reading a prompt is about this much faster than writing an answer."""
_SURELY_RUNNING = 0.8
_TURNAROUND_SECONDS = 0.005
"""From one answer to the next request. A slot would stand idle for this long."""
_REORDERED_SECONDS = 0.05
"""Calls that are sent closer together than this may arrive in any order."""
_MOMENTS_A_TRIAL = 32
_ROUNDS_BETWEEN_TRIALS, _CALLS_BETWEEN_TRIALS = 30, 100
_GROWTH = 4
_FEW_SLOTS = 3
_LOADING_SECONDS = 0.5
_UNKNOWN = 1024


class TimedCall(Struct, eq=False):
    """One call at the server."""

    sent_at: float
    ended_at: float = inf
    work: float = 0
    """Its tokens, as if all were output. It stays 0 unless the call is answered."""


class SlotSearch:
    """Gives the `limit` of calls to keep in flight, and tries other limits now and then.

    A trial has two rounds. The first has few calls, so that none waits and the best speed shows. The second
    has more calls than slots are known, and counts how many of them run.
    """

    def __init__(self, likely_slots: int | None) -> None:
        """Where no number is likely, all calls go out at first, and it counts how many of them run."""
        self._slots = likely_slots or _UNKNOWN
        self._doubted = self._most_wanted = 0
        self._calls: deque[TimedCall] = deque(maxlen=4096)
        self._seconds_a_token: deque[float] = deque(maxlen=1024)
        # Two answers, since the first may have waited for the model to load.
        self._begin(-inf, self._slots, 2, self._try_more if likely_slots else self._count)

    def sent(self, now: float) -> TimedCall:
        self._calls.append(call := TimedCall(now))
        return call

    def ended(self, call: TimedCall, now: float, usage: Usage | None, wanted: int) -> None:
        """`usage` is `None` for a failure. `wanted` is how many calls would be in flight with no limit."""
        call.ended_at, self._most_wanted = now, max(self._most_wanted, wanted)
        if usage is None:
            return
        call.work = 1 + usage.output_tokens + usage.input_tokens / _INPUT_TOKENS_AN_OUTPUT_TOKEN
        self._seconds_a_token.append((now - call.sent_at) / call.work)
        if call.sent_at >= self._since:
            self._answered.append(call)
            if len(self._answered) >= self._needed:
                self._next(now, self._most_wanted)

    def hurry(self) -> None:
        """Counts at once, if no answer has come yet. One slow answer must not keep other slots idle."""
        if not self._seconds_a_token and self._slots != _UNKNOWN:
            self._slots = _UNKNOWN
            self._begin(-inf, self.limit * _GROWTH, 2, self._count)

    def _begin(self, now: float, limit: int, answers: int, then: Callable[[float, int], None]) -> None:
        """Keeps to this limit until so many of the calls that are sent from now on have been answered."""
        self.limit, self._since = limit, now
        self._needed, self._next = answers, then
        self._answered: list[TimedCall] = []

    def _try_fewer(self, now: float, wanted: int) -> None:
        self._most_wanted = 0
        limit = max(min(self._slots, wanted) // 2, 1)
        self._begin(now, limit, -(-limit // 4), self._try_more)

    def _try_more(self, now: float, wanted: int) -> None:
        if self._slots == 1 < wanted:
            self._begin(now, 2, 1, self._finish_pair)
        else:
            self._begin(now, self._slots * 2, 2, self._count)

    def _finish_pair(self, now: float, wanted: int) -> None:
        """Two like answers settle it. So no third is sent, as a person waits longer while two are out."""
        works = [call.work for call in list(self._calls)[-5:] if call.work]
        are_alike = max(works) < 2 * min(works)
        self.limit, self._needed, self._next = (1, 2, self._judge_pair) if are_alike else (2, 2, self._count)

    def _judge_pair(self, now: float, wanted: int) -> None:
        first, second = self._answered
        # With one slot, the second takes its whole time after the first has ended.
        share_after = (now - first.ended_at) / max(second.work * min(self._seconds_a_token), 1e-6)
        if share_after < _SURELY_RUNNING:
            self._slots = 2
            self._try_more(now, wanted)
        elif share_after < 1.5 and first.work * 3 > second.work:
            self._begin(now, 1, _CALLS_BETWEEN_TRIALS, self._try_fewer)
        else:
            self._begin(now, 2, 2, self._count)

    def _count(self, now: float, wanted: int) -> None:
        speed, tried = min(self._seconds_a_token), min(self.limit, wanted)
        calls = [call for call in self._calls if call.ended_at >= self._since]
        # A trial opens with a burst, in which a call on an open connection overtakes those that need one.
        slots = running_at_once(calls, self._answered[-max(len(self._answered) * 3 // 4, 16) :], speed)
        all_ran = slots >= tried * 0.75
        if all_ran and wanted > self.limit:
            self._slots = slots
            self._begin(now, self.limit * min(self.limit, _GROWTH), 2, self._count)
            return
        # A call that has not ended can't be counted, so a long answer must be waited for.
        older = sum(call.sent_at < self._since for call in calls)
        first = calls[: older + slots * 2]
        enough = slots * 2 + 2 + (min(tried, 8) if slots < self._slots else 0)
        if len(self._answered) < enough or any(call.ended_at == inf for call in first):
            self._needed = len(self._answered) + 1 + slots // 4
            return
        before, self._slots, opener = self._slots, slots, self._answered[0]
        # The best speed may have come from calls that waited, behind a person or the loading of a model.
        may_have_loaded = self.limit == _UNKNOWN and opener.ended_at - opener.sent_at > _LOADING_SECONDS
        is_in_doubt = not all_ran and (
            slots < before * 0.75 or (slots <= _FEW_SLOTS and slots != self._doubted)
        )
        if slots > 1 and (may_have_loaded or is_in_doubt):
            self._doubted = slots
            self._try_fewer(now, wanted)
            return
        if slots > before and wanted > self.limit:
            self._try_more(now, wanted)
            return
        seconds = max(speed * median_high(each.work for each in self._answered), 1e-6)
        limit = int(slots * ((2 if all_ran else 1.125) + _TURNAROUND_SECONDS / seconds))
        self._begin(now, limit, max(slots * _ROUNDS_BETWEEN_TRIALS, _CALLS_BETWEEN_TRIALS), self._try_fewer)


def running_at_once(calls: Collection[TimedCall], answered: list[TimedCall], seconds_a_token: float) -> int:
    """How many of `calls` surely ran beside each other, at a typical moment of those `answered`."""

    def began(call: TimedCall) -> float:
        return call.ended_at - call.work * seconds_a_token * _SURELY_RUNNING

    apart = min(_REORDERED_SECONDS, *((call.ended_at - call.sent_at) / 4 for call in answered))

    def running(moment: float) -> int:
        taken = [call for call in calls if call.work and began(call) <= moment]
        newest = max(call.sent_at for call in taken)
        earlier = {call for call in calls if call.sent_at < newest - apart}
        return sum(call.ended_at >= moment for call in earlier.union(taken))

    samples = answered[:: -(-len(answered) // _MOMENTS_A_TRIAL)]
    counts = [max(running(began(each)), running((began(each) + each.ended_at) / 2)) for each in samples]
    # The second highest, since one call may have been faster than the best speed seen.
    return min(nlargest(2, counts))
