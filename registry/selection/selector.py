"""Asks the container's strategy, whatever it is, and turns its choice into a call's plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from registry.core.context import ExecutionContext, selecting_for
from registry.core.errors import ConfigError, ModelSelectionError
from registry.core.ports import Driver
from registry.core.request import ChatRequest
from registry.health.discovery import ModelDiscovery
from registry.selection.bound_models import SelectedModel, ServedModel
from registry.selection.plan import Plan
from registry.selection.planner import Planner
from registry.selection.strategy import ModelSelectionStrategy, PendingCall, pending_call

_ASKING_FIELDS = (
    *("tier", "preferred_model", "analysis_level", "security_task_type"),
    *("local_only", "allow_fallback", "allowance", "user_id"),
)
_what_is_asked = attrgetter(*_ASKING_FIELDS)


class Selector:
    """The one way from a chat's context to its plan."""

    def __init__(
        self, strategy: Callable[[], ModelSelectionStrategy], planner: Planner, discovery: ModelDiscovery
    ) -> None:
        self._strategy = strategy
        self._planner = planner
        self._discovery = discovery

    async def select(
        self,
        context: ExecutionContext,
        request: ChatRequest | None,
        driver: Driver,
        canary: bool | None = None,
    ) -> Plan:
        plan = self._ask_strategy(context, request, PendingCall(canary))
        if not plan.candidates and not plan.snapshot.entries:
            await driver.call(self._discovery.ensure_a_model)
            return self._planner.plan(context, request)
        return plan

    def _ask_strategy(
        self, context: ExecutionContext, request: ChatRequest | None, pending: PendingCall
    ) -> Plan:
        asked = _what_is_asked(context)
        request_token, pending_token = selecting_for.set(request), pending_call.set(pending)
        model: object
        try:
            model = self._strategy().select_model(context)
        except ModelSelectionError as error:
            if error is not pending.error:
                raise
            # No candidate passes now. The attempt loop may yet probe or wait for one, and records the end.
            model = pending.model
        finally:
            selecting_for.reset(request_token)
            pending_call.reset(pending_token)
        if _what_is_asked(context) == asked:
            if pending.model and model is pending.model and pending.model.context is context:
                return pending.model.plan
            own = self._planner.plan(context, request, canary=False)
        else:  # A change to the context may move the call, but not lift the caller's rules.
            callers = replace(context, **dict(zip(_ASKING_FIELDS, asked, strict=True)))
            bound = context.within(callers)
            context.local_only, context.allowance, context.user_id = (
                bound.local_only,
                bound.allowance,
                bound.user_id,
            )
            moved, own = (self._planner.plan(each, request, canary=False) for each in (context, callers))
            own = self._planner.within(moved.selection, own)
        if isinstance(model, SelectedModel):
            return self._planner.within(model.plan.selection, own)
        model_id = (
            model.model_id if isinstance(model, ServedModel) else own.snapshot.ids_by_bean.get(id(model))
        )
        if model_id is None:
            raise ConfigError(
                "A strategy must return one of the registry's models: use registry.get_model(name)."
            )
        return self._planner.starting_with(own, model_id)
