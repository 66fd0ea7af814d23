"""Asks the container's strategy, whatever it is, and turns its choice into a call's plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from registry.core.context import CHOICE_FIELDS, ExecutionContext, selecting_for
from registry.core.errors import ConfigError, ModelSelectionError
from registry.core.ports import Driver
from registry.core.request import ChatRequest
from registry.health.discovery import ModelDiscovery
from registry.selection.bound_models import SelectedModel, ServedModel
from registry.selection.plan import Plan
from registry.selection.planner import Planner
from registry.selection.strategy import ModelSelectionStrategy, PendingCall, pending_call

_ASKING_FIELDS = (*CHOICE_FIELDS, "local_only", "allow_fallback", "allowance", "user_id")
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
        asked, pending = _what_is_asked(context), PendingCall(canary)
        model = self._ask_strategy(context, request, pending)
        if _what_is_asked(context) != asked:
            plan = self._plan_for(model, self._plan_after_edit(context, asked, request))
        elif pending.model and model is pending.model and pending.model.context is context:
            plan = pending.model.plan  # The default strategy's choice, for this very context.
        else:
            plan = self._plan_for(model, self._planner.plan(context, request, canary=False))
        if not plan.candidates and not plan.snapshot.entries:
            await driver.call(self._discovery.ensure_a_model)
            return self._planner.plan(context, request)
        return plan

    def _ask_strategy(
        self, context: ExecutionContext, request: ChatRequest | None, pending: PendingCall
    ) -> object:
        request_token, pending_token = selecting_for.set(request), pending_call.set(pending)
        try:
            return self._strategy().select_model(context)
        except ModelSelectionError as error:
            if error is not pending.error:
                raise
            # No candidate passes now. The attempt loop may yet probe or wait for one, and records the end.
            return pending.model
        finally:
            selecting_for.reset(request_token)
            pending_call.reset(pending_token)

    def _plan_after_edit(
        self, context: ExecutionContext, asked: tuple[Any, ...], request: ChatRequest | None
    ) -> Plan:
        """A strategy's change to the context may move the call, but not lift the caller's rules."""
        callers = replace(context, **dict(zip(_ASKING_FIELDS, asked, strict=True)))
        bound = context.within(callers)
        context.local_only = bound.local_only
        context.allowance = bound.allowance
        context.user_id = bound.user_id
        moved = self._planner.plan(context, request, canary=False)
        return self._planner.within(moved.selection, self._planner.plan(callers, request, canary=False))

    def _plan_for(self, model: object, own: Plan) -> Plan:
        """The strategy's model goes first, under the rules of the caller's own plan."""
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
