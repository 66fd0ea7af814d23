"""`modelreg explain`"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import click
from pydantic import BaseModel, SecretStr
from rich.console import RenderableType

from registry.cli import terminal
from registry.cli.figures import digits
from registry.cli.invocation import Invocation
from registry.cli.options import json_option, selection_options
from registry.cli.prompt import read_prompt
from registry.core.context import ExecutionContext
from registry.models.tiers import model_key
from registry.selection.explain import Exit, ExplainedCandidate, Explanation
from registry.selection.plan import CallPolicy
from registry.settings.configuration import Configuration, KeyPath
from registry.settings.shapes import kebab

_VERDICT_STYLES = {"chosen": "bold green", "standby": "cyan", "passed_over": "yellow"}


@click.command("explain")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@selection_options
@json_option
@click.pass_obj
def command(invocation: Invocation, words: tuple[str, ...], context: ExecutionContext, as_json: bool) -> None:
    """Show which model would answer and why. No model is called.

    It lists each candidate and why it wins or loses, the rules in force, each way for the prompt to
    leave your premises, and the file and line or the variable behind each setting. Secrets are hidden.
    Of `models`, only the candidates are shown, unless you add --json.

    With a prompt, routing, masking and the guards on its size and cost count too. The state store is
    read, so the breakers and spend of running services count.

    \b
      modelreg explain --tier 2 --model code
      modelreg explain "Translate this letter."
    """
    terminal.show_warnings()
    container = invocation.container()
    explanation = container.explainer().explain(context, read_prompt(words) if words else None)
    snapshot = container.registry().snapshot()
    configuration = snapshot.configuration
    # An address is a secret as written, since it may hold a password, but not as resolved.
    addresses: dict[KeyPath, str] = {
        ("runtimes", name, "base_url"): ", ".join(server.url for server in runtime.servers)
        for name, runtime in snapshot.runtimes.configured.items()
    }
    candidates = {each.model_id for each in explanation.candidates}
    settings = [
        {"key": ".".join(keys), "value": addresses.get(path, value), "origin": configuration.origin(*path)}
        for keys, path, value in _settings(configuration.settings)
        if as_json or path[0] != "models" or path[1] in candidates
    ]
    chosen = next((each.model_id for each in explanation.candidates if each.verdict == "chosen"), None)
    if as_json:
        file = configuration.file and str(configuration.file)
        sources = {"file": file, "profiles": configuration.profiles, "settings": settings}
        terminal.print_json({"model_id": chosen, **terminal.plain(explanation), **sources})
        return
    terminal.show(
        terminal.styled((chosen, "bold green") if chosen else ("No model", "bold red"), " would answer."),
        *terminal.section("Candidates, in order", _candidates(explanation)),
        *(terminal.section("Canary", terminal.styled(explanation.canary)) if explanation.canary else ()),
        *_routing(explanation),
        *terminal.section("Policy", terminal.pairs(_policy(explanation.policy))),
        *exits_section(explanation.exits, "Ways for this prompt to leave the premises"),
        *terminal.section("Settings", *_origins(configuration, settings)),
    )


def exits_section(exits: Sequence[Exit], title: str) -> list[RenderableType]:
    if not exits:
        return terminal.section(title, terminal.styled(("None: only local models can be used.", "green")))
    rows = ((each.request, (each.model_id or "any", "yellow"), each.destination) for each in exits)
    return terminal.section(title, terminal.table(("From", "Model", "To"), rows))


def _routing(explanation: Explanation) -> list[RenderableType]:
    score, threshold = explanation.routing_score, explanation.routing_threshold
    if score is None or threshold is None:
        return []
    words = f"Its score is {score:.3f}. From the threshold of {threshold:.3f} up, a prompt goes to layer 2."
    return terminal.section("Learned policy", terminal.styled(words))


def _candidates(explanation: Explanation) -> RenderableType:
    if not explanation.candidates:
        return f"None. Set {model_key(explanation.layer)} or default-model."
    return terminal.pairs(row for each in explanation.candidates for row in _candidate(each))


def _candidate(candidate: ExplainedCandidate) -> Iterator[tuple[object, object]]:
    verdict = candidate.verdict.replace("_", " "), _VERDICT_STYLES[candidate.verdict]
    yield verdict, terminal.styled((candidate.model_id, "bold"), f" ({candidate.source})")
    yield "", candidate.reason
    yield "", (f"provider {candidate.provider}, by {candidate.provider_rule}", "dim")
    if candidate.servers:
        place = "local" if candidate.local else "not local"
        yield "", (f"runtime {candidate.runtime} at {', '.join(candidate.servers)}, {place}", "dim")
    if candidate.local and candidate.local_only_source:
        yield "", (f"must be local, since {candidate.local_only_source}", "dim")
    if candidate.identifiers_source:
        yield "", (f"identifiers: {kebab(candidate.identifiers)}, from {candidate.identifiers_source}", "dim")
    if candidate.policy:
        yield "", (", ".join(f"{key} {value}" for key, value in _policy(candidate.policy)[:3]), "dim")
    for text in candidate.would_send or ():
        yield "", terminal.styled(("would get: ", "dim"), text)


def _policy(policy: CallPolicy) -> list[tuple[str, object]]:
    return [
        ("timeout-ms", round(policy.timeout * 1000)),
        ("first-token-timeout-ms", round(policy.first_token_timeout * 1000)),
        ("retries", policy.retries),
        ("local-only", _as_typed(policy.local_only)),
        ("fail-over-on", _as_typed(policy.fail_over_on)),
        ("stream-recovery", policy.stream_recovery),
        ("identifiers", kebab(policy.identifiers)),
        ("cache.ttl-ms", policy.cache_ttl_ms),
    ]


def _origins(configuration: Configuration, settings: list[dict[str, str]]) -> Iterator[RenderableType]:
    profiles = f", with the profiles {', '.join(configuration.profiles)}" if configuration.profiles else ""
    yield terminal.styled(f"{configuration.file or 'No configuration file'}{profiles}")
    if settings:
        rows = ((each["key"], each["value"], (each["origin"], "dim")) for each in settings)
        yield terminal.table(("Key", "Value", "From"), rows)


def _settings(value: Any, keys: KeyPath = (), path: KeyPath = ()) -> Iterator[tuple[KeyPath, KeyPath, str]]:
    """Each value that was set: its keys as typed, its path in the schema, and its text."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name in value.model_fields_set and (item := getattr(value, name)) is not None:
                shown = item if field.repr else "(hidden)"
                yield from _settings(shown, (*keys, kebab(name)), (*path, name))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _settings(item, (*keys, name), (*path, name))
    else:
        yield keys, path, _as_typed(value)


def _as_typed(value: Any) -> str:
    if isinstance(value, SecretStr):
        return "(hidden)" if value.get_secret_value() else "(empty)"
    if isinstance(value, tuple):
        return f"[{', '.join(_as_typed(getattr(item, 'model', item)) for item in value)}]"
    if isinstance(value, Decimal):
        return digits(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
