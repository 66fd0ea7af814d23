"""Plants secrets, has a server quote them in every way it can, and searches all that modelreg gives out."""

import json
import logging
import traceback
from base64 import b64encode
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import quote

import pytest
import yaml
from click.testing import CliRunner

from registry import ExecutionContext, RegistryError, create_container
from registry.cli import main
from registry.pipeline import Pipeline, RunStoppedError
from registry.testing import faults
from tests.advisors.support import fleet
from tests.fleet import chain

# No vendor's prefix, so that only knowing a secret can hide it, and characters that JSON and URLs escape.
KEY, HEADER, PASSWORD, STORE_PASSWORD = (
    "{:.16}/+{:.16}=".format(*(sha256(bytes([n, half])).hexdigest() for half in (0, 1))) for n in range(4)
)
LOGIN = b64encode(f"me:{PASSWORD}".encode()).decode()
PIECES = {
    secret[start : start + 12]
    for secret in (KEY, HEADER, PASSWORD, STORE_PASSWORD, LOGIN)
    for start in range(len(secret) - 11)
}


def http(status, body, *headers):
    return "\r\n".join([f"HTTP/1.1 {status} X", "connection: close", *headers, "", body])


def events(*data):
    return http(200, "".join(f"data: {each}\n\n" for each in data), "content-type: text/event-stream")


def complaint(text):
    return json.dumps({"error": {"message": text}})


WORD = json.dumps({"choices": [{"index": 0, "delta": {"content": "Hi"}}]})
ECHOES = {
    "401": lambda said: http(401, complaint(said)),
    "error in a 200": lambda said: http(200, complaint(said)),
    "error in a stream": lambda said: events(WORD, complaint(said)),
    "unreadable event": lambda said: events(WORD, said),
    "unreadable body": lambda said: http(200, said),
    "finish reason": lambda said: http(
        200, json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": said}]})
    ),
    "redirect": lambda said: http(302, "", f"location: /login?from={said}"),
    "page": lambda said: http(502, f"<html><title>Blocked: {said}</title>"),
    "long text": lambda said: http(502, said * 500),
    "JSON inside a message": lambda said: http(400, complaint(json.dumps([said]).replace("/", "\\/"))),
    "URL inside a message": lambda said: http(400, complaint(f"No route to /?key={quote(said, safe='')}")),
    "first characters": lambda said: http(401, complaint(f"Wrong key: {said.split()[-1][:20]}...")),
    "status line": lambda said: f"{said}\r\n\r\n",
    "header": lambda said: http(200, "", said),
}


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        said = " ".join(
            [value for value in self.headers.values() if leaks(value)] + [PASSWORD] * self.logs_in
        )
        self.server.heard.append(said)
        self.wfile.write(self.server.echo(said).encode())

    do_GET = do_POST

    @property
    def logs_in(self):
        return LOGIN in str(self.headers)


@pytest.fixture(params=ECHOES)
def echo(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.echo, server.heard = ECHOES[request.param], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def planted(echo, backup):
    """Model a has a key and a secret header, b has a password in its address, and c answers."""
    with_password = echo.url.replace("//", f"//me:{quote(PASSWORD, safe='')}@")
    return chain(
        echo,
        echo,
        backup,
        layer={"fail-over-on": ["authentication"]},
        runtimes={
            "on-a": {"api-key": KEY, "headers": {"x-team": HEADER}},
            "on-b": {"base-url": with_password},
        },
        state="state.db",
    )


def leaks(*outputs):
    """Each line that holds twelve characters of a secret."""
    lines = "\n".join(map(str, outputs)).splitlines()
    return [line[:300] for line in lines if any(piece in line for piece in PIECES)]


def exposed(error):
    """All that a log or an error tracker could take from an exception, hidden context included."""
    while error:
        yield from (repr(error), vars(error), *traceback.format_exception(error))
        error = error.__cause__ or error.__context__


def files_written():
    return [file.read_bytes() for file in Path().iterdir() if file.suffix != ".yml"]


def test_calls_give_out_no_secret(connect, serve, echo, span_exporter, caplog):
    caplog.set_level(logging.DEBUG)
    backup, outputs = serve(), []
    client = connect(planted(echo, backup), observers=[outputs.append])

    def stream():
        with client.stream("hi") as answer:
            return list(answer), answer.reply

    outputs.append(client.chat("hi"))
    backup.stop()
    for call in (stream, lambda: client.chat("hi"), lambda: client.container.directory().list_models("on-a")):
        with pytest.raises(RegistryError) as caught:
            call()
        outputs += exposed(caught.value)
    outputs += [client.container.directory().check(), client.container.usage().recent()]
    outputs += [span.to_json() for span in span_exporter.get_finished_spans()]

    assert all(secret in str(echo.heard) for secret in (KEY, HEADER, LOGIN))
    assert span_exporter.get_finished_spans() and caplog.text
    assert not leaks(*outputs, caplog.text, *files_written())


def test_a_pipeline_keeps_no_secret(serve, echo, clock):
    backup, pipeline = serve(), Pipeline("one")

    @pipeline.step()
    def ask(run):
        return run.client.chat("hi").text

    backup.stop()
    container = create_container(settings=planted(echo, backup), clock=clock)
    with container.client():
        with pytest.raises(RunStoppedError) as stopped:
            pipeline.run(container, "hi", run_id="1")
        backup.start()
        receipt = pipeline.run(container, "hi", run_id="1").receipt
        assert receipt.switches and not leaks(*exposed(stopped.value), receipt.to_json(), *files_written())


def printed(settings, monkeypatch):
    """By every command that reads the configuration."""
    monkeypatch.setattr(logging.getLogger("modelreg"), "handlers", [])
    Path("application.yml").write_text(yaml.safe_dump(settings))
    Path("in.jsonl").write_text('{"prompt": "hi"}')
    reports = ["chat hi", "explain", "check --warm-up", "models", "models --available", "usage"]
    for command in (*reports, *(f"{each} --json" for each in reports), "batch in.jsonl -o out.jsonl"):
        yield CliRunner().invoke(main, command, catch_exceptions=False).output


def test_no_command_prints_a_secret(serve, echo, monkeypatch):
    outputs = list(printed(planted(echo, serve()), monkeypatch))
    assert "Fell back" in outputs[0] or "incomplete" in outputs[0]
    assert not leaks(*outputs, *files_written())


@pytest.mark.parametrize("address", ["redis://:{}@127.0.0.1:{}", "redis://127.0.0.1:{1}?password={0}"])
@pytest.mark.parametrize("accepted", [STORE_PASSWORD, "another"], ids=["right", "wrong"])
def test_nothing_shows_the_password_of_redis(serve, redis_server, monkeypatch, caplog, address, accepted):
    caplog.set_level(logging.DEBUG)
    redis_server.restart("--requirepass", accepted)
    state = address.format(quote(STORE_PASSWORD, safe=""), redis_server.port)
    settings = chain(serve(), models={"a": {"price": {"input": 1, "output": 1}, "monthly-usd": 1}})
    outputs = list(printed({**settings, "state": state}, monkeypatch))
    assert ("Answered by" in outputs[0]) == (accepted == STORE_PASSWORD)
    redis_server.stop()
    with pytest.raises(RegistryError) as caught:
        create_container().usage().report()
    assert not leaks(*outputs, *exposed(caught.value), caplog.text, *files_written())


@pytest.mark.parametrize("rule", ["mask", "keep-local"])
def test_an_error_in_which_a_local_server_quotes_the_prompt_holds_no_identifier(connect, serve, rule):
    cloud = serve().always(faults.error(400))
    local = serve().always(lambda request: faults.error(400, f"bad {request.body['messages']}"))
    client = connect(fleet(cloud, local, identifiers=rule))
    with pytest.raises(RegistryError) as raised:
        client.chat("Jane Roe is at jane@example.org", ExecutionContext(identifiers=["Jane Roe"]))
    assert "[TERM_1] is at [EMAIL_1]" in raised.value.attempts[-1].error
    assert "jane" not in "".join(traceback.format_exception(raised.value, limit=0)).lower()
