"""The advisor behind `identifiers: mask` and `identifiers: keep-local`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cached_property, partial

from msgspec import structs

from registry.advisors.attempt import ModelAttempt
from registry.advisors.chain import AdvisedCall, DriverAdvisor
from registry.advisors.identifiers.finder import Finder, Rules, TextKey
from registry.advisors.identifiers.masking import Mask
from registry.advisors.identifiers.restoring import Restorer
from registry.advisors.identifiers.texts import rewritten, unreadable_part
from registry.core.context import ExecutionContext
from registry.core.errors import ConfigError, RequestTimeoutError
from registry.core.refusal import Refusal
from registry.core.reply import Completion
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.selection.plan import strictest

_Masked = tuple[ChatRequest | EmbeddingRequest, dict[str, int]]
"""The request to send, and how many identifiers of each kind it held."""


class IdentifierAdvisor:
    """Gives each call an advisor of its own, so that no call can see another's values."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def for_call(self, call: AdvisedCall) -> _CallIdentifiers:
        return _CallIdentifiers(self._rules, call)


class _CallIdentifiers(DriverAdvisor):
    """It acts on each attempt, and so binds however the call came to that model."""

    _rule = "off"
    """The strictest so far: a call that moves on to another tier takes its rule along."""

    def __init__(self, rules: Rules, call: AdvisedCall) -> None:
        self._rules = rules
        self._call = call

    async def before_attempt(
        self, attempt: ModelAttempt, context: ExecutionContext
    ) -> ChatRequest | EmbeddingRequest | None:
        # Also of the models before this one, which may have been passed over without an attempt.
        reached = attempt.plan.candidates[: attempt.position + 1]
        self._rule = rule = strictest(self._rule, *[each.identifiers for each in reached])
        request = attempt.request
        if rule != "off" and attempt.local:
            attempt.mask_error = partial(self._mask_error, request)
        if rule == "off" or (rule == "mask" and attempt.local):
            return None
        if isinstance(request, EmbeddingRequest):
            masked, counts = await self._mask_texts(request)
        else:
            masked, counts = await self._mask_chat(request, attempt, rule == "mask")
        self._call.counts.update({f"identifiers:{kind}": count for kind, count in counts.items()})
        attempt.metadata["identifierCounts"] = counts
        if attempt.local:
            return None
        if isinstance(request, ChatRequest) and (kind := unreadable_part(request)):
            reason = f"the request stays local, since its {kind} can't be searched for identifiers"
            attempt.refusal = Refusal("local_only", reason)
        elif counts and rule == "keep_local":
            reason = f"the request stays local, since it holds identifiers ({_in_words(counts)})"
            attempt.refusal = Refusal("local_only", reason)
        elif counts:
            attempt.adjustments.append(f"masked identifiers ({_in_words(counts)})")
            return masked
        return None

    def stream_filter(self, attempt: ModelAttempt, context: ExecutionContext) -> Restorer | None:
        return attempt.state.get(Restorer)

    def after_attempt(
        self, completion: Completion, attempt: ModelAttempt, context: ExecutionContext
    ) -> Completion | None:
        restorer: Restorer | None = attempt.state.get(Restorer)
        return restorer.completion(completion) if restorer else None

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._rules, self._call)

    async def _mask_error(self, request: ChatRequest | EmbeddingRequest, message: str) -> str:
        """A local server has the real values, and its errors end up in logs.

        The request is searched too, since a detector may know a name only within its sentence.
        """
        finder, keys = self._finder, [*_texts_of(request), (message, "")]
        try:
            await finder.search(keys)
        except (ConfigError, RequestTimeoutError):
            return "the message is left out, since a detector failed or ran out of time on it"
        return await finder.compute(lambda: Mask(finder.found_in(keys)).apply(message, ""), keys)

    async def _mask_chat(self, request: ChatRequest, attempt: ModelAttempt, is_sent: bool) -> _Masked:
        finder, keys = self._finder, _texts_of(request)

        def masked() -> tuple[ChatRequest, dict[str, int]]:
            mask = Mask(finder.found_in(keys))
            if not (is_sent and mask.values):
                return request, mask.counts
            changed = rewritten(request, mask.apply)
            attempt.state[Restorer] = Restorer(mask.values, request.output is not None)
            return changed, mask.counts

        await finder.search(keys)
        return await finder.compute(masked, keys)

    async def _mask_texts(self, request: EmbeddingRequest) -> _Masked:
        """Each text is numbered by itself, so that its vector does not depend on the others."""
        finder, keys = self._finder, _texts_of(request)

        def masked() -> tuple[EmbeddingRequest, dict[str, int]]:
            texts, counts = [], Counter[str]()
            for key in keys:
                mask = Mask(finder.found_in([key]))
                texts.append(mask.apply(*key))
                counts.update(mask.counts)
            return structs.replace(request, texts=tuple(texts)), dict(counts)

        await finder.search(keys)
        return await finder.compute(masked, keys)


def _texts_of(request: ChatRequest | EmbeddingRequest) -> list[TextKey]:
    if isinstance(request, EmbeddingRequest):
        return [(text, "") for text in request.texts]
    keys: list[TextKey] = []

    def note(text: str, label: str) -> str:
        keys.append((text, label))
        return text

    rewritten(request, note)
    return keys


def _in_words(counts: Mapping[str, int]) -> str:
    return ", ".join([f"{kind}: {count}" for kind, count in counts.items()])
