import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from tests.llamacpp_server import real_llamacpp  # noqa: F401


@pytest.fixture
def endpoint():
    """A loopback server that keeps each request's raw bytes and gives its `replies` in turn.

    A reply is JSON, bytes, or a status with either. The last one is repeated.
    """
    state = SimpleNamespace(replies=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            state.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            reply = state.replies.pop(0) if len(state.replies) > 1 else state.replies[0]
            status, content = reply if isinstance(reply, tuple) else (200, reply)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield state
        server.shutdown()
