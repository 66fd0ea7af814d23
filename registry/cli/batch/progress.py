"""What a batch says on stderr: a bar on a terminal, the rows that failed, and a summary."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar

from registry.cli import terminal
from registry.cli.batch.output import Output
from registry.cli.figures import counted, dollars
from registry.core.errors import RegistryError

MAX_REPORTED_ROWS = 50


class Progress:
    """Shows how far a batch has come."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._reported = 0
        self._started = time.monotonic()
        self._done_before = output.answered + output.failed
        screen = terminal.console(stderr=True)
        self._live = Live(console=screen, get_renderable=self._bar, transient=True, redirect_stdout=False)

    def report(self, line: int, error: RegistryError) -> None:
        self._reported += 1
        if self._reported <= MAX_REPORTED_ROWS:
            reason = (
                f"{error.attempts[-1].error_kind}: {error.attempts[-1].error}" if error.attempts else error
            )
            terminal.note(f"line {line}: {' '.join(str(reason).split())}", "red")
        elif self._reported == MAX_REPORTED_ROWS + 1:
            terminal.note(f"Further failures are only in {self._output.path.name}.", "red")

    def __enter__(self) -> Self:
        if done := self._output.answered:
            terminal.note(f"Resuming: {done:,} of {counted(self._output.rows, 'row')} already answered.")
        if self._live.console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        output = self._output
        complete = output.answered == output.rows
        terminal.note(f"{output.path.name}: {self._tally()}", "green" if complete else "yellow")
        if output.cut_off:
            cut = counted(output.cut_off, "answer")
            terminal.note(f"A token limit cut off {cut}: look for the finish_reason `length`.", "yellow")
        if untried := output.rows - output.answered - output.failed:
            terminal.note(
                f"Run the same command again for the {counted(untried, 'row')} still to do.", "yellow"
            )
        elif output.failed:
            terminal.note("Running the same command again retries only the rows that failed.")

    def _tally(self) -> str:
        output = self._output
        failed = f", {output.failed:,} failed" if output.failed else ""
        unpriced = f" and {counted(output.unpriced, 'row')} of unknown price" if output.unpriced else ""
        return (
            f"{output.answered:,} of {counted(output.rows, 'row')} answered{failed}, "
            f"{counted(output.fallbacks, 'fallback')}, {dollars(output.cost)}{unpriced}"
        )

    def _bar(self) -> RenderableType:
        rows, done = self._output.rows, self._output.answered + self._output.failed
        left = ""
        if (new := done - self._done_before) > 0:
            seconds = (time.monotonic() - self._started) / new * (rows - done)
            left = f", {timedelta(seconds=round(seconds))} left"
        return Group(terminal.styled(self._tally(), (left, "dim")), ProgressBar(rows, done, width=60))
