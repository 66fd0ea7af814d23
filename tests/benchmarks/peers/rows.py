"""What is compared, and with whom."""

from dataclasses import dataclass, field

from tests.benchmarks.peers.entrants import Calls, Command, Gateway

OURS = "modelreg"
NAMES = {
    "modelreg": OURS,
    "tensorzero": "TensorZero",
    "openai": "openai SDK",
    "litellm": "LiteLLM",
    "litellmrust": "LiteLLM in Rust",
    "liter": "liter-llm",
    "portkey": "Portkey",
    "vllmrouter": "vllm-router",
    "aiohttp": "bare aiohttp",
    "httpx": "bare httpx",
    "httpxtransport": "bare httpx transport",
}


@dataclass
class Line:
    title: str
    unit: str = "µs"
    figure: str = "cpu"


@dataclass
class Row:
    """Its entrants take turns, so that a change in the machine's pace meets them all."""

    entrants: dict
    lines: list[Line]
    effort: float = 1
    """Scales the length of a round."""
    results: dict = field(default_factory=dict)
    """By entrant: the figures of each round, or why it could not run."""


def _each(kind, subjects, **fields):
    return {NAMES[subject]: kind(subject, **fields) for subject in ("modelreg", *subjects.split())}


def _crowd(at_once):
    return Row(
        _each(Calls, "tensorzero aiohttp", at_once=at_once, delay=0.05),
        [Line(f"a call, {at_once:,} at once, 50 ms upstream")],
        effort=1.5,
    )


def _chunks(title, **fields):
    entrants = _each(Calls, "openai tensorzero litellm liter aiohttp", method="stream", at_once=8, **fields)
    return Row(entrants, [Line(f"a streamed chunk, {title}")], effort=0.5)


def _budget(title, **fields):
    ours = Calls("modelreg", settings={"monthly-usd": 1_000_000}, **fields)
    return Row(
        {OURS: ours, "openai SDK": Calls("openai", **fields)},
        [Line(f"a call under a budget, {title}")],
    )


def _gateway(title, protocol):
    entrants = _each(Gateway, "portkey litellm" + " vllmrouter" * (protocol == "chat"), protocol=protocol)
    return Row(entrants, [Line(f"a gateway request, {title}")], effort=2)


def _command(title, ours, peer, imports):
    entrants = {OURS: ours, peer: Command("python", ("-c", f"import {imports}"))}
    return Row(entrants, [Line(title, "ms")], effort=0.5)


_SYNC = {"method": "chat", "at_once": 1}
_NO_BREAKER = {"breaker": {"failure-threshold": 10**9}}

ROWS = {
    "async": Row(
        _each(Calls, "tensorzero litellm liter openai aiohttp"),
        [Line("a call, async, 64 at once")],
    ),
    "messages": Row(
        _each(Calls, "litellmrust", protocol="messages"),
        [Line("the same in Anthropic's protocol")],
    ),
    "512": _crowd(512),
    "2000": _crowd(2000),
    "sync": Row(
        _each(Calls, "openai tensorzero litellm httpx httpxtransport", **_SYNC),
        [Line("a call, sync")],
    ),
    "threads": Row(
        _each(Calls, "openai", method="chat", at_once=256, delay=0.05),
        [Line("a call, 256 threads, 50 ms upstream")],
        effort=1.5,
    ),
    "burst": _chunks("500 in one burst", chunks=500),
    "packets": _chunks("100, one a packet", chunks=100, gap=0.004),
    "failover": Row(
        _each(Calls, "tensorzero openai litellm aiohttp", primary="failing", settings=_NO_BREAKER),
        [Line("a call with one failover")],
    ),
    "breaker": Row(
        {OURS: Calls("modelreg", primary="resting"), "modelreg with it closed": Calls("modelreg")},
        [Line("a call past an open breaker")],
        effort=2,
    ),
    "budget": _budget("async"),
    "budget-sync": _budget("sync", **_SYNC),
    "cold": Row(
        _each(Command, "litellm openai tensorzero httpx"),
        [
            Line("import and first call", "ms"),
            Line("the same, in peak memory", "MB", "memory"),
        ],
        effort=0.5,
    ),
    "gateway": _gateway("Chat Completions", "chat"),
    "gateway-responses": _gateway("Responses", "responses"),
    "gateway-messages": _gateway("Messages", "messages"),
    "help": _command(
        "`modelreg --help`", Command("modelreg", ("--help",), "Usage"), "importing click", "click"
    ),
    "explain": _command(
        "`modelreg explain`",
        Command("modelreg", ("explain", "--tier", "1"), "model0"),
        "importing four libraries",
        "dependency_injector.containers, pydantic_settings, yaml, httpx",
    ),
}
