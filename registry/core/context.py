"""What a caller says about a request, so that a model can be chosen for it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping, Set
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import Enum, IntEnum
from functools import reduce
from math import inf
from types import NoneType
from typing import Any, Literal

from registry.core.errors import InvalidRequestError, require_type
from registry.core.protection import CarriedRule
from registry.core.request import ChatRequest

TierId = int | str
"""1 or 2 for the layers, else a name under `tiers`."""
Priority = Literal["interactive", "background"]

MAX_LABELS, MAX_LABEL_LENGTH = 8, 128

CHOICE_FIELDS = ("tier", "preferred_model", "analysis_level", "security_task_type")
"""The fields of a context that name a tier or a model."""


class AnalysisLevel(IntEnum):
    """How deeply a request should be analysed, which gives its tier."""

    QUICK = 1
    NORMAL = 2
    DEEP = 3

    @property
    def tier(self) -> int:
        return self.value


class SecurityTaskType(Enum):
    """The built-in kinds of security work, each with its tier."""

    THREAT_FILTERING = "THREAT_FILTERING", 1
    QUICK_DETECTION = "QUICK_DETECTION", 1
    CONTEXTUAL_ANALYSIS = "CONTEXTUAL_ANALYSIS", 2
    BEHAVIOR_ANALYSIS = "BEHAVIOR_ANALYSIS", 2
    CORRELATION = "CORRELATION", 2
    EXPERT_INVESTIGATION = "EXPERT_INVESTIGATION", 3
    INCIDENT_RESPONSE = "INCIDENT_RESPONSE", 3
    FORENSIC_ANALYSIS = "FORENSIC_ANALYSIS", 3
    SOAR_AUTOMATION = "SOAR_AUTOMATION", 3
    APPROVAL_WORKFLOW = "APPROVAL_WORKFLOW", 3

    tier: int

    def __new__(cls, name: str, tier: int) -> SecurityTaskType:
        member = object.__new__(cls)
        member._value_ = name
        member.tier = tier
        return member


@dataclass(frozen=True, slots=True)
class Allowance:
    """What one caller, such as a gateway key, may use. It binds every candidate."""

    name: str
    layers: frozenset[TierId] | None = None
    monthly_usd: Decimal | None = None
    daily_usd: Decimal | None = field(default=None, kw_only=True)
    models: frozenset[str] | None = field(default=None, kw_only=True)
    """Models that it may use, besides those of its `layers`."""
    requests_per_minute: int | None = field(default=None, kw_only=True)
    tokens_per_minute: int | None = field(default=None, kw_only=True)
    concurrent_calls: int | None = field(default=None, kw_only=True)
    team: Allowance | None = field(default=None, kw_only=True)
    """Limits that it shares with the rest of its team. They bind beside its own."""
    inner: Allowance | None = field(default=None, kw_only=True, repr=False)
    """One that a call brought inside this one. Both bind."""

    def __post_init__(self) -> None:
        require_type("An Allowance's name", self.name, str, "a string")
        if (layers := self.layers) is not None:
            require_type("An Allowance's layers", layers, (Set, list, tuple), "a set of tiers")
            for tier in layers:
                require_type("Each of an Allowance's layers", tier, (int, str), "a tier's number or name")
            object.__setattr__(self, "layers", frozenset(layers))
        if (models := self.models) is not None:
            _require_texts("An Allowance's models", models)
            object.__setattr__(self, "models", frozenset(models))
        for name in ("monthly_usd", "daily_usd"):
            object.__setattr__(self, name, _dollars(name, getattr(self, name)))
        for name in ("requests_per_minute", "tokens_per_minute", "concurrent_calls"):
            if (limit := getattr(self, name)) is not None and not (isinstance(limit, int) and limit > 0):
                raise InvalidRequestError(f"An Allowance's {name} must be a whole number above 0.")

    def each(self) -> tuple[Allowance, ...]:
        """All that bind: this one, its team's, and those inside it."""
        return (self, *(self.team.each() if self.team else ()), *(self.inner.each() if self.inner else ()))

    def around(self, inner: Allowance | None) -> Allowance:
        """Combines two allowances; both limits apply."""
        if inner is None or inner == self:
            return self
        every = [*dict.fromkeys(replace(each, inner=None) for each in (*self._nested(), *inner._nested()))]
        return reduce(lambda rest, outer: replace(outer, inner=rest), reversed(every))

    def _nested(self) -> tuple[Allowance, ...]:
        return (self, *self.inner._nested()) if self.inner else (self,)


@dataclass(slots=True, kw_only=True)
class ExecutionContext:
    """What a caller says about a request: which tier or model it wants, for whom, and within what limits."""

    preferred_model: str | None = None
    analysis_level: AnalysisLevel | str | None = None
    security_task_type: SecurityTaskType | str | None = None
    tier: TierId | None = None
    timeout_ms: float | None = None
    """For the whole call, with all its attempts and waits."""
    local_only: bool | None = None
    """False lifts no rule. It says that the call belongs to no `use_context` block that it may have lost."""
    allow_fallback: bool = True
    """False: the first candidate answers, or the call fails."""
    request_id: str | None = None
    user_id: str | None = None
    allowance: Allowance | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    identifiers: Collection[str] = field(default=(), repr=False)
    """Texts that the application knows to be identifiers in this request."""
    use_cache: bool = True
    priority: Priority | None = None
    """Unset, it is `background` for a batch, and otherwise `interactive`."""
    labels: Mapping[str, str] | None = None
    """A few short texts that the ledger and the audit record keep, such as a purpose."""
    outer: tuple[ExecutionContext, ...] = field(default=(), repr=False, compare=False)
    """Set by modelreg: the contexts around this one, whose tiers' rules on locality bind it too."""
    inherited: tuple[tuple[str, CarriedRule], ...] = field(default=(), repr=False)
    """Set by modelreg: the rules that came with the call's data, each after where it came from, in words."""

    @property
    def request(self) -> ChatRequest | None:
        """For a strategy: the request that a client is choosing a model for. Otherwise `None`."""
        return in_call[0] if (in_call := selecting_for.get()) else None

    @property
    def chooses(self) -> bool:
        """Whether it names a tier or a model."""
        keys = ["preferredModel", "modelId", "callerModelKeys"]
        if "modelSelectionCandidates" not in self.metadata:  # Else selection may have written these two.
            keys += "requestedModelId", "runtimeModelId"
        return any(getattr(self, name) for name in CHOICE_FIELDS) or any(map(self.metadata.get, keys))

    def within(self, outer: ExecutionContext, *, keep_tier_rules: bool = False) -> ExecutionContext:
        """A copy, with the same `metadata`, that loosens none of `outer`'s rules.

        One that names its own tier or model leaves the rules of `outer`'s tier, unless told to keep them.
        """
        ruling = (outer,) if outer.chooses and (keep_tier_rules or not self.chooses) else outer.outer
        return replace(
            self,
            local_only=self.local_only if outer.local_only is None else self.local_only or outer.local_only,
            allowance=outer.allowance.around(self.allowance) if outer.allowance else self.allowance,
            user_id=outer.user_id if self.user_id is None else self.user_id,
            request_id=self.request_id or outer.request_id,
            identifiers=tuple(dict.fromkeys((*self.identifiers, *outer.identifiers))),
            use_cache=self.use_cache and outer.use_cache,
            priority=outer.priority if outer.priority == "background" else self.priority or outer.priority,
            labels={**outer.labels, **(self.labels or {})} if outer.labels else self.labels,
            outer=tuple({id(each): each for each in (*self.outer, *ruling)}.values()),
            inherited=tuple(dict.fromkeys((*self.inherited, *outer.inherited))),
        )

    def in_block(self, block: ExecutionContext | None) -> ExecutionContext:
        """As `within`, and with the block's tier or model if this context names none."""
        if block is None or block is self:
            return self
        choices = {} if self.chooses else {name: getattr(block, name) for name in CHOICE_FIELDS}
        return replace(self.within(block), **choices)


selecting_for: ContextVar[tuple[ChatRequest | None, Any, bool | None] | None] = ContextVar(
    "modelreg_request", default=None
)
"""While a call asks its strategy: its request, its snapshot, and the canary's draw if that is settled.

They are kept apart from the context, which calls may share.
"""


def check_context(context: ExecutionContext) -> None:
    """Raises for a field of the wrong type. Each call passes here, so usual values are told first."""
    if not isinstance(context, ExecutionContext):
        raise InvalidRequestError(
            "The context must be an ExecutionContext, such as ExecutionContext(tier=1)."
        )
    if (limit := context.timeout_ms) is not None and not (isinstance(limit, int | float) and limit > 0):
        raise InvalidRequestError("timeout_ms must be a number above 0.")
    if type(context.metadata) is not dict:
        require_type("metadata", context.metadata, MutableMapping, "a dict")
    if context.local_only is not None or not (
        type(context.allow_fallback) is type(context.use_cache) is bool
    ):
        for name in ("local_only", "allow_fallback", "use_cache"):
            require_type(name, getattr(context, name), (int, NoneType), "True or False")
    if context.outer != () or context.inherited != ():
        for name in ("outer", "inherited"):
            require_type(name, getattr(context, name), tuple, "left unset")
    if context.priority is not None and context.priority not in ("interactive", "background"):
        raise InvalidRequestError("priority is 'interactive' or 'background'.")
    if context.identifiers != ():
        _require_texts("identifiers", context.identifiers)
    if context.allowance is not None:
        require_type("allowance", context.allowance, Allowance, "an Allowance")
    if context.labels is not None:
        _check_labels(context.labels)


def _check_labels(labels: Mapping[str, str]) -> None:
    require_type("labels", labels, Mapping, "a dict of strings")
    texts = [*labels, *labels.values()]
    if len(labels) > MAX_LABELS or not all(
        isinstance(t, str) and 0 < len(t) <= MAX_LABEL_LENGTH for t in texts
    ):
        raise InvalidRequestError(
            f"labels are at most {MAX_LABELS} names and values, each of 1 to {MAX_LABEL_LENGTH} characters."
        )


def _dollars(name: str, amount: object) -> Decimal | None:
    if amount is None:
        return None
    if (
        not isinstance(amount, Decimal | int | float)
        or isinstance(amount, bool)
        or not 0 <= float(amount) < inf
    ):
        raise InvalidRequestError(f"An Allowance's {name} must be an amount from 0, such as Decimal('20').")
    return Decimal(str(amount))


def _require_texts(name: str, texts: Any) -> None:
    require_type(name, texts, (Set, list, tuple), "a list of strings")
    for text in texts:
        require_type(f"Each of {name}", text, str, "a string")


def user_of(context: ExecutionContext) -> str | None:
    return None if context.user_id is None else str(context.user_id)


def within_seconds(context: ExecutionContext, seconds: float) -> ExecutionContext:
    """A copy with a framework's timeout, where that is shorter than the context's own."""
    return replace(context, timeout_ms=min(seconds * 1000, context.timeout_ms or inf))
