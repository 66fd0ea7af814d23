"""Lets code around a call, such as a pipeline step, steer it and hear how it went."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Protocol

from registry.core.ledger import CallRecord
from registry.selection.plan import Candidate, Plan


class CallScope(Protocol):
    """Code around a call that may rule candidates out, and hears how the call ended."""

    def passes_over(self, plan: Plan, candidate: Candidate) -> str | None:
        """The reason to leave this candidate out, if there is one."""

    def finished(self, plan: Plan, record: CallRecord) -> None: ...


current_scope: ContextVar[CallScope | None] = ContextVar("modelreg_call_scope", default=None)
