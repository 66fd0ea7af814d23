"""The tiers of one configuration, and the names that select them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from registry.core.context import TierId
from registry.core.errors import did_you_mean
from registry.settings.configuration import Configuration, KeyPath
from registry.settings.schema import TIER_NAME, TierSettings

_LAYERS: dict[str, TierId] = {"layer1": 1, "layer2": 2}


@dataclass(frozen=True, slots=True, eq=False)
class Tier:
    """A primary model with its backups and rules."""

    id: TierId
    name: str
    settings: TierSettings
    chain: tuple[str, ...]
    """The IDs of its primary and its backups."""
    canary: str | None
    weights: dict[str, int]
    """By ID, the models of the chain that share the load."""

    @property
    def models(self) -> tuple[str, ...]:
        return (*self.chain, self.canary) if self.canary else self.chain


def tier_name(tier: TierId) -> str:
    return f"layer{tier}" if isinstance(tier, int) else tier


def tier_path(tier: TierId) -> KeyPath:
    return (tier_name(tier),) if isinstance(tier, int) else ("tiers", tier)


def model_key(tier: TierId | None) -> str:
    """The setting that gives a request for this tier a model."""
    return ".".join((*tier_path(tier or 1), "model"))


class Tiers(dict[TierId, Tier]):
    """The configured tiers by ID. Names and aliases match in any letter case."""

    def __init__(self, configuration: Configuration, list_model: Callable[[str, TierId], str]) -> None:
        self._configuration = configuration
        self._ids = dict(_LAYERS)
        self._names = list(_LAYERS)
        self._by_primary: dict[str, Tier] = {}
        for tier_id, settings in configuration.settings.all_tiers.items():
            chain = tuple(dict.fromkeys(list_model(name, tier_id) for name in settings.chain))
            canary = list_model(settings.canary.model, tier_id) if settings.canary else None
            weights = {list_model(name, tier_id): weight for name, weight in settings.weights.items()}
            self._add(Tier(tier_id, tier_name(tier_id), settings, chain, canary, weights))

    def id_of(self, name: str) -> TierId | None:
        return self._ids.get(name.strip().casefold())

    def resolve(self, tier: TierId) -> TierId | None:
        """The ID of a tier's name or number. A number above 1 means layer 2."""
        return self.id_of(tier) if isinstance(tier, str) else min(tier, 2)

    def led_by(self, model_id: str) -> Tier | None:
        """The tier whose primary this is. Of several, a local-only one, else the first."""
        return self._by_primary.get(model_id)

    def unknown(self, name: object) -> str:
        hint = did_you_mean(str(name), self._names) or f" Use 1, 2 or one of: {', '.join(self._names[:20])}."
        return f"There is no tier {str(name)[:80]!r}.{hint}"

    def require(self, tier: TierId, path: KeyPath) -> None:
        """Raises if the setting at `path` names no tier."""
        if self.resolve(tier) is None:
            raise self._configuration.error(path, self.unknown(tier))

    def _add(self, tier: Tier) -> None:
        path = tier_path(tier.id)
        if tier.canary and (not tier.chain or tier.canary == tier.chain[0]):
            problem = f"the canary of '{tier.name}' needs another model as that tier's primary."
            raise self._configuration.error((*path, "canary"), problem)
        if tier.weights.keys() - tier.chain:
            problem = f"the weights of '{tier.name}' can name only its `model` and `backups`."
            raise self._configuration.error((*path, "weights"), problem)
        if isinstance(tier.id, str):
            if not TIER_NAME.fullmatch(tier.id) or tier.id.casefold() in self._ids:
                raise self._configuration.error(
                    path,
                    f"a tier can't be named {tier.id[:80]!r}. A name starts with a letter, has no spaces, "
                    "and is no other tier's. layer1 and layer2 stand at the top level.",
                )
            self._add_name(tier.id, tier, path)
        for alias in tier.settings.aliases:
            self._add_name(alias, tier, (*path, "aliases"))
        self[tier.id] = tier
        if tier.chain:
            first = self._by_primary.setdefault(tier.chain[0], tier)
            if tier.settings.local_only and not first.settings.local_only:
                self._by_primary[tier.chain[0]] = tier

    def _add_name(self, name: str, tier: Tier, path: KeyPath) -> None:
        if name.casefold() == "auto":
            raise self._configuration.error(path, "'auto' means no tier, so it can't name one.")
        if (owner := self._ids.setdefault(name.casefold(), tier.id)) != tier.id:
            problem = f"'{name}' names both the tiers '{tier_name(owner)}' and '{tier.name}'. Keep it on one."
            raise self._configuration.error(path, problem)
        self._names.append(name)
