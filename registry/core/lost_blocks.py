"""Tells which blocks a call may have lost, since Python carries none into a thread or a background task.

| the block | may have been lost by |
| --- | --- |
| has `local_only`, `identifiers` or an `allowance` | any call, from then on |
| only names a tier or model | any call that names none, from then on |
| is modelreg's own, around tools or a step | the threads that began while it was open |

A block belongs to no container, so this is kept for the whole process.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from itertools import count
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from registry.core.context import CHOICE_FIELDS, ExecutionContext

_POOL_WORKER = re.compile(r".*_\d+|AnyIO worker thread|Dummy-\d+")
"""The names of executors' and servers' threads, which go on to other callers' work."""
_MAX_CHOICES = 64

_starter: ContextVar[threading.Thread | None] = ContextVar("modelreg_starter", default=None)


PROTECTING = ExecutionContext(local_only=True)
"""Stands for all the blocks of the first kind."""


class _Watch(NamedTuple):
    block: ExecutionContext
    spared: frozenset[threading.Thread]


class LostBlocks:
    """Knows the blocks that have been open during one container's life."""

    _ticks: ClassVar[Iterator[int]] = count(1)
    _last_closed: ClassVar[int] = 0
    _last_protecting: ClassVar[int] = 0
    _protecting: ClassVar[set[object]] = set()
    _watches: ClassVar[dict[object, _Watch]] = {}
    _of_threads: ClassVar[WeakKeyDictionary[threading.Thread, list[ExecutionContext]]] = WeakKeyDictionary()
    _choices: ClassVar[dict[str, tuple[int, ExecutionContext]]] = {}

    def __init__(self) -> None:
        self._began = self._last_closed

    def __deepcopy__(self, memo: object) -> LostBlocks:
        """A container is made as a deep copy of its class's providers, so its life begins here."""
        return LostBlocks()

    def of_this_call(self, is_in_a_block: bool) -> list[ExecutionContext]:
        if self._protecting or self._last_protecting > self._began:
            return [PROTECTING]
        if is_in_a_block or not (self._watches or self._last_closed > self._began):
            return []
        thread = _starter.get() or threading.current_thread()
        return [
            *(watch.block for watch in self._watches.copy().values() if thread not in watch.spared),
            *self._of_threads.get(thread, ()),
            *(block for closed, block in self._choices.copy().values() if closed > self._began),
        ]

    @classmethod
    @contextmanager
    def protecting(cls) -> Iterator[None]:
        cls._protecting.add(key := object())
        try:
            yield
        finally:
            cls._last_protecting = cls._last_closed = next(cls._ticks)
            cls._protecting.remove(key)

    @classmethod
    @contextmanager
    def watching(cls, context: ExecutionContext, is_own: bool = False) -> Iterator[None]:
        """For a block of the second kind, or with `is_own` of the third."""
        if not (
            context.chooses or context.outer or context.inherited or context.local_only or context.identifiers
        ):
            yield
            return
        key, earlier = object(), frozenset(threading.enumerate())
        cls._watches[key] = _Watch(context, earlier if is_own else frozenset())
        try:
            yield
        finally:
            for thread in threading.enumerate():
                if thread not in earlier and not _POOL_WORKER.fullmatch(thread.name):
                    cls._of_threads.setdefault(thread, []).append(context)
            cls._last_closed = closed = next(cls._ticks)
            if not is_own:
                cls._remember_choice(context, closed)
            del cls._watches[key]

    @classmethod
    def _remember_choice(cls, context: ExecutionContext, closed: int) -> None:
        choice = {name: getattr(context, name) for name in CHOICE_FIELDS}
        cls._choices[repr(choice)] = closed, ExecutionContext(**choice)
        if len(choices := cls._choices.copy()) > _MAX_CHOICES:
            cls._choices.pop(min(choices, key=lambda each: choices[each][0]), None)


def context_for_a_thread() -> Context:
    """For a thread of modelreg's own. Its calls have lost only what those of its starter have."""
    context = copy_context()
    context.run(_starter.set, _starter.get() or threading.current_thread())
    return context
