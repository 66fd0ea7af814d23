"""The calls of this process that wait for room in a budget or a rate limit, by priority and in turns.

Only the first in a queue asks the store. The others sleep until they are first. A thread tells the store
who is first, and there the processes take turns by the same rules.
"""

from __future__ import annotations

import random
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from math import inf
from threading import Event, RLock, Thread

from msgspec import Struct, field, structs

from registry.budget.leases import Lease
from registry.core.clock import Clock
from registry.core.context import ExecutionContext
from registry.core.errors import StoreError
from registry.core.forking import reset_after_fork
from registry.core.limits import Asker, allowance_scope, model_scope, queue_name, user_scope
from registry.core.refusal import Refusal
from registry.stores.contract import QueueHead, Reservation, Store, StoreBusyError, waiting_at_most
from registry.stores.rules import HEAD_SECONDS, MOST_PASSES, WINDOW_SECONDS

MAX_WAITERS = 20_000
"""Of each priority in one queue of one process."""
_FIRST_POLL_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 0.25
_POLLS_A_SECOND = 25
"""For all queues together, however many there are."""
_OVERDUE_SECONDS = 5
_RENEW_SECONDS = HEAD_SECONDS / 4
_SHARE_PAUSE_SECONDS = 0.005

BUSY_SERVER = Refusal("rate_limit", "its server is busy with other background calls")

_arrivals = count()


def queues_of(reservation: Reservation) -> list[str]:
    budgets = [queue_name("budget", scope) for scope in reservation.caps]
    return [*budgets, *(queue_name("rate_limit", limit.scope) for limit in reservation.limits)]


def asker_of(context: ExecutionContext) -> Asker:
    caller = allowance_scope(context.allowance.name) if context.allowance else ""
    user = "" if context.user_id is None else user_scope(context.user_id)
    return Asker(context.priority == "background", caller, user)


class Waiter(Struct, eq=False):
    """One call, as the queues know it. It can stand in one queue for each of its candidates."""

    context: ExecutionContext
    call_ends_at: float
    waits_until: float
    arrival: int = field(default_factory=_arrivals.__next__)
    tokens: int = 0
    places: frozenset[str] = frozenset()
    woken: frozenset[str] = frozenset()
    """The queues in which it is first, and where there may be room now."""
    signal: Future[None] | None = None
    since: float = 0
    """When its present wait began."""
    waited: float = 0
    """The seconds of the waits that have ended."""
    store_away_since: float = 0
    """When it first found the store locked or away."""
    was_admitted: bool = False
    """An attempt of its own has passed, so its caller's requests a minute have counted it."""


class _Turns:
    """The waiters of one priority. Callers take turns, and so do each caller's users."""

    def __init__(self) -> None:
        self.size = 0
        self._callers: OrderedDict[str, OrderedDict[str, OrderedDict[Waiter, None]]] = OrderedDict()

    def first(self) -> Waiter:
        users = next(iter(self._callers.values()))
        return next(iter(next(iter(users.values()))))

    def add(self, waiter: Waiter, asker: Asker) -> None:
        users = self._callers.setdefault(asker.caller, OrderedDict())
        users.setdefault(asker.user, OrderedDict())[waiter] = None
        self.size += 1

    def remove(self, waiter: Waiter, asker: Asker) -> None:
        users = self._callers[asker.caller]
        del users[asker.user][waiter]
        self.size -= 1
        if not users[asker.user]:
            del users[asker.user]
        if not users:
            del self._callers[asker.caller]

    def send_to_back(self, asker: Asker) -> None:
        if users := self._callers.get(asker.caller):
            self._callers.move_to_end(asker.caller)
            if asker.user in users:
                users.move_to_end(asker.user)


class _Queue:
    def __init__(self, first: Waiter, refusal: Refusal, ready_at: float, now: float) -> None:
        self.waiters: OrderedDict[Waiter, Asker] = OrderedDict()
        self.interactive, self.background = _Turns(), _Turns()
        self.passes = 0
        """How many interactive calls in a row have gone before a background one."""
        self.first, self.refusal, self.ready_at = first, refusal, ready_at
        self.asked_at = now
        """When the first came to be first, or last asked the store."""

    def turns(self, asker: Asker) -> _Turns:
        return self.background if asker.background else self.interactive

    def first_asker(self) -> Asker:
        """A background call whose share is due counts as interactive."""
        asker = self.waiters[self.first]
        return structs.replace(asker, background=False) if self.passes >= MOST_PASSES else asker

    def longest_wait(self, now: float) -> float:
        return now - next(iter(self.waiters)).since


class WaitQueues:
    """One queue for each budget or limit that has calls waiting. Threads and event loops share them."""

    def __init__(self, store: Store, lease: Lease, clock: Clock) -> None:
        self._store = store
        self._lease = lease
        self._clock = clock
        self.after_fork()
        reset_after_fork(self)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def after_fork(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self._lock = RLock()
        self._unshared: set[str] = set()
        self._has_news = Event()
        self._is_sharing = False

    def asking_as(self, waiter: Waiter, asker: Asker) -> Asker:
        """Who the waiter is to the store, and to the queues in which it does not stand."""
        with self._lock:
            queues = filter(None, map(self._queues.get, waiter.places))
            askers = [queue.first_asker() for queue in queues if queue.first is waiter]
        return next((each for each in askers if not each.background), asker)

    def turn_away(self, waiter: Waiter | None, asker: Asker, names: Iterable[str]) -> Refusal | None:
        """The refusal for a call that must let another go first in any of these queues."""
        now = self._clock.monotonic()
        # Between queues age decides, and not turns, or two calls could each give way to the other for ever.
        rank = asker.background, waiter.arrival if waiter else next(_arrivals)
        with self._lock:
            for name in names:
                queue = self._queue(name, now)
                if queue is None or queue.first is waiter:
                    continue
                if waiter in queue.waiters or (queue.first_asker().background, queue.first.arrival) < rank:
                    return structs.replace(queue.refusal, retry_after=max(queue.ready_at - now, 0))
        return None

    def unless_full(self, waiter: Waiter, refusal: Refusal) -> Refusal:
        """The same refusal or, if its queue has no room for this call, one that is not waited for."""
        asker = asker_of(waiter.context)
        with self._lock:
            queue = self._queues.get(refusal.queue or "")
            if not queue or waiter in queue.waiters or queue.turns(asker).size < MAX_WAITERS:
                return refusal
            wait = min(max(queue.longest_wait(self._clock.monotonic()), 1), WINDOW_SECONDS)
        reason = f"{refusal.reason}, and {MAX_WAITERS:,} calls are waiting already"
        return Refusal("rate_limit", reason, max(wait, refusal.retry_after or 0))

    def stand(self, waiter: Waiter, places: Mapping[str, tuple[Refusal, float]]) -> None:
        """Puts it in these queues and no others. With each comes when there will be room, or 0."""
        now = self._clock.monotonic()
        with self._lock:
            if not waiter.places:
                waiter.since = now
            elif not places:
                waiter.waited += now - waiter.since
            for name in waiter.places - places.keys():
                self._leave(waiter, name)
            waiter.places = frozenset(places)
            for name, (refusal, ready_at) in places.items():
                if (queue := self._queues.get(name)) is None:
                    queue = self._queues[name] = _Queue(waiter, refusal, ready_at, now)
                if waiter not in queue.waiters:
                    queue.waiters[waiter] = asker = asker_of(waiter.context)
                    queue.turns(asker).add(waiter, asker)
                    self._reorder(name, queue)
                if queue.first is waiter:
                    queue.refusal, queue.ready_at, queue.asked_at = refusal, ready_at, now

    @contextmanager
    def waiting_for_slot(self, waiter: Waiter | None, model_id: str) -> Iterator[None]:
        """Shows and times a background call's wait for its server, unless it is in a queue already."""
        if waiter is None or waiter.places:
            yield
            return
        waits_until, waiter.waits_until = waiter.waits_until, waiter.call_ends_at
        self.stand(waiter, {queue_name("slot", model_scope(model_id)): (BUSY_SERVER, inf)})
        try:
            yield
        finally:
            self.stand(waiter, {})
            waiter.waits_until = waits_until

    def admitted(self, waiter: Waiter | None, asker: Asker, names: Iterable[str]) -> None:
        """A call has had its turn in these queues, whether or not it stood in them."""
        with self._lock:
            for name in names:
                if queue := self._queues.get(name):
                    queue.turns(asker).send_to_back(asker)
                    queue.passes = 0 if asker.background else queue.passes + 1
                    if waiter and waiter in queue.waiters:
                        self._leave(waiter, name)
                    else:
                        self._reorder(name, queue)

    def look(self, waiter: Waiter) -> tuple[set[str], frozenset[str], Future[None]]:
        """Where it is first, where it was woken since it last looked, and the signal of its next waking."""
        with self._lock:
            queues = [(name, self._queues.get(name)) for name in waiter.places]
            first = {name for name, queue in queues if not queue or queue.first is waiter}
            woken, waiter.woken, waiter.signal = waiter.woken, frozenset(), Future()
            return first, woken, waiter.signal

    def wake(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                if queue := self._queues.get(name):
                    first = queue.first
                    first.woken |= {name}
                    if signal := first.signal:
                        first.signal = None
                        signal.set_result(None)

    def poll_seconds(self, polls: int) -> float:
        """Nobody signals when another process's call ends, so the first looks again at growing intervals.

        Each is about a tenth of its wait so far, since the room that others leave for it is idle meanwhile.
        """
        seconds = min(_FIRST_POLL_SECONDS * 1.1 ** min(polls, 200), self._longest_poll())
        return seconds * random.uniform(0.75, 1)

    def _longest_poll(self) -> float:
        return max(_LONGEST_POLL_SECONDS, len(self._queues) / _POLLS_A_SECOND)

    def _queue(self, name: str, now: float) -> _Queue | None:
        # A waiter whose event loop was dropped never leaves by itself.
        while (queue := self._queues.get(name)) and queue.first.waits_until + _OVERDUE_SECONDS < now:
            self.stand(queue.first, {})
        return queue

    def _leave(self, waiter: Waiter, name: str) -> None:
        if (queue := self._queues.get(name)) and (asker := queue.waiters.pop(waiter, None)):
            queue.turns(asker).remove(waiter, asker)
            if asker.background and queue.first is waiter:
                queue.passes = 0
            self._reorder(name, queue)

    def _reorder(self, name: str, queue: _Queue) -> None:
        """After each change: finds who is first now, and has the store told."""
        if not queue.background.size:
            queue.passes = 0
        if queue.waiters:
            gives_way = queue.interactive.size and queue.passes < MOST_PASSES
            if (first := (queue.interactive if gives_way else queue.background).first()) is not queue.first:
                queue.first, queue.asked_at = first, self._clock.monotonic()
                self.wake([name])
        else:
            del self._queues[name]
        self._unshared.add(name)
        if queue.refusal is not BUSY_SERVER:  # No other process waits on that, so the next renewal will do.
            self._has_news.set()
        if not self._is_sharing:
            with suppress(RuntimeError):  # The interpreter is ending, and starts no more threads.
                Thread(target=self._share, name="modelreg-queues", daemon=True).start()
                self._is_sharing = True

    def _share(self) -> None:
        """Keeps the store's view of these queues up to date, until they are all empty."""
        renew_at = time.monotonic() + _RENEW_SECONDS
        while True:
            self._has_news.wait(renew_at - time.monotonic())
            with self._lock:
                self._has_news.clear()
                names, self._unshared = self._unshared, set()
                if time.monotonic() >= renew_at:
                    if not (names or self._queues):
                        self._is_sharing = False
                        return
                    names.update(self._queues)
                    renew_at = time.monotonic() + _RENEW_SECONDS
                heads = {name: self._head(name) for name in names}
            try:
                with waiting_at_most(0):
                    self._store.share_queues(self._lease.holder, heads, self._clock.now())
            except StoreBusyError:
                with self._lock:
                    self._unshared |= names
                    self._has_news.set()
            except StoreError:  # Without the store, each process keeps its own order.
                time.sleep(_RENEW_SECONDS)
            time.sleep(_SHARE_PAUSE_SECONDS)

    def _head(self, name: str) -> QueueHead | None:
        queue = self._queue(name, now := self._clock.monotonic())
        # A first that has stopped asking, as on a blocked event loop, must not hold up other processes.
        if not queue or now > max(queue.ready_at, queue.asked_at) + self._longest_poll() + HEAD_SECONDS:
            return None
        since = self._clock.now() - queue.longest_wait(now)
        sizes = queue.interactive.size, queue.background.size
        return QueueHead(queue.first_asker(), queue.first.tokens, *sizes, since)
