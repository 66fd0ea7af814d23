"""A run in the state store: a small head, and a chain of moves that it points to.

A move counts once the head names it. The head changes only by compare-and-set and names its holder,
so a holder that was replaced can add nothing to the run.
"""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from math import ceil
from threading import RLock
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from registry.core.clock import Clock
from registry.core.context import ExecutionContext
from registry.core.errors import StoreError
from registry.pipeline.errors import RunHeldError
from registry.pipeline.liveness import liveness
from registry.pipeline.progress import END, FORMAT, NO_RESULT, Identity, Move, Progress, run_title
from registry.pipeline.saved_context import SavedContext, to_save
from registry.pipeline.values import digest
from registry.stores.contract import Store

T = TypeVar("T")
log = logging.getLogger("modelreg")

_RENEWALS_A_LEASE = 3


class RunSummary(Struct, frozen=True):
    """One stored run, as a list of runs shows it."""

    run_id: str
    status: Literal["completed", "running", "stopped"]
    step: str | None
    """The unfinished one."""
    updated_at: float


class _DamagedError(StoreError):
    """A checkpoint can't be decoded. Its run can still be deleted."""


class _Versioned(Struct, frozen=True):
    version: int


class _Holder(Struct, frozen=True):
    process: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    token: str
    pid: int
    expires_at: float


class _Head(_Versioned, frozen=True):
    identity: Identity
    step: str
    last_link: str | None
    updated_at: float
    holder: _Holder | None
    context: SavedContext | None = None


class _Link(_Versioned, frozen=True):
    previous: str | None
    move: Move


class Checkpoints:
    """One holder's access to one run. Every method may block."""

    def __init__(self, store: Store, clock: Clock, pipeline: str, run_id: str, lease_seconds: float) -> None:
        self._store = store
        self._clock = clock
        self._lease_seconds = lease_seconds
        self._title = run_title(pipeline, run_id)
        self._head_key = _heads(pipeline) + run_id
        self._links = f"pipeline/{pipeline}/moves/{digest('run', run_id)[:32]}/"
        self._token = os.urandom(8).hex()
        self._last_link: str | None = None
        self._written = 0
        self._holding = False
        self._renew_at = 0.0
        self._lock = RLock()

    def open(self, progress: Progress, block: ExecutionContext | None) -> None:
        """Takes the run unless it has completed, and brings `progress` up to where it was left."""
        identity = progress.position.identity
        while True:
            head, revision = self._read_head()
            head = head or _Head(FORMAT, identity, progress.position.step, None, self._clock.now(), None)
            identity.require_same(head.identity)
            head = structs.replace(head, version=FORMAT, context=to_save(head.context, block))
            if head.step == END or self._take(head, revision):
                break
        self._last_link, progress.position.context = head.last_link, head.context
        for move in self._moves():
            progress.apply(move)

    def commit(self, move: Move) -> None:
        """Saves the move. One that stops or completes the run also lets go of it."""
        self._written += 1
        link = f"{self._token}-{self._written}"
        changes: dict[str, Any] = {"last_link": link, "updated_at": self._clock.now()}
        if move.visit.ending:
            changes["step"] = move.visit.ending[1]
        self._store.write_document(
            self._links + link, msgspec.json.encode(_Link(FORMAT, self._last_link, move)), 0
        )
        if not self._update(keep=changes.get("step", END) != END, **changes):
            self._store.delete_documents([self._links + link])
            raise RunHeldError(
                f"{self._title} was taken over or deleted while this process was silent for longer than "
                "its lease, so the step's result was not saved."
            )
        self._last_link = link

    def close(self) -> None:
        # If the store is away, the lease runs out instead.
        with suppress(StoreError):
            self._update(keep=False)
        liveness.leave(self._token)

    def delete(self) -> bool:
        try:
            existed = True
            with suppress(_DamagedError):
                head, revision = self._read_head()
                while head and not self._take(head, revision):
                    head, revision = self._read_head()
                existed = head is not None
            self._store.delete_documents([self._head_key, *self._store.document_keys(self._links)])
            return existed
        finally:
            self.close()

    def _take(self, head: _Head, revision: int) -> bool:
        """Becomes the run's holder. False if the head has changed since it was read."""
        now, holder = self._clock.now(), head.holder
        if holder and holder.token != self._token and _is_live(holder, now):
            error = RunHeldError(
                f"{self._title} is held by process {holder.pid}. "
                f"If that has died, its lease ends in {ceil(holder.expires_at - now)} s."
            )
            error.retry_after = holder.expires_at - now
            raise error
        with self._lock:
            liveness.enter(self._token, self._renew_if_due)
            self._holding = self._write_head(head, revision, keep=True)
            return self._holding

    def _update(self, keep: bool, **changes: Any) -> bool:
        """Changes the head, and with `keep` goes on holding the run. False if this is no longer its holder.

        It reads first, since revisions start again when a run is deleted and begun anew.
        """
        with self._lock:
            while self._holding:
                head, revision = self._read_head()
                if head and head.holder and head.holder.token == self._token:
                    if not self._write_head(structs.replace(head, **changes), revision, keep):
                        continue
                # A write whose reply was lost is sent again, and then fails against itself.
                elif not (head and changes and head.last_link == changes["last_link"]):
                    break
                self._holding = keep
                return True
            self._holding = False
            return False

    def _renew_if_due(self) -> None:
        if self._holding and self._clock.now() >= self._renew_at:
            try:
                self._update(keep=True)
            except StoreError as error:
                self._renew_at = self._clock.now() + 1
                log.warning("%s could not renew its lease: %s", self._title, error)

    def _read_head(self) -> tuple[_Head | None, int]:
        document = self._store.read_document(self._head_key)
        return (decode(document.content, _Head, self._title), document.revision) if document else (None, 0)

    def _write_head(self, head: _Head, revision: int, keep: bool) -> bool:
        now = self._clock.now()
        self._renew_at = now + self._lease_seconds / _RENEWALS_A_LEASE
        holder = _Holder(liveness.id, self._token, os.getpid(), now + self._lease_seconds) if keep else None
        content = msgspec.json.encode(structs.replace(head, holder=holder))
        return self._store.write_document(self._head_key, content, revision)

    def _moves(self) -> list[Move]:
        moves: dict[str, Move] = {}
        steps_seen = set()
        name = self._last_link
        while name:
            document = self._store.read_document(self._links + name)
            if document is None or name in moves:
                raise StoreError(f"{self._title} has lost a checkpoint. Delete the run, or use a new run ID.")
            link = decode(document.content, _Link, self._title)
            step = link.move.visit.ending[0].name if link.move.visit.ending else None
            # Only a step's latest result is kept in memory, however long a loop has run.
            moves[name] = structs.replace(link.move, result=NO_RESULT) if step in steps_seen else link.move
            steps_seen.add(step)
            name = link.previous
        return list(reversed(moves.values()))


def list_runs(store: Store, clock: Clock, pipeline: str) -> list[RunSummary]:
    summaries = []
    for key in store.document_keys(_heads(pipeline)):
        if document := store.read_document(key):
            head = decode(document.content, _Head, key)
            summaries.append(_summary(head, clock.now()))
    return summaries


def _summary(head: _Head, now: float) -> RunSummary:
    if head.step == END:
        return RunSummary(head.identity.run_id, "completed", None, head.updated_at)
    running = head.holder and _is_live(head.holder, now)
    return RunSummary(head.identity.run_id, "running" if running else "stopped", head.step, head.updated_at)


def decode(content: bytes, shape: type[T], title: str) -> T:
    try:
        if (version := msgspec.json.decode(content, type=_Versioned).version) in (1, FORMAT):
            return msgspec.json.decode(content, type=shape)
    except (msgspec.DecodeError, ValueError):
        raise _DamagedError(f"{title} has a damaged checkpoint. Delete the run, or use a new ID.") from None
    raise StoreError(f"{title} was saved in format {version}, and this modelreg reads {FORMAT}. Upgrade it.")


def _heads(pipeline: str) -> str:
    return f"pipeline/{pipeline}/runs/"


def _is_live(holder: _Holder, now: float) -> bool:
    return now < holder.expires_at and not liveness.knows_gone(holder.process, holder.token)
