"""`modelreg init`"""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from registry.cli import terminal
from registry.cli.figures import counted
from registry.cli.invocation import Invocation
from registry.cli.sandbox import sandbox
from registry.cli.starter import Findings, look_around, starter_file
from registry.core.errors import InvalidRequestError
from registry.settings.source import USUAL_FILES
from registry.settings.variables import Variables, visible_variables


@click.command("init")
@click.pass_obj
def command(invocation: Invocation) -> None:
    """Write a starter configuration from what is on this machine.

    It goes to config/application.yml, or to the path in --config or MODELREG_CONFIG. Exits 2 if that
    would overwrite or hide a file.

    Ollama's smallest chat model goes on layer 1 and its largest on layer 2, with `local-only` if that
    server is local. Without any, a key for OpenAI, Anthropic or Gemini gives that provider's models.
    Keys are written as placeholders, such as ${OPENAI_API_KEY:}.
    """
    environ = visible_variables()
    named = invocation.config_file or environ.get("MODELREG_CONFIG")
    file = Path(os.path.expanduser(named or USUAL_FILES[0]))  # noqa: PTH111 - Path's can raise
    # A new file in the first of the usual places would silently replace one in another.
    if existing := next(filter(os.path.lexists, [file] if named else USUAL_FILES), None):
        raise InvalidRequestError(
            f"{existing} exists, and is left as it is. To write another: modelreg --config FILE init"
        )
    settings = Variables(environ).ours
    with sandbox("{}", {name: environ[name] for name in environ if name.upper() not in settings}) as (app, _):
        findings = look_around(app, environ)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as stream:
        stream.write(starter_file(findings, Path.cwd()))
    modelreg = f"modelreg --config {shlex.quote(str(file))}" if invocation.config_file else "modelreg"
    _report(findings, file, modelreg)


def _report(findings: Findings, file: Path, modelreg: str) -> None:
    found = counted(len(findings.local_models), "chat model") if findings.reached else "no answer"
    fast, strong = findings.layers
    rows = [
        ("Ollama", f"{found} at {findings.ollama.servers[0].url}"),
        ("Keys", ", ".join(findings.keys.values()) or "none in the environment"),
        ("Layer 1", (fast, "bold")),
        ("Layer 2", (strong, "bold")),
    ]
    steps = []
    if not (findings.local_models or findings.cloud):
        steps += [f"ollama pull {fast}"] if findings.reached else ["ollama serve", f"ollama pull {fast}"]
    steps += [f"{modelreg} check", f'{modelreg} chat --tier 1 "What is the capital of France?"']
    terminal.show(
        terminal.pairs(rows),
        "",
        terminal.styled("Wrote ", (file, "bold")),
        *terminal.section("Next", *(terminal.styled((step, "cyan")) for step in steps)),
    )
