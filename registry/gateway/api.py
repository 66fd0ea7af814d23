"""The API under /v1. It knows no server, so the gateway and an in-process SDK client share it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from registry.client.clients import AsyncClient
from registry.container import RegistryContainer
from registry.core.context import ExecutionContext
from registry.core.errors import ConfigError, ContentFilterError, RegistryError
from registry.core.ledger import CallRecord
from registry.core.request import ChatRequest
from registry.core.tokens import request_size
from registry.gateway import answers, models, sealing
from registry.gateway.body import read_json
from registry.gateway.callers import user_for
from registry.gateway.errors import ApiError, overflow_counts, translate
from registry.gateway.exchange import Answer, Caller, Json, Request, Response, header_text
from registry.gateway.protocols import chat, embeddings, messages, openai_values, responses
from registry.gateway.protocols.base import Question, Writer
from registry.gateway.protocols.fields import NOTHING_IS_STORED, flag, identifiers_in
from registry.gateway.protocols.response_format import QUICK_SCHEMA_BYTES, prepare_output
from registry.gateway.relay import Relay
from registry.models.snapshot import Snapshot

T = TypeVar("T")
Reader = Callable[[Request, Json], Question]
Route = Callable[[Request], Awaitable[Response]]

_BETA_HEADERS = {b"anthropic-beta", b"openai-beta"}
"""A beta may change a price, or where a prompt is kept, so only the configuration can switch one on."""
_QUICK_BYTES = 256 << 10
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class Api:
    """Answers OpenAI's and Anthropic's requests. With `blocking`, its coroutines need no event loop."""

    def __init__(self, container: RegistryContainer, blocking: bool = False) -> None:
        self._registry = container.registry()
        self._directory = container.directory()
        self._clock = container.clock()
        self._usage_writer = container.usage_writer()
        self._ignored = answers.IgnoredNames()
        if blocking:
            self._driver = container.services().driver
            self._client = AsyncClient(container.services(), self._directory, container.release)
        else:
            self._driver = container.async_services().driver
            self._client = container.async_client()
        self._routes: dict[str, tuple[str, Route]] = {
            "/chat/completions": ("POST", partial(self._chat, chat.read, chat.ChatWriter)),
            "/responses": ("POST", partial(self._chat, responses.read, responses.ResponsesWriter)),
            "/messages": ("POST", partial(self._chat, messages.read, messages.MessagesWriter)),
            "/messages/count_tokens": ("POST", self._count_tokens),
            "/embeddings": ("POST", self._embed),
            "/models": ("GET", self._models),
        }

    async def respond(self, request: Request) -> Response:
        """A failure is a response too, in the shape that the request's protocol gives it."""
        try:
            response = await self._route(request)(request)
        except Exception as error:
            refusal = translate(error, request.id, _may_read_all(request))
            if request.caller and request.method == "POST" and not getattr(error, "request_id", None):
                self._record_refusal(request, request.caller, refusal.code)
            return error_response(request, refusal)
        response.headers.append((b"x-request-id", request.id.encode()))
        return response

    async def snapshot(self) -> Snapshot:
        """With nothing configured, one that has a local Ollama's model if there is any."""
        snapshot = self._registry.snapshot()
        if not snapshot.entries:
            with suppress(ConfigError):
                snapshot = await self._driver.call(self._directory.ensure_a_model, snapshot)
        return snapshot

    def _record_refusal(self, request: Request, caller: Caller, code: str) -> None:
        """Puts a request that never became a call into the ledger, so that its ID can be found."""
        user, (name, claimed) = request.user, request.claims
        with suppress(ApiError):
            user = user or user_for(request, claimed, self._registry.snapshot().settings)
        record = CallRecord(
            request_id=request.id,
            started_at=self._clock.now(),
            operation="chat",
            user_id=user,
            allowance=caller.key,
            requested_model=name[: models.MAX_NAME_CHARACTERS] if isinstance(name, str) else None,
            error_kind=code,
            team=caller.team,
        )
        self._usage_writer.record(record)

    def _route(self, request: Request) -> Route:
        path = _without_version(request.path)
        found = self._routes.get(path) or self._routes.get("/models" if path.startswith("/models/") else "")
        if found is None:
            if path.startswith(("/responses/", "/conversations", "/files")):
                raise ApiError(404, "unknown_url", NOTHING_IS_STORED)
            paths = ", ".join(f"/v1{each}" for each in self._routes)
            raise ApiError(404, "unknown_url", f"No such path. The API has: {paths}.")
        if b"sec-websocket-key" in request.headers:
            # Codex tries a WebSocket first, and on any other status keeps trying for a while.
            raise ApiError(426, "websocket_unsupported", "This gateway takes no WebSocket. Use POST.")
        require_method(request, found[0])
        return found[1]

    async def _chat(self, read: Reader, writer_class: type[Writer], request: Request) -> Response:
        question = await self._run(len(request.body), _question, read, request)
        body, options = question.body, question.options
        if (schema := question.schema) is not None:
            options["output"] = await self._run(len(schema), prepare_output, schema, quick=QUICK_SCHEMA_BYTES)
        context = await self._context(request, body, question.user)
        if question.ignored:
            self._ignored.log(question.ignored)
        writer = writer_class(request, question, self._clock)
        try:
            if flag(body, "stream"):
                return await self._stream(request, question, writer, context)
            reply = await self._client.chat(question.messages, context, **options)
        except ContentFilterError as error:
            answer = answers.refusal_of(error, request)
            headers = answers.selection_headers({}, question.ignored)
            headers.append((b"x-modelreg-model", header_text(answer.model)))
        except RegistryError as error:
            raise self._translate(request, question, error) from None
        else:
            answer = answers.answer_of(reply, request, question)
            headers = answers.outcome_headers(reply, question.ignored)
        return Response.of_json(writer.whole(answer), headers)

    async def _run(self, size: int, function: Callable[..., T], *args: Any, quick: int = _QUICK_BYTES) -> T:
        """Work on many bytes is done on a thread, so that other callers don't wait for it."""
        result: T = function(*args) if size <= quick else await self._driver.call(function, *args)
        return result

    async def _stream(
        self, request: Request, question: Question, writer: Writer, context: ExecutionContext
    ) -> Response:
        stream = self._client.stream(question.messages, context, **question.options)
        relay = Relay(request, question, writer, partial(self._translate, request, question))
        # No proxy stands between an application and its own process.
        frames = relay.frames_and_keep_alives(stream) if request.caller else relay.frames(stream)
        first = await anext(frames)
        headers = answers.selection_headers({} if relay.answers_late else stream.metadata, question.ignored)
        return Response(200, [*_STREAM_HEADERS, *headers], first, frames, stream.close)

    def _translate(self, request: Request, question: Question, error: Exception) -> ApiError:
        refusal = translate(error, request.id, _may_read_all(request))
        if refusal.code == "context_length_exceeded":
            refusal.overflow = overflow_counts(error, _tokens_in(question), self._registry.snapshot())
        return refusal

    async def _count_tokens(self, request: Request) -> Response:
        """An estimate. Asking a provider would send it a prompt that it may never be chosen to answer."""
        question = await self._run(len(request.body), _question, messages.read, request)
        await self._context(request, question.body, question.user)
        tokens = await self._driver.call(_tokens_in, question)
        return Response.of_json({"input_tokens": tokens}, [(b"x-modelreg-usage-estimated", b"true")])

    async def _embed(self, request: Request) -> Response:
        body = await self._run(len(request.body), read_json, request)
        texts, ignored = embeddings.read(body)
        context = await self._context(request, body, body.get("user"), embedding=True)
        result = await self._client.embed(texts, context, dimensions=body.get("dimensions"))
        cost = None if result.cost is None else float(result.cost)
        request.answer = Answer(result.model_id, "stop", result.usage, cost)
        written = await self._run(8 * sum(map(len, result.vectors)), embeddings.write, body, result, cost)
        return Response.of(b"application/json", written, answers.outcome_headers(result, ignored))

    async def _models(self, request: Request) -> Response:
        listing = models.listing(request, await self.snapshot())
        if not (name := _without_version(request.path).removeprefix("/models").removeprefix("/")):
            return Response.of_json({"object": "list", "data": list(listing.values()), "has_more": False})
        if name not in listing:
            raise models.not_found(name)
        return Response.of_json(listing[name])

    async def _context(
        self, request: Request, body: Json, user: object, embedding: bool = False
    ) -> ExecutionContext:
        context = models.context_for(request, body.get("model"), user, await self.snapshot(), embedding)
        context.identifiers = (*context.identifiers, *identifiers_in(body))
        return context


def _question(read: Reader, request: Request) -> Question:
    question = read(request, read_json(request))
    for header in _BETA_HEADERS & request.headers.keys():
        betas = request.headers[header].decode("latin-1").split(",")
        question.ignored += [f"{header.decode()}.{each.strip()}" for each in betas]
    if "tools" in question.options:
        question.call_ids = {call.id for each in question.messages for call in each.tool_calls}
    question.messages = sealing.with_thoughts(question.messages, request.secret, question.ignored)
    if request.history:
        question.messages = request.history.marked(question.messages, question.body)
    if question.ignored:
        question.ignored = answers.first_names(question.ignored)
    return question


def _tokens_in(question: Question) -> int:
    return request_size(ChatRequest(tuple(question.messages), tools=question.options.get("tools", ()))).about


def require_method(request: Request, method: str) -> None:
    if request.method != method:
        raise ApiError(405, "method_not_allowed", f"Use {method}.", headers=[(b"allow", method.encode())])


def error_response(request: Request, error: ApiError) -> Response:
    request.error = error
    is_anthropic = (
        _without_version(request.path).startswith("/messages") or b"anthropic-version" in request.headers
    )
    body = messages.error_body(error) if is_anthropic else openai_values.error_body(error)
    return Response.of_json(body, [(b"x-request-id", request.id.encode()), *error.headers], error.status)


def _without_version(path: str) -> str:
    """Some clients add /v1 to the base URL and others do not, so it may come once, twice or never."""
    return path.removeprefix("/v1").removeprefix("/v1")


def _may_read_all(request: Request) -> bool:
    return request.caller is None or request.caller.allowance is None
