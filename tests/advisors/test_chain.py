"""Advisors around each kind of call, with both clients."""

import asyncio
from decimal import Decimal
from types import SimpleNamespace as Advisor

import pytest
from msgspec.structs import replace

import registry
from registry import ChatRequest, Completion, ExecutionContext, Message, TextDelta, create_container
from registry.testing import faults
from tests.fleet import chain, dead, kinds

EMBEDDER = {"b": {"type": "embedding", "primary": True}}


class Tag:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def before(self, request, context):
        return ChatRequest((Message("user", f"{request.prompt} {self.name}"),))

    def after(self, reply, context):
        return replace(reply, text=f"{reply.text} {self.name}:{context.metadata['selectedModelId']}")

    def ended(self, error, context):
        self.log.append((self.name, type(error).__name__))


class AsyncTag(Tag):
    async def before(self, request, context):
        await asyncio.sleep(0)
        return super().before(request, context)

    async def after(self, reply, context):
        return super().after(reply, context)


def sent(server):
    return [request.body["messages"][-1]["content"] for request in server.requests]


def test_advisors_run_in_order_and_back_out_in_reverse(connect, serve):
    server, log = serve("ok"), []
    client = connect(chain(server), advisors=[Tag("1", log), AsyncTag("2", log)])
    reply = client.chat("hi")
    assert (sent(server), reply.text) == (["hi 1 2"], "ok 2:a 1:a")
    assert [message.text for message in reply.messages] == ["hi", "ok 2:a 1:a"]
    assert log == [("2", "NoneType"), ("1", "NoneType")]


def test_ended_hears_once_of_an_error_and_of_a_stream_left_early(connect, serve):
    server, log = serve("one two three"), []
    client = connect(chain(server), advisors=[Tag("1", log)])
    with client.stream("hi") as stream:
        next(iter(stream))
    server.always(faults.error(400))
    with pytest.raises(registry.BadRequestError):
        client.chat("hi")
    assert log == [("1", "GeneratorExit"), ("1", "BadRequestError")]


def test_an_advisor_answers_without_a_model(connect, serve):
    server, log = serve(), []
    canned = Advisor(before=lambda request, context: Completion('{"n": 1}'))
    outer = Advisor(after=lambda reply, context: log.append(reply.model_id))
    client = connect(chain(server), advisors=[outer, canned, Tag("inner", log)])
    reply = client.chat("hi", output=dict)
    with client.stream("hi") as stream:
        assert list(stream) == ['{"n": 1}']
    assert (reply.output, reply.cost, server.requests) == ({"n": 1}, 0, [])
    assert log == ["advisor:SimpleNamespace"] * 2 and client.container.usage().report().total.calls == 2


def test_each_attempt_is_advised_for_its_own_model(connect, serve):
    cloud, local = serve().always(faults.error(500)), serve("ok")

    def before_attempt(attempt, context):
        if not attempt.local:
            attempt.adjustments.append("hid the name")
            return ChatRequest((Message("user", "hi ***"),))
        attempt.metadata["keptBy"] = attempt.model_id
        return None

    advisor = Advisor(
        before_attempt=before_attempt, after_attempt=lambda c, a, _: replace(c, text=a.model_id)
    )
    reply = connect(chain(cloud, local, runtimes={"on-a": {"local": False}}), advisors=[advisor]).chat(
        "hi Ann"
    )
    assert (sent(cloud), sent(local), reply.text, reply.metadata["keptBy"]) == (
        ["hi ***"],
        ["hi Ann"],
        "b",
        "b",
    )
    assert [attempt.adjustments for attempt in reply.attempts] == [("hid the name",), ()]


def test_after_attempt_can_send_a_call_on_to_the_next_model(connect, serve):
    def after_attempt(completion, attempt, context):
        if completion.text == "bad":
            raise registry.InvalidOutputError("not good enough")

    reply = connect(chain(serve("bad"), serve()), advisors=[Advisor(after_attempt=after_attempt)]).chat("hi")
    assert kinds(reply) == [("a", "invalid_output"), ("b", None)]


def test_a_stream_filter_may_hold_text_back_and_starts_afresh_on_failover(connect, serve):
    class Shout:
        text = ""

        def feed(self, delta):
            self.text += delta.text
            return ()

        def flush(self):
            return [TextDelta(self.text.upper())]

    cut = serve("lost words here").always(faults.cut(2))
    client = connect(chain(cut, serve("one two")), advisors=[Advisor(stream_filter=lambda *_: Shout())])
    with client.stream("hi") as stream:
        assert list(stream) == ["ONE TWO"]


def test_guards_judge_what_advisors_have_made_of_a_request(connect, serve):
    def pad(attempt, context):
        return ChatRequest((Message("user", "x" * 100_000),))

    models = {"a": {"capabilities": {"context-window": 1000}}, "b": {"price": {"input": 1, "output": 0}}}
    settings = chain(serve(), serve(), serve(), models=models, **{"monthly-usd": Decimal("0.01")})
    client = connect(settings, advisors=[Advisor(before_attempt=pad)])
    assert client.chat("hi").model_id == "c"
    assert client.container.usage().recent()[0].passed_over == (("a", "context_length"), ("b", "budget"))


@pytest.mark.parametrize(("callers", "advisors"), [(True, False), (False, True)])
def test_an_advisor_can_tighten_local_only_and_never_lift_it(connect, serve, callers, advisors):
    advisor = Advisor(before=lambda request, context: setattr(context, "local_only", advisors))
    client = connect(chain(serve(), serve(), runtimes={"on-a": {"local": False}}), advisors=[advisor])
    context = ExecutionContext(local_only=callers)
    assert client.chat("hi", context).model_id == "b" and context.local_only is callers


def test_an_advisor_that_fails_stops_the_call(connect, serve):
    server = serve()
    client = connect(chain(server), advisors=[Advisor(before_attempt=lambda *_: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        client.chat("hi")
    with pytest.raises(registry.ConfigError, match="returned a str"):
        connect(chain(server), advisors=[Advisor(before=lambda *_: "text")]).chat("hi")
    assert server.requests == []


def test_an_async_advisor_is_held_to_the_calls_deadline(connect, serve):
    advisor = Advisor(before=lambda *_: asyncio.sleep(5))
    with pytest.raises(registry.RequestTimeoutError):
        connect(chain(serve()), advisors=[advisor]).chat("hi", ExecutionContext(timeout_ms=20))


def test_embeddings_are_advised_too(connect, serve):
    def before_embedding(request, context):
        return [[1.0]] if request.texts == ("known",) else registry.EmbeddingRequest(("changed",))

    server, seen = serve(), []
    advisor = Advisor(before_embedding=before_embedding, after_embedding=lambda e, _: seen.append(e.model_id))
    client = connect({**chain(dead(serve()), server, models=EMBEDDER), "layer1": "a"}, advisors=[advisor])
    assert client.embed("known").vectors == [[1.0]]
    client.embed("new")
    assert ([request.body["input"] for request in server.requests], seen) == ([["changed"]], ["b"])


@pytest.mark.parametrize("advisor", [Tag, object(), lambda request, context: None])
def test_what_is_no_advisor_is_refused(advisor):
    with pytest.raises(registry.ConfigError, match="An advisor is an object"):
        create_container(advisors=[advisor])
