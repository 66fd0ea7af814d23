"""Unreliable servers in a process of their own, which write down every request that they serve."""

import json
import multiprocessing
import random
import re
from contextlib import contextmanager

from registry.testing import FaultServer, faults
from tests.benchmarks.availability import ANSWER, FAULTS

MODELS = ["free", "paid", "capped", "vectors"]
FAULT_RATE = 0.06
PLANTED = "zebrafinch"
"""Part of the API key, and of an email address in each prompt."""
_SECONDS_UP_OR_DOWN = 7
_REQUEST_ID = re.compile(r"call-\d+")
_ECHO = re.compile(r"echo ([^']+)")


@contextmanager
def stub(log):
    """Yields four URLs. The server at the first is down for half of the time."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(log, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send("stop")
        process.join()


def _serve(log, pipe):
    with log.open("ab", buffering=0) as sink:

        def cue(request):
            act = _act(request)
            whole = act.mishap is None and act.packets is None
            usage = (len(request.body["input"]), 0) if "input" in request.body else act.usage
            body = str(request.body)
            entry = [_REQUEST_ID.search(body)[0], request.body["model"], whole and usage, PLANTED in body]
            sink.write(json.dumps(entry).encode() + b"\n")
            return act

        servers = [FaultServer(ANSWER, MODELS).always(cue) for _ in range(4)]
        pipe.send([server.url for server in servers])
        while not pipe.poll(_SECONDS_UP_OR_DOWN):
            servers[0].stop()
            pipe.poll(_SECONDS_UP_OR_DOWN)
            servers[0].start()
            for server in servers:
                server.requests.clear()


def _act(request):
    body = request.body
    if random.random() < FAULT_RATE:
        sent = request.headers.get("authorization"), body.get("messages") or body["input"]
        return random.choice(FAULTS) if random.random() < 0.75 else faults.error(500, f"Failed on {sent}")
    usage = random.randint(1, 8), random.randint(1, 30)
    if "tools" in body and body["messages"][-1]["role"] != "tool":
        return faults.answer("", tool_calls=[("double", {"number": 21})], usage=usage)
    if "staging" in str(body):
        return faults.answer('{"stage": "T2"}' if random.random() > FAULT_RATE else "No.", usage=usage)
    echo = _ECHO.search(str(body))
    return faults.answer(echo and echo[1], usage=usage, word_delay=0.002, confidence=random.random())
