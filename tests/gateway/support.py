"""A client for the gateway, and upstream answers that a test can hold open."""

import asyncio
import faulthandler
import json
import socket
import time
from threading import Thread

import httpx
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from registry.testing.dialects import OpenAiDialect
from registry.testing.faults import Act

CHAT = "/v1/chat/completions"
ANSWER = "This is a stand-in answer."
PAID = {"price": {"input": 0, "output": 1000}}
"""A dollar for a thousand output tokens."""


def question(model="layer1", **fields):
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}], **fields}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def keys(**limits):
    """Gateway settings in which the key named N has the secret `N-secret`."""
    return {"keys": {name: {"key": f"{name}-secret", **more} for name, more in limits.items()}}


class Host:
    """An application's own uvicorn on a thread, serving whichever application is in `app`."""

    app = None

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            self,
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            proxy_headers=False,
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)
        self.loop = asyncio.new_event_loop()
        self._thread = Thread(target=self.loop.run_until_complete, args=(self._server.serve([listener]),))
        self._thread.start()

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
        self.loop.close()


class Web(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=60, verify=False)  # Plain HTTP: no certificates to load.
        self.url = url
        self.port = httpx.URL(url).port

    def send(self, request, **options):
        try:
            return super().send(request, **options)
        except httpx.ReadTimeout:
            faulthandler.dump_traceback(2)  # Shows where a gateway in this process is stuck.
            raise

    def chat(self, model="layer1", *, key=None, headers=None, **fields):
        return self.post(CHAT, json=question(model, **fields), headers=bearer(key) | (headers or {}))

    def embed(self, model="e", *, key=None, **fields):
        return self.post("/v1/embeddings", json={"model": model, "input": "x", **fields}, headers=bearer(key))

    def begin(self, **fields):
        """A socket on which a chat has been sent, and nothing read."""
        body = json.dumps(question(**fields)).encode()
        return self.begin_raw(b"content-length: %d\r\n\r\n%b" % (len(body), body))

    def begin_raw(self, rest):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        connection.sendall(head.encode() + rest)
        return connection

    def await_workers(self, count):
        """For a gateway that was launched, which announces itself once its first worker listens."""

        def listeners():
            workers = psutil.Process(self.process.pid).children()
            return sum(
                each.status == psutil.CONN_LISTEN for w in workers for each in w.net_connections("tcp")
            )

        until(lambda: listeners() >= count)

    def metric(self, name, key=None, **labels):
        """The sum of the samples that have these labels."""
        text = self.get("/metrics", headers=bearer(key)).raise_for_status().text
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        return sum(
            s.value for s in samples if s.name == f"modelreg_{name}" and labels.items() <= s.labels.items()
        )


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


def events(body):
    data = [each.removeprefix("data: ") for each in body.split("\n\n") if each]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def text_of(chunks):
    choices = [choice for chunk in chunks if chunk != "[DONE]" for choice in chunk.get("choices", ())]
    return "".join(choice["delta"].get("content", "") for choice in choices)


def streamed(words):
    """Takes each word from the iterable only when the last has been sent."""
    dialect = OpenAiDialect()

    def packets():
        yield from map(dialect.word, words)
        yield from dialect.ending(Act())

    return Act(packets=packets(), headers={"content-type": dialect.stream_type})


def held_open(release):
    """A cue that streams "Hello", and " world" once the event is set."""

    def words():
        yield "Hello"
        release.wait(120)
        yield " world"

    return lambda request: streamed(words())


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def write_config(path, settings):
    """As an editor saves: by renaming over the file."""
    draft = path.with_suffix(".draft")
    draft.write_text(settings if isinstance(settings, str) else json.dumps(settings))
    draft.replace(path)
    return path


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0
