"""Turns model groups and their fallbacks into runtimes, models and tiers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from math import ceil, gcd
from typing import Any

from registry.cli.import_litellm.amounts import present
from registry.cli.import_litellm.catalog import Catalog
from registry.cli.import_litellm.deployments import Deployment
from registry.cli.import_litellm.source import Source, unused_name
from registry.settings.schema import TIER_NAME

_SPECIAL_FALLBACKS = {
    "context_window_fallbacks": "these are now backups, which also take over after other failures.",
    "content_policy_fallbacks": "these are now backups, and any backup may get a prompt that was filtered.",
}
_USUAL_DEPTH = 5
"""LiteLLM's default for `max_fallbacks`."""
_MAX_DEPTH = 100
_LAYERS = ("layer1", "layer2")


class Groups:
    """The model groups of one file. Each chat group becomes a tier that answers to the same name."""

    def __init__(self, source: Source, deployments: Iterable[Deployment]) -> None:
        self._source = source
        self._groups: dict[str, list[Deployment]] = {}
        self._wildcards: dict[str, Deployment] = {}
        spellings: dict[str, str] = {}
        for each in deployments:
            if "*" in each.group or "*" in each.target.name:
                self._add_wildcard(each)
            elif spellings.setdefault(each.group.casefold(), each.group) != each.group:
                source.notes.not_moved(each.line, f"the model {each.group}: names here ignore letter case.")
            else:
                self._groups.setdefault(each.group, []).append(each)
        self._aliases = self._read_aliases(spellings)
        self._fallbacks = self._read_fallbacks("fallbacks")
        for section in (source.litellm, source.router):
            if names := section.texts("default_fallbacks"):
                self._fallbacks["*"] = (section.line_of("default_fallbacks"), names)
        depths = (section.number("max_fallbacks") for section in (source.router, source.litellm))
        self._depth = min(next((int(n) for n in depths if n is not None), _USUAL_DEPTH), _MAX_DEPTH)
        self._special = {key: self._read_fallbacks(key) for key in _SPECIAL_FALLBACKS}
        self._catalog = Catalog(reserved=spellings)
        served = (self._catalog.add_wildcard(each, source.notes) for each in self._wildcards.values())
        self.served_wildcards = list(dict.fromkeys(filter(None, served)))
        self._weights: dict[str, dict[str, int]] = {}
        self._models = {name: self._add_models(members) for name, members in self._groups.items()}

    @property
    def is_empty(self) -> bool:
        return not (self._groups or self._wildcards)

    def settings(self) -> dict[str, Any]:
        tiers: dict[str, Any] = {}
        taken = {"auto", *_LAYERS, *(name.casefold() for name in (*self._groups, *self._aliases))}
        for group, members in self._groups.items():
            names = [group, *(alias for alias, meant in self._aliases.items() if meant == group)]
            if self._embeds(group):
                self._catalog.add_aliases(self._models[group][0], names)
                continue
            name = group
            if not TIER_NAME.fullmatch(group) or group.casefold() == "auto":
                wanted = re.sub(r"^[\W\d_]+", "", re.sub(r"[^\w.-]+", "-", group))[:56] or "group"
                name = unused_name(wanted, lambda name: name.casefold() in taken)
                taken.add(name.casefold())
            if any(each.casefold() == "auto" for each in names):
                self._source.notes.changed(members[0].line, f"`auto` means no tier here. Ask for {name}.")
            aliases = [each for each in names if each != name and each.casefold() != "auto"]
            tiers[name] = self._tier(group, aliases)
        layers = {name.lower(): tiers.pop(name) for name in list(tiers) if name.lower() in _LAYERS}
        return present({**layers, "tiers": tiers, **self._catalog.settings()})

    def _tier(self, group: str, aliases: list[str]) -> dict[str, Any]:
        primary, *backups = dict.fromkeys(self._chain(group, {group}, 0))
        filtered = {group, "*"} & self._special["content_policy_fallbacks"].keys()
        fail_over_on = ["content_filter"] if filtered else None
        return present(
            {
                "model": primary,
                "backups": backups,
                "weights": self._weights[group],
                "aliases": aliases,
                "fail-over-on": fail_over_on,
            }
        )

    def _chain(self, group: str, seen: set[str], depth: int) -> Iterator[str]:
        """A group's models, then those of its fallbacks, whose own fallbacks LiteLLM follows too."""
        yield from self._models[group]
        for table in (self._fallbacks, *self._special.values()) if depth < self._depth else ():
            line, names = table.get(group) or table.get("*") or (0, [])
            for name in (self._aliases.get(name, name) for name in names):
                if name not in seen:
                    seen.add(name)
                    if self._can_chat(name):
                        yield from self._chain(name, seen, depth + 1)
                    else:
                        self._source.notes.not_moved(
                            line, f"the fallback {name}: it is no chat model that moved."
                        )

    def _can_chat(self, name: str) -> bool:
        if name in self._groups:
            return not self._embeds(name)
        for pattern in sorted(self._wildcards, key=len, reverse=True):
            if name.startswith(prefix := pattern.removesuffix("*")):
                each = self._wildcards[pattern]
                target = each.target._replace(name=each.target.name.replace("*", name.removeprefix(prefix)))
                self._models[name] = self._add_models([each._replace(group=name, target=target)])
                return True
        return False

    def _embeds(self, group: str) -> bool:
        return self._groups[group][0].model.get("type") == "embedding"

    def _add_models(self, members: list[Deployment]) -> list[str]:
        """Adds a group's models and returns their IDs. Deployments alike but for address form a pool."""
        pools: dict[str, list[Deployment]] = {}
        kind, notes = members[0].model.get("type"), self._source.notes
        for each in sorted(members, key=lambda each: each.rank):
            same = repr(
                (each.target._replace(address=None), bool(each.target.address), each.model, each.order)
            )
            if each.model.get("type") != kind or (kind and pools and same not in pools):
                notes.not_moved(each.line, f"a deployment of {each.group}: embeddings take no backups.")
            else:
                pools.setdefault(same, []).append(each)
        ids = [self._catalog.add_model(pool) for pool in pools.values()]
        self._weights[members[0].group] = _weights(list(zip(ids, pools.values(), strict=True)))
        return ids

    def _add_wildcard(self, each: Deployment) -> None:
        if "*" not in each.group[:-1] and each.group.endswith("*") and each.group not in self._wildcards:
            self._wildcards[each.group] = each
        else:
            self._source.notes.not_moved(
                each.line, f"{each.group}: a wildcard ends its name, and has one runtime."
            )

    def _read_aliases(self, spellings: dict[str, str]) -> dict[str, str]:
        aliases = {}
        for section in (
            self._source.litellm.section("model_alias_map"),
            self._source.router.section("model_group_alias"),
        ):
            for alias in section.names():
                meant = section.texts(alias)
                if meant and meant[0] in self._groups and alias.casefold() not in spellings:
                    aliases[alias], spellings[alias.casefold()] = meant[0], alias
                else:
                    section.refuse(alias, "it is a group's own name, or names no group that moved.")
        return aliases

    def _read_fallbacks(self, key: str) -> dict[str, tuple[int, list[str]]]:
        """Fallbacks by group. The router's list replaces the other, and a group's first entry counts."""
        table: dict[str, tuple[int, list[str]]] = {}
        entries, litellm = self._source.router.each(key), self._source.litellm
        if entries and litellm.take(key).value:
            litellm.refuse(key, "the router's list replaces it, as in LiteLLM.")
        for entry in entries or litellm.each(key):
            for written in entry.names():
                group, names = self._aliases.get(written, written), entry.texts(written)
                if group == "*" or (group in self._groups and not self._embeds(group)):
                    table.setdefault(group, (entry.line, names))
                    if key in _SPECIAL_FALLBACKS:
                        self._source.notes.changed(entry.line, f"{key}: {_SPECIAL_FALLBACKS[key]}")
                else:
                    entry.refuse(written, "it is no chat model that moved.")
        return table


def _weights(pools: list[tuple[str, list[Deployment]]]) -> dict[str, int]:
    """LiteLLM shares calls among the deployments of the first `order`: by weight, rpm or tpm, else evenly."""
    members = [(model, each) for model, pool in pools for each in pool]
    lowest = min(each.order for _, each in members)
    first = [(model, each) for model, each in members if each.order == lowest]
    keys = ("weight", "requests-per-minute", "tokens-per-minute")
    by = next((key for key in keys if any(each.share(key) for _, each in first)), None)
    weights = Counter[str]()
    for model, each in first:
        weights[model] += ceil(100 * each.share(by)) if by else 1
    unit = gcd(*weights.values())
    return {model: weight // unit for model, weight in weights.items() if weight} if len(weights) > 1 else {}
