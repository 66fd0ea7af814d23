"""The `ChatModel` values that the registry and the strategy hand out. Each makes a whole, guarded call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import Struct

from registry.core.context import ExecutionContext, read_context
from registry.core.reply import Completion
from registry.selection.plan import Plan

Complete = Callable[[Any, ExecutionContext, bool], Completion]
"""Calls as a client does, but asks no strategy, which may be the caller. The flag is the canary's draw."""


class ServedModel:
    """One model of the registry, by its ID."""

    def __init__(self, complete: Complete, model_id: str) -> None:
        self._complete = complete
        self.model_id = model_id

    def complete(self, request: Any) -> Completion:
        """Blocks. It asks this model and no other. `request` is a `ChatRequest` or a prompt."""
        context = replace(
            read_context(None), preferred_model=self.model_id, allow_fallback=False, metadata={}
        )
        return self._complete(request, context, False)

    def __repr__(self) -> str:
        return f"ServedModel({self.model_id!r})"


class SelectedModel(Struct, eq=False):
    """The default strategy's choice, with the backups, rules and context of the request behind it."""

    _complete: Complete
    model_id: str
    plan: Plan
    context: ExecutionContext

    def complete(self, request: Any) -> Completion:
        """Blocks. It does all that `client.chat` does with that context."""
        return self._complete(request, read_context(self.context), self.plan.selection.canary)

    def __repr__(self) -> str:
        return f"SelectedModel({self.model_id!r})"
