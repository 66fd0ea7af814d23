"""The plan of a call that an advisor has answered. It is recorded like any other, at no cost."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from registry.core.descriptors import NO_OPTIONS, ModelDescriptor
from registry.models.entry import ModelEntry
from registry.selection.plan import Candidate, Plan

_IN_THIS_PROCESS: Any = SimpleNamespace(local=True)


def answered_plan(plan: Plan, advisor: str) -> Plan:
    return replace(plan, candidates=(_candidate(f"advisor:{advisor}"),), group=None)


@lru_cache(64)
def _candidate(name: str) -> Candidate:
    descriptor = ModelDescriptor(name, provider="advisor")
    entry = ModelEntry(id=name, descriptor=descriptor, name=name, rule="an advisor", bean=_IN_THIS_PROCESS)
    return Candidate(0, entry, name, NO_OPTIONS, None)
