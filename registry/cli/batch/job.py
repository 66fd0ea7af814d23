"""Asks the rows that have no answer yet, and stops when the trouble is not in the rows."""

from __future__ import annotations

import asyncio
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing
from itertools import count, islice
from typing import Any, Protocol

import click

from registry.cli import calls, terminal
from registry.cli.batch.output import FAILED, NEW, Output
from registry.cli.batch.progress import Progress
from registry.cli.batch.rows import Row
from registry.client.batch import DEFAULT_CONCURRENCY, MAX_CONCURRENCY, BatchPrompt
from registry.client.clients import AsyncClient
from registry.core.context import ExecutionContext
from registry.core.errors import ConfigError, InvalidRequestError, ModelSelectionError, RegistryError
from registry.core.reply import Reply

FAILURES_IN_A_ROW = 10
_BLANK_RESULT = {
    "text": None,
    "model_id": None,
    "finish_reason": None,
    "fallback": False,
    "cost": None,
    "usage": None,
    "request_id": None,
    "error": None,
}
_USAGE_FIELDS = (
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("estimated", "hour_cache_write_tokens", "service_tier"),
)
"""Those of the file's format, which does not change when `Usage` does."""
_ERRORS_OF_ONE_ROW = ("invalid_request", "bad_request", "context_length", "content_filter", "invalid_output")

Numbered = tuple[int, Row]

concurrency_option = click.option(
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    metavar="N",
    default=DEFAULT_CONCURRENCY,
    help=f"Calls at once. Default: {DEFAULT_CONCURRENCY}.",
)


class RowSource(Protocol):
    """The input of a batch."""

    def rows(self, wanted: Callable[[int], bool]) -> Iterator[Numbered]: ...


class BatchRun:
    """Asks the model each row that a results file still lacks."""

    def __init__(
        self,
        client: AsyncClient,
        source: RowSource,
        output: Output,
        context: ExecutionContext,
        concurrency: int,
        /,
        system: str | None,
        **options: Any,
    ) -> None:
        self._client = client
        self._source = source
        self._output = output
        self._progress = Progress(output)
        self._context = context
        self._concurrency = concurrency
        self._system = system
        self._options = options
        self._streak = 0
        self._stopped_by: RegistryError | None = None

    def run(self, asked: str = "") -> None:
        """Asks the rows, and closes the results file. `asked` names the model, if there are several."""
        with self._output, self._progress:
            asyncio.run(self._ask_all())
            self._output.sort_rows()
        if self._stopped_by:
            stopped = f"Stopped asking {asked}" if asked else "Stopped"
            terminal.complain(f"{stopped}, since row after row was failing. {self._stopped_by}")

    async def _ask_all(self) -> None:
        """Asks untried rows and then failed ones, so that rows which always fail hold up no others."""
        output = self._output
        failed_before = array("q", (n for n, state in enumerate(output.states) if state == FAILED))
        async with self._client:
            await self._ask_new_rows()
            if failed_before and not self._stopped_by:
                output.forget(failed_before)
                await self._ask_new_rows()

    async def _ask_new_rows(self) -> None:
        rows = self._source.rows(lambda number: self._output.states[number] == NEW)
        again: deque[Numbered] = deque()
        while not self._stopped_by and (first := again or deque(islice(rows, 1))):
            again = await self._round(first, rows)

    async def _round(self, first: deque[Numbered], rest: Iterator[Numbered]) -> deque[Numbered]:
        """Asks rows until a breaker turns some away, and returns those to ask again after its probe."""
        asked: dict[int, Numbered] = {}
        held: list[tuple[Numbered, RegistryError]] = []
        indexes, tried = count(), False

        def prompts() -> Iterator[BatchPrompt]:
            while not (held or self._stopped_by) and (each := first.popleft() if first else next(rest, None)):
                if problem := each[1].problem:
                    self._failed(each, InvalidRequestError(problem))
                else:
                    asked[next(indexes)] = each
                    row = each[1]
                    yield row.messages(self._system), row.context(self._context), row.options(self._options)

        results = self._client.batch(
            prompts(), concurrency=self._concurrency, in_order=False, **self._options
        )
        async with aclosing(results):
            async for result in results:
                each, error = asked.pop(result.index), result.error
                if isinstance(error, ModelSelectionError) and "breaker" in error.causes:
                    held.append((each, error))
                    continue
                tried = True
                if result.reply:
                    self._answered(each, result.reply)
                elif error:
                    self._failed(each, error)
        if tried:
            first.extend(each for each, _ in held)
        else:
            for each, error in held:
                self._failed(each, error)
        return first

    def _answered(self, each: Numbered, reply: Reply[Any], **more: Any) -> None:
        self._streak, self._stopped_by = 0, None
        self._write(
            each,
            text=reply.text,
            model_id=reply.model_id,
            finish_reason=reply.finish_reason,
            fallback=reply.metadata["modelSelectionFallbackUsed"],
            cost=reply.cost,
            usage={name: getattr(reply.usage, name) for name in _USAGE_FIELDS},
            request_id=reply.request_id,
            **more,
        )

    def _failed(self, each: Numbered, error: RegistryError) -> None:
        if isinstance(error, ConfigError):
            raise error
        self._write(
            each,
            cost=calls.cost_of(error),
            request_id=error.request_id,
            error=calls.error_fields(error),
        )
        self._progress.report(each[1].line, error)
        if not _is_caused_by_the_row(each[1], error):
            self._streak += 1
            if self._streak >= FAILURES_IN_A_ROW:
                self._stopped_by = error

    def _write(self, each: Numbered, **outcome: Any) -> None:
        number, row = each
        fields = _BLANK_RESULT | terminal.plain(outcome)
        self._output.write(number, {"line": row.line, "id": row.id, **fields})


def _is_caused_by_the_row(row: Row, error: RegistryError) -> bool:
    if not isinstance(error, ModelSelectionError):
        return error.error_kind in _ERRORS_OF_ONE_ROW
    chooses = bool(row.model or row.tier or row.local_only or row.extras.get("model"))
    of_its_content = not error.causes.isdisjoint({"capability", "context_length"})
    return of_its_content or (chooses and error.causes <= {"unknown", "local_only"})
