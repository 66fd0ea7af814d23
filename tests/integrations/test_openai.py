import asyncio
import socket
import threading
from operator import attrgetter

import httpx2
import openai
import pytest
from pydantic import BaseModel, field_validator

from registry import ExecutionContext, InvalidRequestError, use_context
from registry.integrations.openai import async_sdk_client, sdk_client
from registry.testing import ManualClock, ScriptedModel, faults
from tests.fleet import chain

HI = {"model": "auto", "messages": [{"role": "user", "content": "hi"}]}


class Stage(BaseModel):
    stage: str

    @field_validator("stage")
    @classmethod
    def _upper(cls, stage):
        assert stage.isupper(), "use capitals"
        return stage


def test_chat_responses_and_embeddings_say_who_answered(build, serve):
    settings = chain(serve().always(faults.error()), serve("Rest."), serve())
    settings["layer1"]["backups"] = ["b"]
    settings["models"]["c"] |= {"type": "embedding", "primary": True}
    client = sdk_client(build(settings))
    chat, response = client.chat.completions.create(**HI), client.responses.create(model="layer1", input="hi")
    assert (chat.choices[0].message.content, chat.model, response.output_text, response.model) == (
        "Rest.",
        "b",
    ) * 2
    embedded = client.embeddings.create(model="auto", input=["abc"])
    assert (embedded.data[0].embedding, embedded.model) == ([3, 1, 1], "c")


OF_ONE_CALL = ("id", "item_id", "call_id", "created", "created_at", "completed_at")


def described(value):
    """Its classes and values all the way down, without what differs from one call to the next."""
    if isinstance(value, BaseModel):
        fields = {name: each for name, each in value if name not in OF_ONE_CALL}
        return type(value), value.model_fields_set - set(value.model_extra or ()), described(fields)
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    return list(map(described, value)) if isinstance(value, list | openai.Stream) else (type(value), value)


FUNCTION = {"name": "stage", "parameters": Stage.model_json_schema()}
CALLS = {
    "chat": ("chat.completions.create", HI),
    "chat with a tool": (
        "chat.completions.create",
        HI | {"tools": [{"type": "function", "function": FUNCTION}]},
    ),
    "responses": ("responses.create", {"model": "auto", "input": "hi"}),
    "responses with a tool": (
        "responses.create",
        {"model": "auto", "input": "hi", "tools": [{"type": "function", **FUNCTION}]},
    ),
}
CALLS |= {f"{name}, streamed": (path, given | {"stream": True}) for name, (path, given) in CALLS.items()}
CALLS |= {
    "typed chat": ("chat.completions.parse", HI | {"response_format": Stage}),
    "typed responses": ("responses.parse", {"model": "auto", "input": "hi", "text_format": Stage}),
    "embeddings": ("embeddings.create", {"model": "b", "input": "abc"}),
    "embeddings as floats": ("embeddings.create", {"model": "b", "input": "abc", "encoding_format": "float"}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plain_call_gives_what_the_sdk_itself_reads_from_the_raw_response(build, serve, name):
    path, given = CALLS[name]
    calls = [("stage", {"stage": "T1"})] if "tools" in given else []
    server = serve().always(faults.answer('{"stage": "T1"}', tool_calls=calls))
    settings = chain(server, serve())
    settings["layer1"]["backups"], settings["models"]["b"]["type"] = [], "embedding"
    client = sdk_client(build(settings, clock=(clock := ManualClock())))
    plain = attrgetter(path)(client)(**given)
    clock.advance(1)
    raw = attrgetter(path)(client.with_raw_response)(**given)
    assert described(plain) == described(raw.parse()) and raw.headers["x-modelreg-model"] in "ab"


@pytest.mark.parametrize("raw", [False, True])
def test_extra_headers_and_fields_reach_the_registry(build, serve, raw):
    server = serve()
    client = sdk_client(build(chain(server))).with_options(default_headers={"X-Request-ID": "ward-1"})
    create = (client.with_raw_response if raw else client).chat.completions.create
    result = create(**HI, seed=1, extra_body={"seed": 2}, extra_headers={"OpenAI-Beta": openai.omit})
    assert (result.parse() if raw else result)._request_id == "ward-1"
    assert server.requests[0].body["seed"] == 2


def test_what_only_the_sdk_can_do_is_left_to_it(build, serve):
    server, elsewhere = serve("Here."), serve("Elsewhere.")
    client = sdk_client(build(chain(server)))
    client.chat.completions.create(**HI, seed=1, extra_body={"seed": openai.omit})
    assert "seed" not in server.requests[0].body
    assert client.post("/chat/completions", body=HI, cast_to=object)["model"] == "a"
    moved = client.with_options(http_client=openai.DefaultHttpxClient(), base_url=f"{elsewhere.url}/v1")
    assert moved.chat.completions.create(**HI).choices[0].message.content == "Elsewhere."


def test_the_sdks_stream_helpers_work(build, serve):
    client = sdk_client(build(chain(serve("Rest and fluids."))))
    with client.chat.completions.stream(**HI) as chat:
        assert chat.get_final_completion().choices[0].message.content == "Rest and fluids."
    with client.responses.stream(model="auto", input="hi") as response:
        assert response.get_final_response().output_text == "Rest and fluids."


def test_no_socket_is_opened_whatever_the_environment_says(build, serve, monkeypatch):
    elsewhere = serve()
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    container = build({"default-model": "own"}, chat_models={"own": ScriptedModel("Here.")})
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", None)
        patch.setattr(socket, "getaddrinfo", None)
        client = sdk_client(container).with_options(timeout=30)
        assert client.chat.completions.create(**HI).choices[0].message.content == "Here."


@pytest.mark.parametrize(
    ("fault", "raised", "code"),
    [
        (faults.error(429, retry_after=600), openai.RateLimitError, "rate_limit"),
        (faults.error(400), openai.BadRequestError, "bad_request"),
    ],
)
def test_errors_keep_their_kind_and_the_sdk_adds_no_retry(build, serve, fault, raised, code):
    server = serve().always(fault)
    with pytest.raises(raised) as caught:
        sdk_client(build(chain(server))).chat.completions.create(**HI)
    assert caught.value.error_kind == code and len(server.requests) == 1


def test_a_stream_arrives_as_it_is_written_and_closing_hangs_up(build, serve):
    server = serve().script(faults.stall(after=2))
    with sdk_client(build(chain(server))).chat.completions.create(**HI, stream=True) as stream:
        assert next(filter(None, (chunk.choices[0].delta.content for chunk in stream))) == "This"
    assert server.wait_until_idle()


async def test_an_async_stream_likewise(build, serve):
    server = serve().script(faults.stall(after=2))
    async with await async_sdk_client(build(chain(server))).chat.completions.create(
        **HI, stream=True
    ) as stream:
        async for chunk in stream:
            if chunk.choices[0].delta.content:
                break
    assert await asyncio.to_thread(server.wait_until_idle)


def test_another_thread_can_close_a_stream_that_is_being_read(build, serve):
    server = serve().script(faults.stall(after=2))
    stream = sdk_client(build(chain(server))).chat.completions.create(**HI, stream=True, timeout=5)
    threading.Timer(0.1, stream.close).start()
    with pytest.raises(openai.APIError, match="closed before its end"):
        list(stream)
    assert server.wait_until_idle()


async def test_another_task_can_close_a_stream_that_is_being_read(build, serve):
    server = serve().script(faults.stall(after=2))
    client = async_sdk_client(build(chain(server)))
    stream = await client.chat.completions.create(**HI, stream=True, timeout=5)

    async def read():
        return [chunk async for chunk in stream]

    reading = asyncio.create_task(read())
    await asyncio.sleep(0.05)
    await stream.close()
    with pytest.raises(openai.APIError, match="closed before its end"):
        await reading
    assert await asyncio.to_thread(server.wait_until_idle)


def test_a_closed_stream_does_not_pass_as_whole(build, serve):
    client = sdk_client(build(chain(serve().script(faults.stall(after=2)))))
    closed = client.chat.completions.create(**HI, stream=True)
    closed.close()
    with pytest.raises(httpx2.StreamClosed):  # As from the SDK on a real connection.
        list(closed)
    whole = client.chat.completions.create(**HI, stream=True)
    assert list(whole)[-1].choices[0].finish_reason == "stop" and whole.response.is_closed


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_broken_stream_is_an_error(build, serve, api):
    client = sdk_client(build(chain(serve().script(faults.cut(2)))))
    with pytest.raises(openai.APIError, match="broke off") as caught:
        if api == "chat":
            list(client.chat.completions.create(**HI, stream=True))
        else:
            list(client.responses.create(model="auto", input="hi", stream=True))
    assert caught.value.error_kind == "connection"


@pytest.mark.parametrize(
    ("fault", "stream"), [(faults.hang(), False), (faults.hang(), True), (faults.stall(after=2), True)]
)
async def test_the_sdks_timeout_ends_a_call(build, serve, fault, stream):
    container = build(chain(serve().always(fault)))
    with pytest.raises(openai.APITimeoutError, match="SDK's timeout") as caught:
        list(sdk_client(container).with_options(timeout=0.2).chat.completions.create(**HI, stream=stream))
    with pytest.raises(openai.APITimeoutError) as async_caught:
        create = async_sdk_client(container).chat.completions.create
        [each async for each in await create(**HI, stream=stream, timeout=0.2)]
    assert caught.value.error_kind == async_caught.value.error_kind == "timeout"


async def test_requests_that_share_a_client_keep_their_own_rules(build, serve):
    cloud = serve()
    client = async_sdk_client(build(chain(cloud, runtimes={"on-a": {"local": False}})))

    async def ask(local_only):
        with use_context(ExecutionContext(local_only=local_only)):
            return await client.chat.completions.create(**HI | {"model": "a"})

    results = await asyncio.gather(*map(ask, [True, False] * 3), return_exceptions=True)
    assert [isinstance(each, openai.APIError) for each in results] == [True, False] * 3
    assert len(cloud.requests) == 3 and results[0].error_kind == "no_candidate"
    assert results[0].code == "model_not_allowed" and "local-only" in results[0].message


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_that_is_awaited_later_keeps_the_rules_that_it_was_made_under(build, serve, name):
    cloud, (path, given) = serve(), CALLS[name]
    settings = chain(cloud, cloud, runtimes={"on-a": {"local": False}, "on-b": {"local": False}})
    settings["layer1"]["backups"], settings["models"]["b"]["type"] = [], "embedding"
    client = async_sdk_client(build(settings)).with_options(timeout=30)
    with use_context(ExecutionContext(local_only=True)):
        call = attrgetter(path)(client)(**given)
    with pytest.raises(openai.PermissionDeniedError):
        await call
    assert not cloud.requests


def test_a_wrong_context_is_named_at_once(build, serve):
    with pytest.raises(InvalidRequestError, match="ExecutionContext"):
        sdk_client(build(chain(serve())), {"local_only": True})


def test_the_sdk_parses_typed_output(build, serve):
    client = sdk_client(build(chain(serve('{"stage": "T1"}'))))
    assert client.chat.completions.parse(**HI, response_format=Stage).choices[0].message.parsed.stage == "T1"
    assert client.responses.parse(model="auto", input="hi", text_format=Stage).output_parsed.stage == "T1"


@pytest.mark.parametrize("mode", ["TOOLS", "JSON", "RESPONSES_TOOLS"])
def test_instructor_validates_and_asks_again(build, serve, mode):
    instructor = pytest.importorskip("instructor")

    def answer(stage):
        if mode == "JSON":
            return faults.answer(f'{{"stage": "{stage}"}}')
        return faults.answer("", tool_calls=[("Stage", {"stage": stage})])

    server = serve().script(answer("t1"), answer("T1"))
    client = instructor.from_openai(sdk_client(build(chain(server))), mode=instructor.Mode[mode])
    assert client.create(**HI, response_model=Stage, max_retries=2).stage == "T1"
    assert "use capitals" in str(server.requests[1].body["messages"])
