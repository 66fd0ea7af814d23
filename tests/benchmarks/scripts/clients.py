"""The same calls in each library. Each class imports its own, since no environment holds them all.

`urls` are tried in order. As a script, `clients.py SUBJECT CONFIG URL` makes one call and prints the answer.
"""

import json
import sys
from functools import cached_property, partial

MODEL = "gpt-4o-mini"
MODELS = {"chat": MODEL, "responses": MODEL, "messages": "claude-haiku-4-5"}
"""By the protocol that the stub speaks."""
KEY = "sk-dummy-for-the-stub"
MESSAGES = [{"role": "user", "content": "What is the normal range of serum potassium in an adult?"}]
ANSWER = "It is about 3.5 to 5.0 mmol/L, depending on the laboratory."

_HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class Subject:
    def __init__(self, config, urls):
        self.config, self.urls = config, urls

    def flush(self):
        """Does the work that calls have put off. It is measured with them."""

    def audit(self, calls):
        """Checks what all calls so far have left behind. It is not measured."""


class Modelreg(Subject):
    def __init__(self, config, urls):
        from registry import ExecutionContext, create_container

        self.container = create_container(config)
        self.context = ExecutionContext
        self.flush = self.container.flush

    client = cached_property(lambda self: self.container.client())
    async_client = cached_property(lambda self: self.container.async_client())

    def chat(self):
        return self._priced(self.client.chat(MESSAGES, self.context(tier=1)))

    async def chat_async(self):
        return self._priced(await self.async_client.chat(MESSAGES, self.context(tier=1)))

    async def stream(self):
        async with self.async_client.stream(MESSAGES, self.context(tier=1)) as stream:
            return "".join([text async for text in stream])

    def audit(self, calls):
        total = self.container.usage().report().total
        assert total.calls == calls and total.cost > 0, f"{calls} calls were made, but the ledger has {total}"

    def _priced(self, reply):
        assert reply.cost and reply.metadata["selectedModelId"], "a reply lacks its cost or metadata"
        return reply.text


class TensorZero(Subject):
    @cached_property
    def client(self):
        from tensorzero import TensorZeroGateway

        return TensorZeroGateway.build_embedded(config_file=self.config)

    @cached_property
    def async_client(self):
        from tensorzero import AsyncTensorZeroGateway

        return AsyncTensorZeroGateway.build_embedded(config_file=self.config, async_setup=False)

    def chat(self):
        return self.client.inference(model_name="chain", input={"messages": MESSAGES}).content[0].text

    async def chat_async(self):
        reply = await self.async_client.inference(model_name="chain", input={"messages": MESSAGES})
        return reply.content[0].text

    async def stream(self):
        stream = await self.async_client.inference(
            model_name="chain", input={"messages": MESSAGES}, stream=True
        )
        return "".join([block.text async for chunk in stream for block in chunk.content])


class LiteLLM(Subject):
    def __init__(self, config, urls):
        import litellm

        litellm.telemetry, litellm.suppress_debug_info = False, True
        models = litellm_models(urls)
        backups = [model["model_name"] for model in models[1:]]
        self.router = litellm.Router(
            models, fallbacks=[{"model0": backups}] if backups else [], num_retries=0, disable_cooldowns=True
        )

    def chat(self):
        return self.router.completion("model0", MESSAGES).choices[0].message.content

    async def chat_async(self):
        return (await self.router.acompletion("model0", MESSAGES)).choices[0].message.content

    async def stream(self):
        return await _text_of(await self.router.acompletion("model0", MESSAGES, **_STREAM))


class LiteLLMRust(Subject):
    """LiteLLM hands Anthropic's Messages to its Rust core. This is its direct call, with no Router."""

    def __init__(self, config, urls):
        import litellm
        from litellm.rust_bridge import catalog

        route = catalog.RouteContext(catalog.Route.MESSAGES, "anthropic", target=catalog.Target.MESSAGES)
        assert catalog.decision(route).name == "RUST_REQUIRED", "Python could serve these calls"
        self.create = litellm.anthropic.messages.acreate
        self.options = litellm_models(urls, "messages")[0]["litellm_params"]

    async def chat_async(self):
        reply = await self.create(messages=MESSAGES, max_tokens=100, **self.options)
        return reply["content"][0]["text"]


class Liter(Subject):
    """liter-llm: a client in Rust, with no routing."""

    def __init__(self, config, urls):
        import liter_llm
        from liter_llm._internal_bindings import ChatCompletionRequest  # Its clients take no other.

        self.client = liter_llm.create_client(KEY, urls[0], max_retries=0)
        self.request = lambda **fields: ChatCompletionRequest.from_json(
            json.dumps({"model": MODEL, "messages": MESSAGES, **fields})
        )

    async def chat_async(self):
        return str((await self.client.chat(self.request())).choices[0].message.content)

    async def stream(self):
        return await _text_of(self.client.chat_stream(self.request(**_STREAM)))


class OpenAI(Subject):
    def __init__(self, config, urls):
        import openai

        self.sdk, self.urls = openai, urls

    completions = cached_property(lambda self: self._open(self.sdk.OpenAI)[0])
    chain = cached_property(lambda self: self._open(self.sdk.AsyncOpenAI))

    def chat(self):
        return self.completions.create(model=MODEL, messages=MESSAGES).choices[0].message.content

    async def chat_async(self):
        for completions in self.chain:
            try:
                return (await completions.create(model=MODEL, messages=MESSAGES)).choices[0].message.content
            except self.sdk.InternalServerError:
                continue
        return None

    async def stream(self):
        return await _text_of(await self.chain[0].create(model=MODEL, messages=MESSAGES, **_STREAM))

    def _open(self, kind):
        return [kind(base_url=url, api_key=KEY, max_retries=0).chat.completions for url in self.urls]


class _Floor(Subject):
    """HTTP and JSON alone: what modelreg's transport costs before modelreg does anything."""

    def __init__(self, config, urls):
        import msgspec

        self.encode, self.decode = msgspec.json.encode, msgspec.json.decode
        self.urls = [f"{url}/chat/completions" for url in urls]

    def request(self, **fields):
        return self.encode({"model": MODEL, "messages": MESSAGES, **fields})

    def text(self, body):
        return self.decode(body)["choices"][0]["message"]["content"]


class Httpx(_Floor):
    @cached_property
    def client(self):
        import httpx

        return httpx.Client(headers=_HEADERS)

    def chat(self):
        return self.text(self.client.post(self.urls[0], content=self.request()).content)


class HttpxTransport(_Floor):
    """Without the client's cookies, redirects and URL handling, as modelreg uses it."""

    def __init__(self, config, urls):
        import httpx

        super().__init__(config, urls)
        self.transport = httpx.HTTPTransport()
        self.build = partial(httpx.Request, "POST", httpx.URL(self.urls[0]), headers=_HEADERS)

    def chat(self):
        return self.text(self.transport.handle_request(self.build(content=self.request())).read())


class Aiohttp(_Floor):
    @cached_property
    def session(self):
        import aiohttp

        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=_HEADERS)

    async def chat_async(self):
        for url in self.urls:
            async with self.session.post(url, data=self.request()) as response:
                body = await response.read()
            if response.ok:
                return self.text(body)
        return None

    async def stream(self):
        pieces, rest = [], b""
        async with self.session.post(self.urls[0], data=self.request(**_STREAM)) as response:
            async for data in response.content.iter_any():
                *events, rest = (rest + data).split(b"\n\n")
                for event in events:
                    if event != b"data: [DONE]" and (choices := self.decode(event[6:])["choices"]):
                        pieces.append(choices[0]["delta"].get("content", ""))
        return "".join(pieces)


def litellm_models(urls, protocol="chat"):
    vendor = "anthropic" if protocol == "messages" else "openai"
    shared = {"model": f"{vendor}/{MODELS[protocol]}", "api_key": KEY, "max_retries": 0}
    urls = [url.removesuffix("/v1") for url in urls] if vendor == "anthropic" else urls
    return [
        {"model_name": f"model{n}", "litellm_params": {**shared, "api_base": url}}
        for n, url in enumerate(urls)
    ]


async def _text_of(stream):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])


SUBJECTS = {
    kind.__name__.lower(): kind
    for kind in (Modelreg, TensorZero, LiteLLM, LiteLLMRust, Liter, OpenAI, Httpx, HttpxTransport, Aiohttp)
}

if __name__ == "__main__":
    print(SUBJECTS[sys.argv[1]](sys.argv[2], sys.argv[3:]).chat())
