"""A chat as the attempt loop sees it: its request, and what earlier attempts have shown."""

from __future__ import annotations

from copy import copy
from typing import Any

from msgspec import Struct, structs

from registry.core.errors import BadRequestError, InvalidOutputError, ProviderError, RegistryError
from registry.core.messages import Message
from registry.core.reply import Completion
from registry.core.request import ChatRequest
from registry.execution.chat_work import ChatWork
from registry.execution.job import Job
from registry.health.routes import Route
from registry.selection.answer_limit import AnswerLimit
from registry.selection.plan import CallPolicy, Candidate, Plan


class _Mends(Struct):
    """How one candidate's request is changed, after what its earlier attempts have shown."""

    limit: AnswerLimit | None = None
    rejected_options: frozenset[str] = frozenset()
    correction: tuple[Message, ...] = ()
    """Its answer that was not the JSON asked for, and what was wrong with it."""


class ChatJob(Job):
    """One chat call's state between its attempts."""

    operation = "chat"
    given: Completion | None = None
    """An advisor's answer, which stands in for the model's."""
    shown: ChatWork | None = None
    """The attempt that the caller has last heard from, and in the end the one that answered."""

    _too_small = 0
    _unusable: InvalidOutputError | None = None
    """The last failure that came with an answer, cut or whole."""

    def __init__(self, request: ChatRequest, output: Any) -> None:
        super().__init__()
        self.request = request
        self._output = output
        self._mends: dict[Candidate, _Mends] = {}

    @property
    def notes(self) -> dict[str, Any]:
        advised = self.shown.advised if self.shown else None
        notes = self._notes | self.review.notes if self.review else self._notes
        return notes | advised.metadata if advised else notes

    async def prepare(self, plan: Plan, candidate: Candidate, is_hedge: bool) -> ChatWork:
        work = ChatWork(candidate, self.request)
        if candidate.refusal:
            return work
        work.output, work.given, work.too_small = self._output, self.given, self._too_small
        mends = self._mends.get(candidate)
        if mends:
            work.limit, work.rejected_options = copy(mends.limit), mends.rejected_options
        if turns := self._set_up(work, plan) or (mends and mends.correction):
            work.request = structs.replace(work.request, messages=(*work.request.messages, *turns))
        if self.review:
            self.review.prepare(plan, work)
        if self.advice:
            await work.advise(self.advice, plan, is_hedge)
        return work

    def may_hedge(self, work: ChatWork) -> bool:
        return self.shown is None and work.given is None

    def answered(self, work: ChatWork) -> None:
        self.shown, self.finish_reason = work, work.completion.finish_reason

    def can_mend(self, work: ChatWork, error: ProviderError, route: Route) -> bool:
        mends = self._mends.setdefault(work.candidate, _Mends())
        if work.limit and (limit := work.limit.after(error, route)):
            mends.limit = limit
            return True
        if isinstance(error, BadRequestError) and (option := error.rejected_option):
            mends.rejected_options = work.rejected_options | {option}
            was_set = getattr(work.request.options, option, None) is not None
            return (was_set or option in ("max_tokens", "thoughts")) and option not in work.rejected_options
        if not (work.wants_correction and isinstance(error, InvalidOutputError)):
            return False
        if self.given or mends.correction:
            return False
        from registry.output.structured import correction

        mends.correction = correction(error)
        return True

    def recover(self, work: ChatWork, error: ProviderError, policy: CallPolicy) -> bool:
        if error.error_kind == "context_length":
            window = work.candidate.entry.descriptor.capabilities.context_window
            self._too_small = max(self._too_small, window or 0)
        if isinstance(error, InvalidOutputError) and (error.partial_text or error.raw_answer is not None):
            self._unusable = error
        return True

    def final_error(self, error: RegistryError) -> RegistryError:
        if self.review and self.review.set_aside is not None:
            error.raw_answer = self.review.set_aside
        if unusable := self._unusable:
            error.partial_text = unusable.partial_text
            error.raw_answer = error.raw_answer if unusable.raw_answer is None else unusable.raw_answer
        return error

    def _set_up(self, work: ChatWork, plan: Plan) -> tuple[Message, ...]:
        """For a stream: prepares what the attempt shows, and gives the turns that have it continue a text."""
        return ()
