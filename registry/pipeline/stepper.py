"""Runs one step. Sync, async and Temporal runs differ only in who calls this and who keeps the move."""

from __future__ import annotations

from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial

from msgspec import Raw

from registry.core.blocks import applied, current_context
from registry.core.errors import RegistryError
from registry.core.lost_blocks import LostBlocks
from registry.core.observers import StepFinished
from registry.core.ports import Driver
from registry.pipeline.definition import Branch, Definition, Run
from registry.pipeline.errors import PipelineError
from registry.pipeline.host import Host
from registry.pipeline.progress import END, NO_RESULT, Move, Position, Visit
from registry.pipeline.receipt import RejectedTransition, Step, Stop, Switch
from registry.pipeline.sticky_fallback import StickyFallback
from registry.pipeline.values import MAX_VALUE_BYTES, digest, freeze
from registry.selection.guards import current_scope
from registry.usage.tracing import step_span

MAX_REPEATS = 8
"""Each repeat also excludes a model, so a step runs out of models before this unless it varies its calls."""


class Stepper:
    """Runs one step at a time."""

    error: Exception | None = None
    """Why the step stopped the run."""
    _rejected: RejectedTransition | None = None

    def __init__(self, definition: Definition, host: Host, driver: Driver, position: Position) -> None:
        self._definition = definition
        self._host = host
        self._driver = driver
        self._position = position
        self._step = position.step
        self._sticky_fallback = StickyFallback(position.models)

    @property
    def trouble(self) -> str | None:
        """`error`, as text for the run's caller."""
        error = self.error
        if error is None:
            return None
        return str(error) if isinstance(error, RegistryError) else f"{type(error).__name__}: {error}"

    async def move(self, max_bytes: int = MAX_VALUE_BYTES) -> Move:
        """Runs the step. A failure is not raised: the move has its `stop`, and `error` the exception."""
        identity, clock, calls = self._position.identity, self._host.clock(), self._sticky_fallback
        started_at, place = clock.now(), (self._position.finished, self._step)
        ending, result, stop = None, NO_RESULT, None
        saved = self._position.context
        block = applied(partial(saved.around, current_context())) if saved else nullcontext()
        threads = LostBlocks.watching(saved.restored(), is_own=True) if saved else nullcontext()
        try:
            with step_span(identity.pipeline, self._step, identity.run_id), block, threads:
                next_step, value = self._follow(await self._call())
                result = _frozen_result(value, max_bytes)
        except Exception as error:
            self.error, stop = error, Stop(*place, _kind(error))
        ended_at = clock.now()
        if stop is None:
            times = _timestamp(started_at), _timestamp(ended_at)
            ending = Step(self._step, calls.model, digest("output", value), calls.attempts, *times), next_step
        switches = tuple(Switch(*place, *models, cause) for models, cause in calls.switches.items())
        self._host.events().notify(
            StepFinished(
                identity.pipeline,
                identity.run_id,
                self._step,
                started_at,
                ended_at,
                calls.model,
                stop.error_kind if stop else None,
                len(switches),
            )
        )
        return Move(Visit(ending, switches, stop, self._rejected), calls.models(stop is None), result)

    async def _call(self) -> object:
        function, limit = self._definition.functions[self._step], self._definition.max_visits
        if self._position.visits.get(self._step, 0) >= limit:
            raise _refusal("loop_limit", f"It has run {limit} times, which is the pipeline's max_visits.")
        token, repeats = current_scope.set(self._sticky_fallback), 0
        try:
            while True:
                try:
                    run = Run(self._host, self._position, self._sticky_fallback)
                    return await self._driver.call(function, run)
                except Exception as error:
                    repeats += 1
                    if repeats > MAX_REPEATS or not self._sticky_fallback.switch_after(error):
                        raise
        finally:
            current_scope.reset(token)

    def _follow(self, returned: object) -> tuple[str, object]:
        transitions = self._definition.transitions
        declared = transitions[self._step]
        if not isinstance(returned, Branch):
            if len(declared) == 1:
                return declared[0], returned
            raise _refusal(
                "transition", f"It must return run.go(STEP, result), to choose among {', '.join(declared)}."
            )
        chosen = returned.step if isinstance(returned.step, str) else None
        if chosen in declared:
            return declared[declared.index(chosen)], returned.result
        known = next((step for step in (*transitions, END) if step == chosen), None)
        self._rejected = RejectedTransition(self._position.finished, self._step, known)
        target = f"'{known}'" if known else "something that is not a step"
        raise _refusal("transition", f"It asked to go to {target}, but may only go to {', '.join(declared)}.")


def _frozen_result(value: object, max_bytes: int) -> Raw:
    try:
        return freeze(value, max_bytes)
    except ValueError as error:
        raise _refusal("invalid_result", f"Its result {error}.") from None


def _refusal(kind: str, message: str) -> PipelineError:
    error = PipelineError(message)
    error.error_kind = kind
    return error


def _kind(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _kind(error.exceptions[0])
    return error.error_kind if isinstance(error, RegistryError) else "step_error"


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
