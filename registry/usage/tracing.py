"""OpenTelemetry spans, by the GenAI conventions. They hold no prompt, answer or provider's words."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from registry.core.ledger import Attempt, CallRecord
from registry.models.model_registry import DynamicModelRegistry

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""Where the conventions' name differs from ours."""


def _tracer() -> Tracer | None:
    """Our tracer, if the application has set up an SDK. It can't have, unless it has imported the API."""
    # The function is missing too while another thread is still importing the module.
    if (find := getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)) is None:
        return None
    return _tracer_of(find()) if "opentelemetry.sdk.trace" in sys.modules else _recent(find, monotonic() // 1)


@lru_cache(1)
def _recent(find: Callable[[], TracerProvider], _second: float) -> Tracer | None:
    """Asks once a second for another maker's provider. With none set, asking would cost 1% of each call."""
    return _tracer_of(find())


@lru_cache(1)
def _tracer_of(provider: TracerProvider) -> Tracer | None:
    from opentelemetry.trace import NoOpTracerProvider, ProxyTracerProvider

    is_idle = isinstance(provider, ProxyTracerProvider | NoOpTracerProvider)
    return None if is_idle else provider.get_tracer("modelreg")


def flush_spans() -> None:
    if _tracer():
        from opentelemetry.trace import get_tracer_provider

        getattr(get_tracer_provider(), "force_flush", lambda: None)()


@contextmanager
def step_span(pipeline: str, step: str, run_id: str) -> Iterator[None]:
    """The parent of the calls that one pipeline step makes."""
    if (tracer := _tracer()) is None:
        yield
        return
    attributes = {"modelreg.pipeline": pipeline, "modelreg.step": step, "modelreg.run_id": run_id}
    # An exception's message may quote the prompt, so only its type is kept.
    with tracer.start_as_current_span(
        f"step {step}", attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield
        except Exception as error:
            _mark_failed(span, getattr(error, "error_kind", type(error).__qualname__))
            raise


@contextmanager
def callers_trace(headers: Mapping[bytes, bytes]) -> Iterator[None]:
    """Joins the trace that a request names, unless an instrumented server has done so."""
    if _tracer() is None:
        yield
        return
    from opentelemetry import context, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()
    carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in propagator.fields}
    current = context.get_current()
    is_joined = trace.get_current_span().get_span_context().is_valid
    token = context.attach(current if is_joined else propagator.extract(carrier, current))
    try:
        yield
    finally:
        context.detach(token)


def trace_call(registry: DynamicModelRegistry, record: CallRecord) -> None:
    """Builds a call's spans after the fact, under the span that is current for its caller."""
    if (tracer := _tracer()) is None:
        return
    from opentelemetry.trace import SpanKind, set_span_in_context

    operation = "embeddings" if record.operation == "embed" else "chat"
    named_tier = None if record.tier in ("layer1", "layer2") else record.tier
    snapshot = registry.snapshot()

    def name_of(model_id: str) -> str:
        """The provider's own name for the model, which the conventions ask for."""
        return snapshot.resolve(model_id).name

    tier = f"layer{record.layer}" if record.layer else named_tier or "auto"
    asked = name_of(record.requested_model) if record.requested_model else tier
    answered = name_of(record.model_id) if record.model_id else None
    common = {"gen_ai.operation.name": operation, "gen_ai.request.stream": record.operation == "stream"}
    call = tracer.start_span(
        f"{operation} {asked}",
        attributes=_known(common | {"gen_ai.request.model": asked} | _call_attributes(record, answered)),
        start_time=_nanoseconds(record.started_at),
    )
    for model_id, cause in record.passed_over:
        refusal = {"modelreg.model": model_id, "modelreg.cause": cause}
        call.add_event("modelreg.passed_over", refusal, _nanoseconds(record.started_at))
    for before, cause, after in _switches(record):
        switch = {"modelreg.from_model": before, "modelreg.to_model": after.model_id, "modelreg.cause": cause}
        call.add_event("modelreg.switch", switch, _nanoseconds(after.started_at))
    for attempt in record.attempts:
        span = tracer.start_span(
            f"{operation} {name_of(attempt.model_id)}",
            set_span_in_context(call),
            SpanKind.CLIENT,
            _known(common | _attempt_attributes(attempt, name_of(attempt.model_id), record.finish_reason)),
            start_time=_nanoseconds(attempt.started_at),
        )
        _end(span, attempt)
    _end(call, record)


def _call_attributes(record: CallRecord, answered: str | None) -> dict[str, Any]:
    return {
        "gen_ai.provider.name": _provider_of(record.attempts[-1]) if record.attempts else None,
        "gen_ai.response.model": answered,
        "modelreg.model": record.model_id,
        "modelreg.request_id": record.request_id,
        "modelreg.layer": record.layer,
        "modelreg.tier": record.tier,
        "modelreg.selection_source": record.source,
        "modelreg.fallback_cause": record.fallback_cause,
        "modelreg.key": record.allowance,
        "modelreg.cost_usd": None if record.cost_nanos is None else record.cost_nanos / 1e9,
    }


def _attempt_attributes(attempt: Attempt, name: str, finish_reason: str | None) -> dict[str, Any]:
    """Tokens are on attempts alone, so that a backend which sums a trace counts them once."""
    server, usage, answered = urlsplit(attempt.server), attempt.usage, attempt.error_kind is None
    return {
        "gen_ai.provider.name": _provider_of(attempt),
        "gen_ai.request.model": name,
        "gen_ai.response.model": name if answered else None,
        "gen_ai.response.finish_reasons": [finish_reason] if answered and finish_reason else None,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "server.address": server.hostname,
        "server.port": server.port or {"http": 80, "https": 443}.get(server.scheme),
        "modelreg.model": attempt.model_id,
        "modelreg.runtime": attempt.runtime,
        "modelreg.usage_estimated": usage.estimated or None,
    }


def _provider_of(attempt: Attempt) -> str:
    return _PROVIDER_NAMES.get(attempt.provider, attempt.provider)


def _switches(record: CallRecord) -> Iterator[tuple[str, str, Attempt]]:
    attempts = record.attempts
    if attempts and record.passed_over:
        first, cause = record.passed_over[0]
        if cause == record.fallback_cause and first != attempts[0].model_id:
            yield first, cause, attempts[0]
    for before, after in pairwise(attempts):
        if before.model_id != after.model_id:
            yield before.model_id, before.error_kind or "", after


def _end(span: Span, work: CallRecord | Attempt) -> None:
    if work.error_kind:
        _mark_failed(span, work.error_kind)
    span.end(_nanoseconds(work.started_at + work.latency_ms / 1000))


def _mark_failed(span: Span, kind: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
