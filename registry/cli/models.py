"""`modelreg models`"""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import click

from registry.budget.prices import Price
from registry.cli import terminal
from registry.cli.figures import digits
from registry.cli.invocation import Invocation
from registry.cli.options import json_option
from registry.container import RegistryContainer
from registry.core.errors import ConfigError, ProviderError
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.providers.codec import ListedModel


@click.command("models")
@click.option(
    "--available",
    is_flag=False,
    flag_value="",
    metavar="[RUNTIME]",
    help="Ask the servers what they offer: of each runtime in use, or of this one.",
)
@json_option
@click.pass_obj
def command(invocation: Invocation, available: str | None, as_json: bool) -> None:
    """List the configured models, or those that servers offer.

    A configured model is shown with its tiers, its runtime, whether it is local, its aliases, and its
    price in US dollars per million input and output tokens. --available exits 1 if a runtime does not
    answer.
    """
    container = invocation.container()
    if available is None:
        _list_configured(container, as_json)
    elif not _list_available(container, available, as_json):
        raise click.exceptions.Exit(1)


def _list_configured(container: RegistryContainer, as_json: bool) -> None:
    snapshot, prices = container.directory().ensure_a_model(), container.prices()
    models = [_describe(snapshot, entry, prices.of(entry)) for entry in snapshot.entries.values()]
    models.sort(key=lambda model: (not model["layers"], sorted(map(_role_rank, model["layers"]))))
    if as_json:
        terminal.print_json(models)
        return
    headings = ("Model", "Layer", "Runtime", "Local", "Aliases", ">$/M in, out")
    terminal.show(terminal.table(headings, map(_row, models)))
    for model in models:
        if model["problem"]:
            terminal.note(f"{model['model_id']}: {model['problem']}", "yellow")


def _role_rank(role: dict[str, Any]) -> tuple[bool, bool, str]:
    return role["backup"], "canary" in role, str(role["layer"])


def _describe(snapshot: Snapshot, entry: ModelEntry, price: Price | None) -> dict[str, Any]:
    rates = price.tiers[-1] if price else None
    return {
        "model_id": entry.id,
        "name": entry.name,
        "type": "embedding" if entry.embedding else "chat",
        "layers": [
            {"layer": tier.id, "backup": entry.id in tier.chain[1:]}
            | ({"canary": True} if entry.id == tier.canary else {})
            for tier in snapshot.tiers.values()
            if entry.id in tier.models
        ],
        "default": entry.id in (snapshot.default_model, snapshot.default_embedding_model),
        "provider": entry.descriptor.provider,
        "runtime": entry.runtime and entry.runtime.id,
        "local": entry.local,
        "aliases": entry.binding.aliases if entry.binding else (),
        "price": rates and {"input": _per_million(rates.input), "output": _per_million(rates.output)},
        "problem": entry.refusal and entry.refusal.reason,
    }


def _per_million(femtos_a_token: int) -> Decimal:
    return Decimal(femtos_a_token).scaleb(-9)


def _role_in_words(role: dict[str, Any]) -> str:
    if "canary" in role:
        return f"{role['layer']} canary"
    return f"{role['layer']} backup" if role["backup"] else str(role["layer"])


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    roles = list(map(_role_in_words, model["layers"]))
    if model["type"] == "embedding":
        roles.append("embedding")
    if model["default"]:
        roles.append("default")
    price = ("unknown", "yellow")
    if model["price"]:
        amounts = model["price"].values()
        price = (", ".join(map(digits, amounts)) if any(amounts) else "free", "")
    return (
        (model["model_id"], "bold"),
        ", ".join(roles),
        model["runtime"] or ("none", "yellow"),
        ("yes", "green") if model["local"] else "no",
        ", ".join(model["aliases"]),
        price,
    )


def _list_available(container: RegistryContainer, only: str, as_json: bool) -> bool:
    """Prints what each runtime offers, and returns whether all answered."""
    snapshot = container.registry().snapshot()
    in_use = (entry.runtime.id for entry in snapshot.entries.values() if entry.runtime)
    names = [only] if only else list(dict.fromkeys((*snapshot.runtimes.configured, *in_use))) or ["ollama"]
    listings = []
    for name in names:
        try:
            models, problem = container.directory().list_models(name), None
        except (ProviderError, ConfigError) as error:
            if only and isinstance(error, ConfigError):
                raise
            models, problem = [], str(error)
        listings.append({"runtime": name, "models": models, "problem": problem})
        if as_json:
            continue
        if rows := [(name, (each.name, "bold"), _remarks(each)) for each in models]:
            terminal.show(terminal.table(("", "", ""), rows))
        else:
            terminal.note(f"{name}: {problem or 'it has no models'}", "yellow")
    if as_json:
        terminal.print_json(listings)
    return not any(listing["problem"] for listing in listings)


def _remarks(model: ListedModel) -> str:
    remarks = [] if model.chat else ["not for chat"]
    return ", ".join([*remarks, "forwarded to a cloud"] if model.remote else remarks)
