"""From a request and its context to a reply. Both clients are thin faces on this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from registry.core.context import ExecutionContext
from registry.core.errors import ConfigError, InvalidRequestError
from registry.core.messages import Message
from registry.core.ports import Driver
from registry.core.reply import Completion, Embeddings, Reply
from registry.core.request import ChatRequest
from registry.execution.call import Call
from registry.execution.chat_job import ChatJob
from registry.execution.embedding_job import EmbeddingJob
from registry.execution.services import Services
from registry.health.discovery import ModelDiscovery
from registry.selection.plan import Plan
from registry.selection.planner import Planner
from registry.selection.served_model import ServedModel
from registry.selection.strategy import DynamicModelSelectionStrategy, ModelSelectionStrategy


class Router:
    def __init__(
        self,
        services: Services,
        driver: Driver,
        planner: Planner,
        strategy: Callable[[], ModelSelectionStrategy],
        directory: ModelDiscovery,
    ) -> None:
        self.services = services
        self.driver = driver
        self.directory = directory
        self._planner = planner
        self._strategy = strategy

    async def plan(self, context: ExecutionContext, request: ChatRequest | None) -> Plan:
        strategy = self._strategy()
        if type(strategy).select_model is not DynamicModelSelectionStrategy.select_model:
            return self._plan_around(strategy, context, request)
        plan = self._planner.plan(context, request)
        if not plan.candidates and not plan.snapshot.entries:
            await self.driver.call(self.directory.ensure_a_model)
            plan = self._planner.plan(context, request)
        return plan

    async def start(self, job: ChatJob, context: ExecutionContext) -> Call:
        return Call(self.services, self.driver, await self.plan(context, job.request), context, job)

    async def chat(self, request: ChatRequest, context: ExecutionContext, output: Any = None) -> Reply[Any]:
        job = ChatJob(request, output)
        call = await self.start(job, context)
        await call.advance()
        return reply_of(call, job)

    async def complete(self, request: ChatRequest, context: ExecutionContext) -> Completion:
        """As `chat`, without asking the strategy, which may be the one that is calling."""
        job = ChatJob(request)
        await Call(self.services, self.driver, self._planner.plan(context), context, job).advance()
        return job.completion

    async def embed(
        self, texts: str | Sequence[str], context: ExecutionContext, dimensions: int | None
    ) -> Embeddings:
        texts = [texts] if isinstance(texts, str) else list(texts)
        for position, text in enumerate(texts):
            if not isinstance(text, str) or not text:
                raise InvalidRequestError(f"texts[{position}] must be a string that is not empty.")
        if dimensions is not None and not (isinstance(dimensions, int) and dimensions > 0):
            raise InvalidRequestError("dimensions must be a whole number above 0.")
        job = EmbeddingJob(texts, dimensions)
        call = Call(self.services, self.driver, self._planner.plan(context, embedding=True), context, job)
        await call.advance()
        recorder, attempts = call.recorder, tuple(call.recorder.attempts)
        return Embeddings(
            job.vectors,
            attempts[-1].model_id,
            job.usage,
            recorder.cost,
            attempts,
            recorder.metadata,
            recorder.request_id,
        )

    def _plan_around(
        self, strategy: ModelSelectionStrategy, context: ExecutionContext, request: ChatRequest | None
    ) -> Plan:
        model = strategy.select_model(context)
        plan = self._planner.plan(context, request)
        model_id = (
            model.model_id if isinstance(model, ServedModel) else plan.snapshot.ids_by_bean.get(id(model))
        )
        if model_id is None:
            raise ConfigError(
                "A strategy must return one of the registry's models: use registry.get_model(name)."
            )
        return self._planner.starting_with(plan, model_id)


def reply_of(call: Call, job: ChatJob) -> Reply[Any]:
    recorder, completion, structured = call.recorder, job.completion, job.structured
    last = recorder.attempts[-1]
    answer = Message("assistant", completion.text, completion.tool_calls, thoughts=completion.thoughts)
    return Reply(
        completion.text,
        completion.reasoning,
        list(completion.tool_calls),
        completion.finish_reason,
        last.model_id,
        last.usage,
        recorder.cost,
        tuple(recorder.attempts),
        recorder.metadata,
        recorder.request_id,
        structured.value if structured else None,
        structured.source if structured else None,
        (*job.request.messages, answer),
    )
