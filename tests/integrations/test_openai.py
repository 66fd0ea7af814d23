import asyncio
import socket

import instructor
import openai
import pytest
from pydantic import BaseModel, field_validator

from registry import ExecutionContext, InvalidRequestError, use_context
from registry.integrations.openai import async_sdk_client, sdk_client
from registry.testing import ScriptedModel, faults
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
    with pytest.raises(openai.APIError) as caught:
        list(sdk_client(container).with_options(timeout=0.2).chat.completions.create(**HI, stream=stream))
    with pytest.raises(openai.APIError) as async_caught:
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


def test_a_wrong_context_is_named_at_once(build, serve):
    with pytest.raises(InvalidRequestError, match="ExecutionContext"):
        sdk_client(build(chain(serve())), {"local_only": True})


def test_the_sdk_parses_typed_output(build, serve):
    client = sdk_client(build(chain(serve('{"stage": "T1"}'))))
    assert client.chat.completions.parse(**HI, response_format=Stage).choices[0].message.parsed.stage == "T1"
    assert client.responses.parse(model="auto", input="hi", text_format=Stage).output_parsed.stage == "T1"


@pytest.mark.parametrize("mode", ["TOOLS", "JSON", "RESPONSES_TOOLS"])
def test_instructor_validates_and_asks_again(build, serve, mode):
    def answer(stage):
        if mode == "JSON":
            return faults.answer(f'{{"stage": "{stage}"}}')
        return faults.answer("", tool_calls=[("Stage", {"stage": stage})])

    server = serve().script(answer("t1"), answer("T1"))
    client = instructor.from_openai(sdk_client(build(chain(server))), mode=instructor.Mode[mode])
    assert client.create(**HI, response_model=Stage, max_retries=2).stage == "T1"
    assert "use capitals" in str(server.requests[1].body["messages"])
