"""Plays one `Act` on one HTTP connection."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import repeat
from typing import TYPE_CHECKING, Any

from registry.testing.dialects import OllamaDialect, OpenAiDialect, ResponsesDialect, words
from registry.testing.faults import Act

if TYPE_CHECKING:
    from registry.testing.fault_server import FaultServer

_PACE_SECONDS = 0.05
_JSON = "application/json"


@dataclass(frozen=True)
class ReceivedRequest:
    """A request that a fault server has received."""

    path: str
    headers: dict[str, str] = field(repr=False)
    body: Any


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
