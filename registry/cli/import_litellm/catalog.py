"""Names the runtimes and models of the new file, each of them once."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from registry.cli.import_litellm.amounts import BUDGET_KEYS, present
from registry.cli.import_litellm.deployments import Deployment
from registry.cli.import_litellm.notes import Notes
from registry.cli.import_litellm.runtimes import Target
from registry.cli.import_litellm.source import unused_name
from registry.providers.presets import find_provider

_HAS_OWN_ADDRESS = ("azure", "ollama", "vllm", "llamacpp", "lmstudio")


class Catalog:
    """The `runtimes:` and `models:` sections."""

    def __init__(self, reserved: Mapping[str, str]) -> None:
        """`reserved` has the names of groups and aliases, in lower case."""
        self._reserved = reserved
        self._runtimes: dict[str, dict[str, Any]] = {}
        self._models: dict[str, dict[str, Any]] = {}
        self._names: dict[str, str] = {}
        """By the text of the settings that they name."""
        self._model_ids: set[str] = set()

    def settings(self) -> dict[str, Any]:
        return {"models": self._models, "runtimes": self._runtimes}

    def add_wildcard(self, wildcard: Deployment, notes: Notes) -> str | None:
        """Adds a runtime for a wildcard, and returns the pattern that the gateway is to serve."""
        pattern, target = wildcard.group, wildcard.target
        prefix = pattern.removesuffix("/*").lower()
        vendor = find_provider(prefix)
        is_free = re.fullmatch(r"[a-z][\w-]*", prefix) and (vendor is None or vendor.name == target.provider)
        # As in LiteLLM, the vendor's names then reach this address, and not the vendor's own.
        wanted = prefix if is_free else target.provider if pattern == "*" else None
        runtime = self._runtime(target, [target.address], wanted)
        served = f"{runtime}/{target.name}"
        if settings := list(wildcard.model):
            notes.not_moved(
                wildcard.line, f"{pattern}: set {', '.join(settings)} on each model that you list."
            )
        if wildcard.model.keys() & BUDGET_KEYS or not re.fullmatch(r"[^*]*\*", target.name):
            notes.not_moved(
                wildcard.line,
                f"{pattern}: the gateway serves no wildcard with a budget or a fixed model. "
                f"List the models of the runtime {runtime} under `models`.",
            )
            return None
        if served != pattern:
            notes.changed(wildcard.line, f"clients of {pattern} now ask for {served}.")
        return served

    def add_model(self, pool: Sequence[Deployment]) -> str:
        """Adds one model for a pool, and returns its ID. The limits and budgets of its deployments add up."""
        first, addresses = pool[0], list(dict.fromkeys(each.target.address for each in pool))
        runtime = self._runtime(first.target, addresses)
        model = {"runtime": runtime, "name": first.target.name, **first.model}
        for key in model.keys() & BUDGET_KEYS:
            model[key] *= len(pool)
        if "rate-limit" in model:
            model["rate-limit"] = {key: most * len(pool) for key, most in model["rate-limit"].items()}
        if (same := repr(model)) not in self._names:
            self._names[same] = model_id = unused_name(f"{runtime}/{first.target.name}", self._is_taken, "#")
            self._model_ids.add(model_id.casefold())
            self._models[model_id] = model
        return self._names[same]

    def add_aliases(self, model_id: str, aliases: Sequence[str]) -> None:
        self._models[model_id].setdefault("aliases", []).extend(aliases)

    def _is_taken(self, model_id: str) -> bool:
        return model_id.casefold() in self._model_ids or model_id.casefold() in self._reserved

    def _runtime(self, target: Target, addresses: list[str | None], wanted: str | None = None) -> str:
        provider = target.provider
        settings = present(
            {"provider": provider, "base-url": addresses[0] if len(addresses) == 1 else addresses}
        )
        settings |= target.runtime
        # Under a vendor's name, another server would be sent the vendor's key and its models' prompts.
        is_vendors_own = not target.address or provider in _HAS_OWN_ADDRESS
        usual = provider if is_vendors_own else f"{provider}-compatible"
        if (same := repr(settings)) not in self._names or wanted:
            name = unused_name(wanted or usual, self._runtimes.__contains__)
            self._runtimes[name] = settings
            self._names.setdefault(same, name)
            return name
        return self._names[same]
