"""The steps and transitions of a pipeline, and what a step is given."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from registry.client.clients import AsyncClient, Client
from registry.core.errors import did_you_mean
from registry.core.forking import lazy_property
from registry.pipeline.errors import PipelineError
from registry.pipeline.host import Host
from registry.pipeline.progress import END, Identity, Position, Progress, Results
from registry.pipeline.values import MAX_VALUE_BYTES, digest, freeze, thaw
from registry.selection.guards import CallScope

MAX_RUN_ID_LENGTH = 200
_NAME = re.compile(r"[\w.-]{1,100}")

ClientT = TypeVar("ClientT", Client, AsyncClient)


class Branch(NamedTuple):
    """A step's choice among several next steps."""

    step: object
    result: object


class Run:
    """A step's view of its run."""

    def __init__(self, host: Host, position: Position, scope: CallScope) -> None:
        self._host = host
        self._scope = scope
        self._input = position.input
        identity = position.identity
        self.id = identity.run_id
        self.results: Mapping[str, Any] = Results(position.results)
        self.visit = position.visits.get(position.step, 0) + 1
        """1 at the run's first time in this step, 2 when a loop has led back to it, and so on."""
        self.idempotency_key = digest(
            "idempotency", [identity.pipeline, self.id, identity.input_hash, position.step, self.visit]
        )[:32]
        """The same whenever this visit is repeated, on any machine."""

    @lazy_property
    def input(self) -> Any:
        return thaw(self._input)

    @lazy_property
    def client(self) -> Client:
        """The container's client. Its calls count as this step's, also from a thread that the step starts."""
        return self._in_scope(self._host.client())

    @lazy_property
    def async_client(self) -> AsyncClient:
        return self._in_scope(self._host.async_client())

    def go(self, step: str, result: object = None) -> Branch:
        """Return this to choose among the declared transitions."""
        return Branch(step, result)

    def _in_scope(self, client: ClientT) -> ClientT:
        """The client for this step. One that an application has put in its place stays as it is."""
        return client._in_scope(self._scope) if type(client) in (Client, AsyncClient) else client


StepFunction = TypeVar("StepFunction", bound=Callable[[Run], Any])


class Definition:
    """A pipeline's steps, and the ways between them."""

    def __init__(
        self, name: str, *, version: int | str = 1, max_visits: int = 100, lease_seconds: float = 15
    ) -> None:
        """`max_visits` bounds each step in a loop. A holder silent for `lease_seconds` counts as dead."""
        if not (max_visits >= 1 and 1 <= lease_seconds <= 86_400):
            raise PipelineError("max_visits must be at least 1, and lease_seconds from 1 to 86400.")
        self.name = _valid_name(name)
        self.version = str(version)
        self.max_visits = max_visits
        self.lease_seconds = lease_seconds
        self.functions: dict[str, Callable[[Run], Any]] = {}
        self.transitions: dict[str, tuple[str, ...]] = {}

    def step(
        self, *, then: str | Sequence[str] = END, name: str | None = None
    ) -> Callable[[StepFunction], StepFunction]:
        """Declares a step and where it may lead. A run begins at the first one declared."""
        targets = tuple(dict.fromkeys(map(_valid_name, then if isinstance(then, list | tuple) else [then])))

        def declare(function: StepFunction) -> StepFunction:
            step = _valid_name(name or getattr(function, "__name__", None))
            if step == END or step in self.functions:
                raise PipelineError(f"The name '{step}' is taken in pipeline '{self.name}'.")
            self.functions[step], self.transitions[step] = function, targets or (END,)
            return function

        return declare

    def fingerprint(self) -> str:
        """A hash of the version and the graph. It checks the graph, which is whole only by now."""
        graph = {step: sorted(targets) for step, targets in self.transitions.items()}
        return digest("definition", [self.version, self._first_step(), graph])

    def begin(self, input: object, run_id: str, max_bytes: int = MAX_VALUE_BYTES) -> Progress:
        try:
            frozen = freeze(input, max_bytes)
        except ValueError as error:
            raise PipelineError(f"The input of pipeline '{self.name}' {error}.") from None
        identity = Identity(self.name, valid_run_id(run_id), self.fingerprint(), digest("input", input))
        return Progress(Position(identity, frozen, next(iter(self.functions))))

    def _first_step(self) -> str:
        if not self.transitions:
            raise PipelineError(f"Pipeline '{self.name}' has no steps.")
        first = next(iter(self.transitions))
        reached, pending = {first, END}, [first]
        for step in pending:
            for target in self.transitions[step]:
                if target in reached:
                    continue
                if target not in self.transitions:
                    hint = did_you_mean(target, self.transitions)
                    raise PipelineError(f"Step '{step}' leads to '{target}', which is not a step.{hint}")
                reached.add(target)
                pending.append(target)
        # A forgotten `then` would otherwise end the run early, and call that a success.
        if stranded := [step for step in self.transitions if step not in reached]:
            raise PipelineError(
                f"Nothing leads from '{first}' to '{stranded[0]}'. Name it in a step's `then`."
            )
        return first


def valid_run_id(run_id: object) -> str:
    if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_RUN_ID_LENGTH and run_id.isprintable()):
        raise PipelineError(f"A run ID is a string of one line, with 1 to {MAX_RUN_ID_LENGTH} characters.")
    return run_id


def _valid_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise PipelineError(
            f"{name!r:.120} cannot name a pipeline or a step: use up to 100 letters, digits, '_', '.' or '-'."
        )
    return name
