"""A stand-in model server on loopback that fails in the ways that real ones do."""

from __future__ import annotations

import json
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import repeat
from threading import Condition, Thread
from typing import Any, Self

from registry.testing.dialects import OllamaDialect, OpenAiDialect, ResponsesDialect, words
from registry.testing.faults import Act


@dataclass(frozen=True)
class ReceivedRequest:
    """A request that a fault server has received."""

    path: str
    headers: dict[str, str] = field(repr=False)
    body: Any


Step = Act | Callable[[ReceivedRequest], Act]
"""What to do with a request, or a function that decides that from it."""

_PACE_SECONDS = 0.05
_JSON = "application/json"


class FaultServer:
    """Speaks Ollama's API under /api and OpenAI's everywhere else. It listens from the start."""

    def __init__(self, text: str = "This is a stand-in answer.", models: Sequence[str] = ()) -> None:
        self.text = text
        self.models = list(models)
        self.cloud_models: set[str] = set()
        """Those of `models` that Ollama's list shows as forwarded to a cloud."""
        self.requests: list[ReceivedRequest] = []
        """Chats and embeddings, without health checks, which `listings` counts."""
        self.listings = 0
        self.connections_made = 0
        self._script: deque[Step] = deque()
        self._usual: Step = Act()
        self._changed = Condition()
        self._connections: set[socket.socket] = set()
        self._listener: tuple[socket.socket, Thread] | None = None
        self._port = 0
        self._waker: object = None
        self.start()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}"

    def script(self, *steps: Step) -> Self:
        """What to do with the next requests, one each."""
        self._script.extend(steps)
        return self

    def always(self, step: Step) -> Self:
        """What to do with every request beyond the script."""
        self._usual = step
        return self

    def act_for(self, request: ReceivedRequest) -> Act:
        with self._changed:
            self.requests.append(request)
            step = self._script.popleft() if self._script else self._usual
            self._changed.notify_all()
        return step(request) if callable(step) else step

    def wait_for_requests(self, count: int, timeout: float = 5.0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: len(self.requests) >= count, timeout)

    def wait_until_idle(self, timeout: float = 5.0) -> bool:
        """Whether every client has closed its connection."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._connections, timeout)

    def start(self) -> None:
        """After `stop`, it comes back on the same port."""
        if self._listener is None:
            listener = socket.create_server(("127.0.0.1", self._port), backlog=4096)
            self._port = listener.getsockname()[1]
            self._listener = listener, Thread(target=self._accept, args=(listener,), daemon=True)
            self._listener[1].start()

    def stop(self) -> None:
        """As if killed: open connections break, and new ones are refused."""
        if self._listener is None:
            return
        # Only a connection wakes `accept` on every system. The server's end closes first, and so lingers
        # for a minute: until then no other server is given this port, to answer in this one's place.
        with socket.socket() as waker:
            waker.bind(("127.0.0.1", 0))
            self._waker = waker.getsockname()
            (listener, acceptor), self._listener = self._listener, None
            waker.connect(("127.0.0.1", self._port))
            acceptor.join()
        listener.close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.wait_until_idle(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, address = listener.accept()
            if self._listener is None:
                connection.close()
                if address == self._waker:
                    return
                continue
            self._connections.add(connection)
            self.connections_made += 1
            Thread(target=self._serve, args=(connection, address), daemon=True).start()

    def _serve(self, connection: socket.socket, address: object) -> None:
        try:
            FaultHandler(self, connection, address, None)
        finally:
            connection.close()
            with self._changed:
                self._connections.discard(connection)
                self._changed.notify_all()


class FaultHandler(BaseHTTPRequestHandler):
    """Answers one connection to a fault server, or fails as scripted."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, owner: FaultServer, *args: Any) -> None:
        self._owner = owner
        with suppress(OSError):  # The client left, or the server was stopped.
            super().__init__(*args)

    @property
    def _dialect(self) -> OllamaDialect | OpenAiDialect:
        if self.path.partition("?")[0].endswith("/responses"):
            return ResponsesDialect()
        is_ollama = self.path.startswith("/api/") and not self.path.startswith("/api/v1/")
        return OllamaDialect() if is_ollama else OpenAiDialect()

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet: tests read `requests`."""

    def do_GET(self) -> None:
        self._owner.listings += 1
        self._send(Act(), _JSON, [self._dialect.models(self._owner.models, self._owner.cloud_models)])

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        if len(content := self.rfile.read(length)) < length:
            raise ConnectionAbortedError("The client left in mid-request.")
        body = json.loads(content or b"{}")
        if self.path == "/api/show":  # Free, like a listing, so it is not scripted.
            self._send(Act(), _JSON, [b"{}"])
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        act, dialect = self._owner.act_for(ReceivedRequest(self.path, headers, body)), self._dialect
        text = self._owner.text if act.text is None else act.text
        time.sleep(act.delay)
        if act.mishap in ("drop", "hang"):
            self._leave(wait=act.mishap == "hang")
        elif act.packets is not None:
            self._send(act, _JSON, act.packets)
        elif "input" in body and not isinstance(dialect, ResponsesDialect):
            self._send_whole(act, dialect.embeddings(body["input"], body.get("dimensions")))
        elif body.get("stream"):
            self._send_stream(act, text)
        else:
            self._send_whole(act, dialect.whole(act, text))

    def _send_whole(self, act: Act, body: bytes) -> None:
        replaced = {"error_event": self._dialect.failure, "garbage": b"<html>Bad gateway</html>"}
        if act.mishap in ("cut", "end", "stall", "keep_alive"):
            body = body[: len(body) // 2]
        self._send(act, _JSON, [replaced.get(act.mishap or "", body)], filler=b" ")

    def _send_stream(self, act: Act, text: str) -> None:
        dialect = self._dialect
        content = [dialect.word(word) for word in words(text)]
        before, rest = (
            [*dialect.opening(act), *content[: act.after]],
            [*content[act.after :], *dialect.ending(act)],
        )
        if act.mishap == "garbage":
            rest.insert(0, dialect.frame(b'{"choices": [{"delta": {"cont'))
        elif act.mishap == "error_event":
            rest = [dialect.frame(dialect.failure)]
        elif act.mishap not in (None, "trickle"):
            rest = []
        self._send(act, dialect.stream_type, before + rest, filler=dialect.keep_alive)

    def _send(self, act: Act, content_type: str, packets: Iterable[bytes], filler: bytes = b"") -> None:
        self.send_response(act.status)
        for name, value in {
            "content-type": content_type,
            **act.headers,
            "transfer-encoding": "chunked",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if act.mishap == "trickle":
            self._write((bytes([byte]) for packet in packets for byte in packet), _PACE_SECONDS)
        else:
            self._write(packets, act.word_delay)
        if act.mishap == "keep_alive":
            self._write(repeat(filler), _PACE_SECONDS)
        elif act.mishap in ("cut", "stall"):
            self._leave(wait=act.mishap == "stall")
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _write(self, packets: Iterable[bytes], pause: float) -> None:
        for packet in filter(None, packets):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(packet), packet))
            if pause:
                time.sleep(pause)

    def _leave(self, wait: bool) -> None:
        if wait:
            self.connection.recv(1)
        self.close_connection = True
