"""The official openai SDK and pydantic-ai, given nothing but the gateway's address."""

import asyncio

import anthropic
import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from registry.testing import faults
from registry.testing.dialects import OpenAiDialect
from tests.fleet import chain, dead
from tests.gateway.support import ANSWER, keys

HELLO = [{"role": "user", "content": "Hello"}]
SSE = {"content-type": "text/event-stream"}


class Verdict(BaseModel):
    safe: bool


def sdk(web, key="none"):
    return openai.OpenAI(base_url=f"{web.url}/v1", api_key=key)


def agent(web, **options):
    provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=f"{web.url}/v1", api_key="none"))
    return Agent(OpenAIChatModel("layer1", provider=provider), **options)


def run(agent, prompt="Hello"):
    async def ask():
        async with agent:
            return await agent.run(prompt)

    return asyncio.run(ask())


def stream_by_sdk(web):
    with sdk(web) as client, client.chat.completions.stream(model="layer1", messages=HELLO) as stream:
        return stream.get_final_completion().choices[0].message.content


def stream_by_agent(web, **options):
    async def read():
        async with agent(web, **options) as asked, asked.run_stream("Hello") as result:
            return await result.get_output()

    return asyncio.run(read())


either = pytest.mark.parametrize("read", [stream_by_sdk, stream_by_agent], ids=["openai", "pydantic-ai"])


@either
@pytest.mark.parametrize(
    "fault",
    [faults.error_event(0), faults.keep_alive(0), faults.trickle(), faults.drop()],
    ids=lambda f: f.mishap,
)
def test_a_fault_before_content_is_an_invisible_failover(gateway, serve, clock, read, fault):
    primary = serve().always(lambda request: clock.advance(59.9) or fault)
    web = gateway(chain(primary, serve("From the backup."), layer={"timeout-ms": 60_000}))
    assert read(web) == "From the backup."


@either
@pytest.mark.parametrize(
    "fault",
    [faults.cut(2), faults.cut(2, cleanly=True), faults.stall(2), faults.error_event(2), faults.garbage(2)],
    ids=lambda fault: fault.mishap,
)
def test_a_fault_in_mid_answer_raises(gateway, serve, read, fault):
    limits = {"timeout-ms": 100, "first-token-timeout-ms": 60_000}
    web = gateway(chain(serve().always(fault), serve(), layer=limits))
    with pytest.raises((openai.APIError, ModelAPIError), match="broke off"):
        read(web)


@either
def test_a_backup_can_finish_a_cut_answer(gateway, serve, read):
    servers = serve().always(faults.cut(2)), serve(" a stand-in answer.")
    assert read(gateway(chain(*servers, layer={"stream-recovery": "continue"}))) == ANSWER


@either
def test_odd_framing_changes_no_text(gateway, serve, read):
    text, dialect, upstream = "한\u2028글 \x85🙂", OpenAiDialect(), serve()
    finish, usage, done = dialect.ending(faults.Act())
    web = gateway(chain(upstream))
    for body in (
        (dialect.word(text) + finish + usage + done).replace(b"\n", b"\r\n"),
        dialect.word(text) + finish,
        dialect.word(text) + done,
    ):
        upstream.script(faults.raw(*(bytes([byte]) for byte in body), headers=SSE))
        assert read(web) == text


def test_the_sdk_raises_its_own_errors_and_does_not_retry_in_vain(gateway, serve):
    upstream = serve().always(faults.error(401))
    web = gateway(chain(upstream, gateway=keys(app={})))
    for key, model, raised in [
        ("wrong", "layer1", openai.AuthenticationError),
        ("app-secret", "gpt-4o", openai.NotFoundError),
        ("app-secret", "layer1", openai.InternalServerError),
    ]:
        with sdk(web, key) as client, pytest.raises(raised):
            client.chat.completions.create(model=model, messages=HELLO)
    assert len(upstream.requests) == 1


def test_the_sdks_own_message_can_be_sent_back(gateway, serve):
    upstream = serve().script(faults.answer("", tool_calls=[("check", {"safe": True})]))
    options = {"model": "layer1", "tools": [openai.pydantic_function_tool(Verdict, name="check")]}
    with sdk(gateway(chain(upstream))) as client:
        with client.chat.completions.stream(messages=HELLO, **options) as stream:
            message = stream.get_final_completion().choices[0].message
        [call] = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "yes"}
        answer = client.chat.completions.create(messages=[*HELLO, message, result], **options)
    assert (call.function.parsed_arguments, answer.choices[0].message.content) == (Verdict(safe=True), ANSWER)
    assert [each["role"] for each in upstream.requests[1].body["messages"]] == ["user", "assistant", "tool"]


def test_an_agent_runs_a_tool_and_returns_a_model(gateway, serve):
    def score(host: str) -> int:
        return len(host)

    upstream = serve().script(
        faults.answer("", reasoning="Look first.", tool_calls=[("score", {"host": "abc"})]),
        faults.answer("", tool_calls=[("final_result", {"safe": True})]),
    )
    result = run(agent(gateway(chain(upstream)), tools=[score], output_type=Verdict))
    assert (result.output, result.response.model_name) == (Verdict(safe=True), "a")
    assert upstream.requests[1].body["messages"][-1]["content"] == "3"


@pytest.fixture
def before_ollama(gateway, serve, real_ollama):
    """Its primary is down, so each chat is a failover to the real server."""
    return gateway(
        {
            "layer1": {"model": "down/a", "backup": "smollm2:135m", "options": {"temperature": 0}},
            "runtimes": {
                "down": {"provider": "vllm", "base-url": dead(serve()).url},
                "ollama": {"base-url": real_ollama},
            },
            "models": {"all-minilm": {"runtime": "ollama", "type": "embedding"}},
        }
    )


def test_the_sdk_with_a_real_ollama(before_ollama):
    ask = {"model": "layer1", "messages": HELLO, "max_tokens": 4}
    with sdk(before_ollama) as client:
        whole = client.chat.completions.create(**ask)
        *chunks, last = client.chat.completions.create(
            **ask, stream=True, stream_options={"include_usage": True}
        )
        parsed = client.chat.completions.parse(**ask | {"max_tokens": 60}, response_format=Verdict)
        vectors = client.embeddings.create(model="all-minilm", input=["a cat", "a dog"])
        names = [model.id for model in client.models.list()]

    assert whole.model == last.model == "smollm2:135m"
    assert whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert 0 < last.usage.completion_tokens <= 4
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    assert [sum(x * x for x in each.embedding) for each in vectors.data] == pytest.approx([1, 1], abs=0.01)
    assert "all-minilm" in names


def test_responses_and_messages_with_a_real_ollama(before_ollama):
    with sdk(before_ollama) as client:
        parsed = client.responses.parse(
            model="layer1", input=HELLO, max_output_tokens=60, text_format=Verdict
        )
    claude = anthropic.Anthropic(base_url=before_ollama.url, api_key="none")
    with claude, claude.messages.stream(model="layer1", messages=HELLO, max_tokens=4) as stream:
        message = stream.get_final_message()
    assert (type(parsed.output_parsed), message.model) == (Verdict, "smollm2:135m")
    assert message.content[0].text
    assert 0 < message.usage.output_tokens <= 4 < message.usage.input_tokens


def test_pydantic_ai_with_a_real_ollama(before_ollama):
    result = run(agent(before_ollama, output_type=NativeOutput(Verdict), model_settings={"max_tokens": 60}))
    assert (type(result.output), result.response.model_name) == (Verdict, "smollm2:135m")
    assert stream_by_agent(before_ollama, model_settings={"max_tokens": 4})
