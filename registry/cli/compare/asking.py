"""Asks one model all the rows, as an ordinary batch with a results file of its own.

One model at a time spares a local server from swapping them, and no answer is paid for twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from registry.cli.batch.job import BatchRun, Numbered
from registry.cli.batch.output import JobId, Output
from registry.cli.batch.rows import Row
from registry.cli.calls import cost_of
from registry.container import RegistryContainer
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidOutputError, InvalidRequestError, RegistryError
from registry.core.ledger import Attempt
from registry.core.reply import Reply

_LASTING_REFUSALS = ("unknown", "local_only")


class Contestant(NamedTuple):
    """One model, and the context that asks it alone, under its tier's rules."""

    model_id: str
    context: ExecutionContext
    setup: tuple[object, ...]
    """What else in the configuration shapes its answers. Saved ones are stale once it changes."""


class Answer(msgspec.Struct, frozen=True):
    """One line of a model's results file."""

    row: int
    id: Any
    text: str | None
    finish_reason: str | None
    cost: Decimal | None
    error: Any
    output: Any = None
    confidence: float | None = None
    latency_ms: float = 0.0

    @property
    def is_whole(self) -> bool:
        return self.finish_reason == "stop"


class Rows(NamedTuple):
    """The rows to ask, by their numbers from 1."""

    ready: dict[int, Row]
    total: int
    digest: str

    def rows(self, wanted: Callable[[int], bool]) -> Iterator[Numbered]:
        return ((number, row) for number, row in self.ready.items() if wanted(number))


def digest_of(values: Sequence[object]) -> str:
    return sha256(msgspec.json.encode(values)).hexdigest()


def answers_file(outcomes: Path, role: str) -> Path:
    return outcomes.with_name(f"{outcomes.name.removesuffix('.jsonl')}.{role}.jsonl")


class Asker:
    """Runs the batches of one comparison."""

    def __init__(
        self, container: RegistryContainer, outcomes: Path, concurrency: int, local_only: bool
    ) -> None:
        self._container = container
        self._outcomes = outcomes
        self._concurrency = concurrency
        self._local_only = local_only

    def contestant(self, name: str, *judged: Contestant) -> Contestant:
        """The one model that a name means: for a tier, its primary, with no backup, canary or cache.

        A judge reads the prompts and answers of those that are `judged`, so their rules bind it too.
        """
        planner = self._container.planner()
        named = (
            ExecutionContext(tier=int(name)) if name.isdecimal() else ExecutionContext(preferred_model=name)
        )
        plan = planner.plan(self._container.registry().snapshot(), named, canary=False)
        if not plan.candidates:
            raise InvalidRequestError(f"{name} has no model.")
        context = ExecutionContext(
            preferred_model=plan.candidates[0].entry.id,
            tier=plan.tier.id if plan.tier else None,
            local_only=self._local_only,
            allow_fallback=False,
            use_cache=False,
        )
        for each in judged:
            context = context.within(each.context, keep_tier_rules=True)
        only = planner.plan(plan.snapshot, context).candidates[0]
        if only.refusal and only.refusal.cause in _LASTING_REFUSALS:
            raise InvalidRequestError(f"{name}: {only.refusal.reason}")
        entry = only.entry
        # Unset options are left out, so that a release with one more option still resumes.
        options = {
            name: value for name, value in msgspec.to_builtins(only.options).items() if value is not None
        }
        return Contestant(entry.id, context, (entry.name, entry.runtime_id, options, dict(entry.extra_body)))

    def ask(
        self, role: str, who: Contestant, rows: Rows, system: str | None = None, **options: Any
    ) -> dict[int, Answer]:
        """Runs one model's batch, and returns its answers so far by row number."""
        path = answers_file(self._outcomes, role)
        job = JobId.of(rows.digest, (who.model_id, who.context.tier, who.setup, system, options))
        run = BatchRun if role == "judge" else _ContestantRun
        client, output = self._container.async_client(), Output(path, job, rows.total)
        run(client, rows, output, who.context, self._concurrency, system, **options).run(who.model_id)
        answers = msgspec.json.Decoder(Answer).decode_lines(path.read_bytes())
        return {answer.row: answer for answer in answers if answer.error is None}


class _ContestantRun(BatchRun):
    """Also keeps what grading needs: the typed answer, its confidence and its latency."""

    def _answered(self, each: Numbered, reply: Reply[Any], **more: Any) -> None:
        latency_ms = _latency_ms(reply.attempts)
        super()._answered(
            each, reply, output=reply.output, confidence=reply.confidence, latency_ms=latency_ms
        )

    def _failed(self, each: Numbered, error: RegistryError) -> None:
        """Records an unusable answer as a wrong one, since retrying it would flatter the model."""
        if not isinstance(error, InvalidOutputError):
            return super()._failed(each, error)
        return self._write(
            each,
            finish_reason="unusable",
            cost=cost_of(error),
            request_id=error.request_id,
            latency_ms=_latency_ms(error.attempts),
        )


def _latency_ms(attempts: Sequence[Attempt]) -> float:
    return round(sum(attempt.latency_ms for attempt in attempts), 1)
