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
    return Candidate(0, _entry(name), name, NO_OPTIONS, None)


def _entry(name: str) -> ModelEntry:
    descriptor = ModelDescriptor(name, provider="advisor")
    return ModelEntry(id=name, descriptor=descriptor, name=name, rule="an advisor", bean=_IN_THIS_PROCESS)


STAND_IN = _entry("advisor:stored")
"""Takes a model's place before the guards where an advisor has its answer: free, local and never down."""
