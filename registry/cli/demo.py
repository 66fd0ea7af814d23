"""`modelreg demo`"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.padding import Padding

from registry.cli import calls, terminal
from registry.cli.figures import counted
from registry.cli.sandbox import sandbox
from registry.client.clients import Client
from registry.container import RegistryContainer
from registry.core.context import ExecutionContext
from registry.core.errors import RegistryError
from registry.testing import FaultServer

_LAYERS = """\
layer1: {model: small, backup: spare}
layer2: {model: large}
"""
_SERVERS = """\
runtimes:
  gpu1: {{provider: ollama, base-url: "{gpu1}"}}
  gpu2: {{provider: ollama, base-url: "{gpu2}"}}
  cloud: {{provider: openai, base-url: "{cloud}/v1", local: false}}
models:
  small: {{runtime: gpu1}}
  spare: {{runtime: gpu2}}
  coder: {{runtime: gpu2, aliases: [code]}}
  large: {{runtime: cloud, price: {{input: 2.5, output: 10}}}}
"""
_RELOAD_PATIENCE_SECONDS = 10


@click.command("demo")
def command() -> None:
    """See tiers, an override, an outage and a live edit. Needs no keys or servers.

    It runs against stand-in servers on this machine, reads none of your files or variables, and leaves
    no file behind.
    """
    terminal.show_warnings()
    with (
        FaultServer("A stand-in answer from gpu1.") as gpu1,
        FaultServer("A stand-in answer from gpu2.") as gpu2,
        FaultServer("A stand-in answer from the cloud.") as cloud,
        sandbox(_LAYERS + _SERVERS.format(gpu1=gpu1.url, gpu2=gpu2.url, cloud=cloud.url), {}) as (app, file),
    ):
        _tour(app, file, gpu1, cloud)


def _tour(container: RegistryContainer, file: Path, gpu1: FaultServer, cloud: FaultServer) -> None:
    client = container.client()
    terminal.show(
        "The client is the real one. The servers are stand-ins on this machine,\n"
        "with canned answers: no model runs, and nothing is spent.",
        *terminal.section("application.yml", terminal.styled((_LAYERS.rstrip(), "cyan"))),
    )
    _scene("1. Code asks for a tier, and YAML names the model", _ask(client, tier=1), _ask(client, tier=2))
    _scene("2. One request prefers another model", _ask(client, tier=1, preferred_model="code"))
    gpu1.stop()
    _scene("3. gpu1 goes down, and the backup answers", _ask(client, tier=1))
    before = len(cloud.requests)
    kept = _ask(client, tier=2, local_only=True)
    sent = counted(len(cloud.requests) - before, "request")
    _scene("4. A local-only prompt passes over the cloud", kept, f"The cloud received {sent}.")
    seconds = _edit(container, file)
    edit = terminal.styled(("layer2: {model: coder}", "cyan"), f" is in force after {seconds:.1f} s")
    _scene("5. The file is edited, and the same client follows it", edit, _ask(client, tier=2))
    terminal.show("", terminal.styled("Now with your own models: ", ("modelreg init", "bold")))


def _scene(title: str, *blocks: RenderableType) -> None:
    terminal.show(*terminal.section(title, *blocks))


def _ask(client: Client, **fields: Any) -> RenderableType:
    arguments = ", ".join(f"{name}={value!r}" for name, value in fields.items())
    call = terminal.styled((f"client.chat(prompt, ExecutionContext({arguments}))", "cyan"))
    try:
        reply = client.chat("Hello", ExecutionContext(**fields))
    except RegistryError as error:
        return Group(call, Padding.indent(terminal.styled((error, "yellow")), 2))
    lines = (calls.who_lost(reply), "yellow"), (reply.text, ""), (calls.who_answered(reply), "dim")
    return Group(call, *(Padding.indent(terminal.styled(line), 2) for line in lines if line[0]))


def _edit(container: RegistryContainer, file: Path) -> float:
    """Returns how long the running registry took to notice."""
    registry, started = container.registry(), time.monotonic()
    before = registry.snapshot()
    edited = file.read_text(encoding="utf-8").replace("{model: large}", "{model: coder}")
    file.write_text(edited, encoding="utf-8")
    while registry.snapshot() is before:
        if time.monotonic() - started > _RELOAD_PATIENCE_SECONDS:
            raise RegistryError(f"The edit of {file} was not noticed.")
        time.sleep(0.05)
    return time.monotonic() - started
