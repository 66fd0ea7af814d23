"""A request's way down, and its reply's way back: advisors, the strategy, and the attempt loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from registry.advisors.answers import answered_plan
from registry.advisors.chain import AdvisedCall, AdvisorChain
from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext
from registry.core.ports import Deadline, Driver
from registry.core.prompts import Prompt, read_messages
from registry.core.reply import Accept, Completion, Embeddings, Reply, StreamEvent
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.execution.call import Call
from registry.execution.chat_job import ChatJob
from registry.execution.embedding_job import EmbeddingJob
from registry.execution.job import Job
from registry.execution.services import Services
from registry.health.routes import Routes
from registry.selection.planner import Planner
from registry.selection.selector import Selector


@dataclass(frozen=True, slots=True)
class Dispatcher:
    """Makes calls under one driver. Both clients are thin faces on this."""

    driver: Driver
    advisors: AdvisorChain
    selector: Selector
    planner: Planner
    routes: Routes
    services: Services

    async def chat(
        self, request: ChatRequest, context: ExecutionContext, output: Any, accept: Accept | None
    ) -> Reply[Any]:
        call = ChatCall(self, ChatJob(request, output), context, accept)
        await call.advance()
        assert call.reply is not None
        return call.reply

    def complete(self, request: ChatRequest | Prompt, context: ExecutionContext, canary: bool) -> Completion:
        """For a model that the registry or the strategy handed out. The strategy is not asked again."""
        if not isinstance(request, ChatRequest):
            request = ChatRequest(read_messages(request))
        call = ChatCall(self, ChatJob(request, None), context, None)
        call.drawn_canary = canary
        run_blocking(call.advance())
        assert call.reply is not None
        return call.reply.as_completion()

    async def embed(self, request: EmbeddingRequest, context: ExecutionContext) -> Embeddings:
        if reload := self.planner.reload_under_way():
            await self.driver.wait_until_done(reload, None)
        job = EmbeddingJob(request)
        deadline = self.begin(job, context)
        if (advice := job.advice) is None:
            return await self._embed(job, context, deadline)
        try:
            job.request, job.given = await advice.before_embedding(request)
            result = await advice.after_embedding(await self._embed(job, advice.context, deadline))
        except BaseException as error:
            advice.end(error)
            raise
        advice.end(None)
        return result

    def begin(self, job: Job, context: ExecutionContext) -> Deadline:
        """Starts the call's time, and gives the job its advisors if there are any."""
        clock, limit = self.services.clock, context.timeout_ms
        advisors = self.advisors.current()
        deadline = Deadline(clock, inf if limit is None else clock.monotonic() + limit / 1000)
        if advisors:
            job.advice = AdvisedCall(advisors, context, self.driver, deadline, job.counts)
        return deadline

    async def _embed(self, job: EmbeddingJob, context: ExecutionContext, deadline: Deadline) -> Embeddings:
        plan = self.planner.plan(context, embedding=True)
        if job.advice and job.advice.answered_by:
            plan = answered_plan(plan, job.advice.answered_by)
        call = Call(self.services, self.driver, plan, context, job, deadline)
        await call.advance()
        return job.embeddings(call.recorder.outcome)


class ChatCall:
    """One chat, whole or streamed. Nothing happens until the first `advance`."""

    reply: Reply[Any] | None = None
    drawn_canary: bool | None = None
    """Set where the strategy was asked beforehand."""
    _call: Call | None = None
    _deadline: Deadline | None = None
    _interrupted = False

    def __init__(
        self, dispatcher: Dispatcher, job: ChatJob, context: ExecutionContext, accept: Accept | None
    ) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._context = context
        self._accept = accept
        self._asked = job.request
        """As the caller gave it. Advisors may change the job's."""

    @property
    def metadata(self) -> dict[str, Any]:
        return self._call.recorder.describe(self._call.recorder.chosen) if self._call else {}

    async def advance(self) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` at the end, when `reply` is set."""
        if self.reply:
            return None
        job = self._job
        try:
            call = self._call or await self._start()
            if (events := await call.advance()) is not None:
                return events
            work = job.shown
            assert work is not None
            reply = work.reply(self._asked.messages, call.recorder.outcome)
            self.reply = await job.advice.after(reply) if job.advice else reply
        except BaseException as error:
            if job.advice:
                job.advice.end(error)
            raise
        if job.advice:
            job.advice.end(None)
        # A stream that was held back until it was judged is shown now.
        return (work.view.held or None) if work.view else None

    def abandon(self) -> None:
        if self._call:
            self._call.abandon()
        if self._job.advice:
            self._job.advice.end(GeneratorExit())

    def interrupt(self) -> None:
        """Makes a blocking `advance` on another thread run out of time."""
        self._interrupted = True
        if self._deadline:
            self._deadline.end()

    async def _start(self) -> Call:
        dispatcher, job, context = self._dispatcher, self._job, self._context
        planner, driver = dispatcher.planner, dispatcher.driver
        if reload := planner.reload_under_way():
            await driver.wait_until_done(reload, None)
        self._deadline = deadline = dispatcher.begin(job, context)
        if self._interrupted:
            deadline.end()

        if advice := job.advice:
            context = advice.context
            job.request, job.given = await advice.before(job.request)

        if advice and advice.answered_by:
            plan = answered_plan(planner.plan(context, job.request), advice.answered_by)
        elif self.drawn_canary is not None:
            plan = planner.plan(context, job.request, canary=self.drawn_canary)
        else:
            plan = await dispatcher.selector.select(context, job.request, driver)

        if self._accept or (plan.tier and plan.tier.settings.escalate and not job.given):
            from registry.execution.review import AnswerReview

            job.review = AnswerReview(planner, self._accept, self._asked, driver, deadline)
        self._call = Call(dispatcher.services, driver, plan, context, job, deadline)
        return self._call
