"""The one way out: every prompt passes `Egress.clear` before any model gets it.

1. A prompt that must stay local is refused to a model that is not local.
2. Under a rule on identifiers, a prompt for such a model is searched. It is refused if a part of it can't
   be searched, or if it holds an identifier under `keep-local`. Under `mask`, each gets a placeholder.
3. What is left becomes an `Outbound`, for that one model. If the search fails, the error ends the call.
4. Under `audit`, an `Outbound` for a model that is not local must store a record before each send of it.

Only this file makes an `Outbound`. The exchanges in `upstream/` take their prompt and their model from one,
and from nothing else. `make lint` keeps all other code from the transports. The step is no part of the
container, so no override or advisor can take it away.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from msgspec import UNSET, Struct, structs

from registry.core.clock import Deadline
from registry.core.context import ExecutionContext
from registry.core.messages import marks_of, with_protection
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.privacy.audit import CallAudit
from registry.privacy.detectors import Detector
from registry.privacy.rule import LOCAL_ONLY, UNPROTECTED, Protection, not_local

if TYPE_CHECKING:
    from registry.privacy.identifiers.masker import Masked, Masker

RequestT = TypeVar("RequestT", bound=ChatRequest | EmbeddingRequest)

_LATE_MARK = Protection(
    "an advisor's before_attempt added protected messages",
    fix="Add them in `before`, where their rules are read",
)


@final
class _Seal:
    """Private, so that the type checker lets no other file make an `Outbound`."""


_SEAL = _Seal()


@final
class Outbound(Struct, Generic[RequestT], frozen=True):
    """A request that is cleared for one model."""

    _seal: _Seal
    entry: ModelEntry
    request: RequestT
    confirm_local: bool
    """The model's server must first show that it does not forward this model to a cloud."""
    masked: Masked | None = None
    """What was found, where the request was searched."""
    audit: CallAudit | None = None
    """Where this is set, no body may be sent until its `record` has returned."""


class Egress(Struct):
    """One call's way out. A call keeps the strictest rule that it has met, wherever it goes next."""

    _snapshot: Snapshot
    _context: ExecutionContext
    _detectors: Sequence[Detector]
    _driver: Driver
    _deadline: Deadline
    _unadvised: ChatRequest | EmbeddingRequest | None = None
    """The caller's request. An advisor may drop the turn whose words show that a number is an identifier."""
    _audit: CallAudit | None = None
    _is_unmarked: bool = False
    """The call has read the messages' marks and taken them off, and has no advisor that could add more."""
    counts: dict[str, int] = {}
    """For the ledger: how many identifiers of each kind were found."""
    identifiers: Protection = UNPROTECTED
    """The strictest rule on identifiers that the call has met."""
    _masker: Masker | None = None

    async def clear(
        self, entry: ModelEntry, protection: Protection, request: RequestT, source: str = ""
    ) -> Outbound[RequestT] | Refusal:
        """What this model may be sent, or why it may be sent nothing. `source` says how it was chosen."""
        local_only = protection if protection.local_only else LOCAL_ONLY if self._context.local_only else None
        if not self._is_unmarked and isinstance(request, ChatRequest) and marks_of(request.messages):
            local_only = local_only or _LATE_MARK
            request = structs.replace(request, messages=with_protection(request.messages, UNSET))
        if local_only and not entry.local:
            return not_local(entry, local_only)
        if protection.identifiers != "off":
            self.identifiers |= Protection("", protection.identifiers, protection.identifiers_source)
        rule = self.identifiers.identifiers
        if rule == "off" or (rule == "mask" and entry.local):
            audit = self._audit and self._audit_of(entry, source, None)
            return Outbound(_SEAL, entry, request, protection.confirm_local, None, audit)

        sent, masked = await (await self._search()).mask(request, replace=rule == "mask")
        self.counts |= {f"identifiers:{kind}": count for kind, count in masked.counts.items()}
        if entry.local:
            return Outbound(_SEAL, entry, request, protection.confirm_local, masked)
        if masked.unreadable:
            reason = f"its {masked.unreadable} can't be searched for identifiers"
        elif masked.counts and rule != "mask":
            reason = f"it holds identifiers ({masked.in_words()})"
        else:
            audit = self._audit_of(entry, source, masked)
            return Outbound(_SEAL, entry, sent, protection.confirm_local, masked, audit)
        return Refusal("local_only", f"the request stays local, since {reason}")

    async def mask_error(self, outbound: Outbound[Any], message: str) -> str:
        """Hides the identifiers in a local model's error. It had the real values, and errors reach logs."""
        if self.identifiers is UNPROTECTED or not outbound.entry.local:
            return message
        return await (await self._search()).mask_error(outbound.request, message)

    async def may_be_stored(self, texts: ChatRequest | EmbeddingRequest) -> bool:
        """False if the call is under a rule on identifiers, and these hold one or can't be searched."""
        if self.identifiers is UNPROTECTED:
            return True
        _, found = await (await self._search()).mask(texts, replace=False)
        return not (found.counts or found.unreadable)

    def _audit_of(self, entry: ModelEntry, source: str, masked: Masked | None) -> CallAudit | None:
        if self._audit is None or entry.local:
            return None
        met = self.identifiers
        identifiers = met.identifiers.replace("_", "-") + (f" ({met.identifiers_source})" if masked else "")
        rule = f"chosen by {source}, not local-only, identifiers: {identifiers}"
        return self._audit.of(entry.id, rule, masked.counts if masked else None)

    async def _search(self) -> Masker:
        if self._masker is None:
            from registry.privacy.identifiers.masker import Masker

            known = self._context.identifiers or ()
            masker = Masker(self._snapshot, known, self._detectors, self._driver, self._deadline)
            if self._unadvised:
                await masker.remember(self._unadvised)
            self._masker = masker
        return self._masker


# The only changes to a cleared request. Neither adds any text.


def with_token_limit(outbound: Outbound[ChatRequest], max_tokens: int) -> Outbound[ChatRequest]:
    options = structs.replace(outbound.request.options, max_tokens=max_tokens)
    return structs.replace(outbound, request=structs.replace(outbound.request, options=options))


def without_texts(
    outbound: Outbound[EmbeddingRequest], places: Collection[int]
) -> Outbound[EmbeddingRequest]:
    texts = tuple([text for place, text in enumerate(outbound.request.texts) if place not in places])
    return structs.replace(outbound, request=structs.replace(outbound.request, texts=texts))
