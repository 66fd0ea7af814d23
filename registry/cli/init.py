"""`modelreg init`"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from registry.cli import terminal
from registry.cli.figures import counted
from registry.cli.invocation import Invocation
from registry.cli.sandbox import sandbox
from registry.container import RegistryContainer
from registry.core.errors import InvalidRequestError, ProviderError
from registry.core.ids import new_id
from registry.core.runtime import Runtime
from registry.models.snapshot import Snapshot
from registry.providers import presets
from registry.settings.source import USUAL_FILES
from registry.settings.variables import Variables, visible_variables

_FIRST_PULL = "qwen2.5:7b"
_CLOUD_LAYERS = {
    "openai": ("gpt-5.4-mini", "gpt-6.2-sol"),
    "anthropic": ("claude-haiku-5-5", "claude-sonnet-5-6"),
    "gemini": ("gemini-3.5-flash-lite", "gemini-3.8-flash"),
}
_SIZE = re.compile(r"(?<![\d.])(?:(\d{1,3})x)?(\d{1,5}(?:\.\d+)?)([mb])(?![a-z])", re.IGNORECASE)
_USUAL_BILLIONS = 7.0
_PLAIN = re.compile(r"[A-Za-z][\w./:-]*\w", re.ASCII)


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
        findings = _look_around(app, environ)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as stream:
        stream.writelines(f"{line}\n" for line in _starter_lines(findings))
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


@dataclass(frozen=True)
class Findings:
    """The models and keys that `init` has found on this machine."""

    ollama: Runtime
    reached: bool
    local_models: list[str]
    """Smallest first."""
    keys: dict[str, str]
    """Each provider that has a key, with the variable that holds it."""

    @property
    def cloud(self) -> tuple[str, str] | None:
        return next((models for provider, models in _CLOUD_LAYERS.items() if provider in self.keys), None)

    @property
    def layers(self) -> tuple[str, str]:
        if self.local_models:
            return self.local_models[0], self.local_models[-1]
        return self.cloud or (_FIRST_PULL, _FIRST_PULL)


def _look_around(container: RegistryContainer, environ: Mapping[str, str]) -> Findings:
    snapshot = container.registry().snapshot()
    ollama = snapshot.runtimes.named("ollama")
    assert ollama is not None
    try:
        listed, reached = container.directory().list_models("ollama"), True
    except ProviderError:
        listed, reached = [], False
    # `${…}` in a name would be read as a placeholder, and send that variable to the server.
    names = [
        model.name
        for model in listed
        if model.chat and not model.remote and model.name.isprintable() and "${" not in model.name
    ]
    keys: dict[str, str] = {}
    for provider in filter(None, map(presets.find_provider, presets.provider_names())):
        for variable in provider.key_variables:
            if environ.get(variable, "").strip():
                keys.setdefault(provider.name, variable)
    return Findings(ollama, reached, [_on_ollama(snapshot, name) for name in sorted(names, key=_size)], keys)


def _starter_lines(findings: Findings) -> Iterator[str]:
    # Two projects in folders of one name must not share a budget.
    name = _quoted("-".join([*re.findall(r"[a-z0-9]+", Path.cwd().name.lower()), new_id()[:6]]))
    fast, strong = findings.layers
    on_ollama = bool(findings.local_models) or not findings.cloud
    yield "# `modelreg check` tests this file, and `modelreg explain` shows what it does."
    yield "# A running application follows edits within two seconds.\n"
    yield "# Names this application's budgets and ledger, so that they stay the same wherever it is deployed."
    yield f"application-name: {name}\n"
    if on_ollama and findings.ollama.local:
        yield "# No prompt leaves your machines. Remove this line to use a cloud model."
        yield "local-only: true\n"
    for layer, purpose, model in ((1, "fast and cheap", fast), (2, "strong", strong)):
        yield f"layer{layer}:  # {purpose}\n  model: {_quoted(model)}"
        others = [other for other in findings.local_models if other != model]
        if others:
            yield f"  backup: {_quoted(others[0] if layer == 1 else others[-1])}  # answers if it fails"
        if on_ollama and findings.cloud:
            yield f"  # backups: [{findings.cloud[layer - 1]}]  # would send prompts to a cloud"
        yield ""
    yield "# monthly-usd: 50  # a budget for all paid models together\n"
    yield "runtimes:  # keys stay in the environment or in .env"
    if on_ollama:
        address = f"${{OLLAMA_HOST:{findings.ollama.servers[0].url}}}"
        yield f"  ollama:\n    base-url: {_quoted(address)}"
    for provider, variable in findings.keys.items():
        yield f"  {provider}:\n    api-key: ${{{variable}:}}"


def _on_ollama(snapshot: Snapshot, name: str) -> str:
    """The name, with the prefix `ollama/` where it would else lead to another provider or to none."""
    entry = snapshot.resolve(name)
    return name if entry.runtime_id == "ollama" and entry.name == name else f"ollama/{name}"


def _size(name: str) -> float:
    """Billions of parameters, as far as a tag such as `8x7b` or `135m` tells."""
    if found := _SIZE.search(name):
        experts, number, unit = found.groups()
        return int(experts or 1) * float(number) / (1000 if unit in "mM" else 1)
    return _USUAL_BILLIONS


def _quoted(text: str) -> str:
    return text if _PLAIN.fullmatch(text) and text.lower() != "null" else json.dumps(text, ensure_ascii=False)
