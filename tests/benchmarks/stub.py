"""A model server that replays prepared replies on loopback, from a process of its own."""

import asyncio
import gc
import json
import multiprocessing
import re
import threading
from dataclasses import dataclass
from http import HTTPStatus

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass
class Route:
    """The first packet is sent after `delay` seconds, and each further one after `gap`."""

    packets: list[bytes]
    delay: float = 0
    gap: float = 0
    hits: int = 0
    last_request: bytes = b""


def whole(value, status=HTTPStatus.OK, delay=0):
    body = json.dumps(value).encode()
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
    return Route([f"{head}content-length: {len(body)}\r\n\r\n".encode() + body], delay)


def streamed(events, gap=0):
    """Each event is one HTTP chunk. With no `gap` they all leave in one write."""
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    lines = [b"data: %b\n\n" % data.encode() for data in (*map(json.dumps, events), "[DONE]")]
    packets = [head, *(b"%x\r\n%b\r\n" % (len(line), line) for line in lines)]
    packets[-1] += b"0\r\n\r\n"
    return Route(packets if gap else [b"".join(packets)], gap=gap)


class Stub:
    def __init__(self, models):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, models), daemon=True)
        self._process.start()
        self._port = self._pipe.recv()
        self._numbers = {}

    def add(self, route):
        """Returns the base URL under which every POST gets this reply."""
        number = self._ask(route)
        self._numbers[url := f"http://127.0.0.1:{self._port}/{number}/v1"] = number
        return url

    def take(self, url):
        """The number of requests since the last time, and the body of the latest."""
        return self._ask(self._numbers[url])

    def close(self):
        self._process.kill()
        self._process.join()

    def _ask(self, message):
        self._pipe.send(message)
        return self._pipe.recv()


class _Connection(asyncio.Protocol):
    def __init__(self, routes, listing):
        self.routes, self.listing = routes, listing
        self.buffer = bytearray()
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        buffer = self.buffer
        buffer += data
        if (start := buffer.find(b"\r\n\r\n") + 4) < 4:
            return
        length = _LENGTH.search(buffer, 0, start)
        if len(buffer) < start + (int(length[1]) if length else 0):
            return
        route = self.routes[int(buffer[6 : buffer.index(b"/", 6)])] if buffer[:4] == b"POST" else self.listing
        route.hits += 1
        route.last_request, self.buffer = buffer[start:], bytearray()
        if route.delay:
            self.loop.call_later(route.delay, self.send, route, 0)
        else:
            self.send(route, 0)

    def send(self, route, position):
        if self.transport.is_closing():
            return
        self.transport.write(route.packets[position])
        if position + 1 < len(route.packets):
            self.loop.call_later(route.gap, self.send, route, position + 1)


def _serve(pipe, models):
    routes, listing = [], whole({"object": "list", "data": [{"id": name} for name in models]})
    loop = asyncio.new_event_loop()
    opening = loop.create_server(lambda: _Connection(routes, listing), "127.0.0.1", 0, backlog=4096)
    pipe.send(loop.run_until_complete(opening).sockets[0].getsockname()[1])
    gc.freeze()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    while True:
        message = pipe.recv()
        if isinstance(message, Route):
            routes.append(message)
            pipe.send(len(routes) - 1)
        else:
            route = routes[message]
            hits, route.hits = route.hits, 0
            pipe.send((hits, route.last_request))
