"""A stand-in model server on loopback that fails in the ways that real ones do."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Condition, Thread
from typing import Self

from registry.testing.fault_handler import FaultHandler, ReceivedRequest
from registry.testing.faults import Act

Step = Act | Callable[[ReceivedRequest], Act]
"""What to do with a request, or a function that decides that from it."""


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
        (listener, acceptor), self._listener = self._listener, None
        # Only a connection wakes `accept` on every system. The server's end closes first, and so lingers
        # for a minute: until then no other server is given this port, to answer in this one's place.
        with socket.create_connection(("127.0.0.1", self._port)):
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
                return connection.close()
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
