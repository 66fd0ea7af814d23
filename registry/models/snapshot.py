"""The models of one configuration. A call pins one snapshot, so it never sees half of an edit."""

from __future__ import annotations

from dataclasses import replace
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import TYPE_CHECKING, Literal
from zoneinfo import ZoneInfo

from msgspec import structs

from registry.core.bindings import LlmRuntimeBinding
from registry.core.context import SecurityTaskType, TierId
from registry.core.descriptors import ModelCapabilities, ModelDescriptor
from registry.core.errors import ConfigError, InvalidRequestError, did_you_mean
from registry.core.forking import BuiltOnce
from registry.core.money import to_nanos
from registry.models.entries import EntryFactory
from registry.models.entry import ModelEntry
from registry.models.runtime_catalog import LlmRuntimeCatalog, bean_of, primary_of
from registry.models.runtimes import Providers, Runtimes
from registry.models.tiers import Tier, Tiers, tier_name, tier_path
from registry.settings.configuration import Configuration, KeyPath
from registry.settings.problems import near_miss

if TYPE_CHECKING:
    from registry.routing.policy import Policy

REMEMBERED_NAMES = 1024
"""How many names that requests brought, and that the configuration lacks, are kept ready."""
_MAX_NAMES_TO_SUGGEST_FROM = 200


class Snapshot:
    """The models, runtimes and tiers of one configuration."""

    def __init__(
        self, configuration: Configuration, providers: Providers, catalog: LlmRuntimeCatalog
    ) -> None:
        self.configuration = configuration
        self.settings = settings = configuration.settings
        self.runtimes = Runtimes(configuration, providers)
        self.zone = _zone(configuration)
        self.monthly_nanos = None if settings.monthly_usd is None else to_nanos(settings.monthly_usd)
        self.task_tiers: dict[str, TierId] = {task.name: task.tier for task in SecurityTaskType}
        self.task_tiers |= {constant_name(name): tier for name, tier in settings.task_types.items()}
        self.entries: dict[str, ModelEntry] = {}
        self.revision = 0
        """Counts the changes that code has made since loading, for whoever caches from here."""
        self.derived = BuiltOnce(self)
        """What other parts build from this configuration, such as its plans and advisors."""
        budgets = (settings, settings.per_user, *settings.models.values())
        self.has_budgets = any(
            each and (each.monthly_usd, each.daily_usd) != (None, None) for each in budgets
        )
        self._factory = EntryFactory(configuration, self.runtimes)
        self.names: dict[str, str] = {}
        """Each ID and alias, with the ID that it stands for."""
        self._ids_in_any_case: dict[str, str] = {}
        self._ids_by_runtime: dict[str, str] = {}
        self._ids_by_place: dict[tuple[str, str], str] = {}
        self._unlisted = lru_cache(REMEMBERED_NAMES)(self._guess)

        self._add_bindings(catalog)
        self.ids_by_bean = {id(entry.bean): entry.id for entry in self.entries.values() if entry.bean}
        self.tiers = Tiers(configuration, self._list)
        self.default_model = self._list(settings.default_model) if settings.default_model else self._primary()
        embedding = primary_of([binding for binding in self.bindings if binding.type == "embedding"])
        self.default_embedding_model = embedding.canonical_id() if embedding else None
        _check_references(self)
        file = settings.routing and settings.routing.policy
        self.routing_policy = self._policy(("routing", "policy"), file, "router", 1, 2) if file else None
        self._cascades: dict[TierId, Policy] = {}
        for tier in self.tiers.values():
            if (escalate := tier.settings.escalate) and escalate.policy:
                path, strong = (
                    (*tier_path(tier.id), "escalate", "policy"),
                    self.tiers.resolve(escalate.to) or 2,
                )
                self._cascades[tier.id] = self._policy(path, escalate.policy, "cascade", tier.id, strong)

    def cascade_policy(self, tier: Tier) -> Policy | None:
        return self._cascades.get(tier.id)

    @property
    def bindings(self) -> list[LlmRuntimeBinding]:
        return [entry.binding for entry in list(self.entries.values()) if entry.binding]

    def find(self, selector: str) -> ModelEntry | None:
        """A registered model, by its ID, runtime ID, bean name or alias, in any letter case."""
        if not isinstance(selector, str):
            raise InvalidRequestError(f"A model's name is a string, not {type(selector).__name__}.")
        model_id = self.names.get(selector) or self._ids_by_runtime.get(selector)
        model_id = model_id or self._ids_in_any_case.get(selector.casefold())
        return self.entries[model_id] if model_id else None

    def resolve(self, selector: str) -> ModelEntry:
        """As `find`, but any other name gets an entry by the provider rules."""
        return self.find(selector) or self._registered_twin(self._unlisted(selector))

    def private_names(self) -> dict[str, KeyPath]:
        """The names of models and tiers that are on the premises, each with the setting that gives it."""
        names: dict[str, KeyPath] = {
            name: ("models", model_id) if name == model_id else ("models", model_id, "aliases")
            for name, model_id in list(self.names.items())
            if self.entries[model_id].free
        }
        for tier in self.tiers.values():
            if tier.settings.local_only or (tier.chain and self.entries[tier.chain[0]].free):
                names[tier.name] = tier_path(tier.id)
                names |= dict.fromkeys(tier.settings.aliases, (*tier_path(tier.id), "aliases"))
        return names

    def private_near_miss(self, name: str) -> str | None:
        """The private name that one slip turns into this one."""
        return None if len(self.names) > _MAX_NAMES_TO_SUGGEST_FROM else near_miss(name, self.private_names())

    def register(self, descriptor: ModelDescriptor, *, replace_status: bool = False) -> ModelEntry:
        entry = self.resolve(descriptor.model_id)
        if entry.id not in self.entries and descriptor.provider not in (None, entry.descriptor.provider):
            runtime = self.runtimes.named(descriptor.provider or "")
            entry = self._factory.on_runtime(entry.id, entry.id, runtime, "rule 1: registered in code")
        merged = entry.descriptor.merged(descriptor)
        if replace_status:
            merged = structs.replace(merged, status=descriptor.status)
        self._add(entry := replace(entry, descriptor=merged))
        self.revision += 1
        return entry

    def learn(self, model_id: str, capabilities: ModelCapabilities) -> None:
        if (entry := self.entries.get(model_id)) and entry.learned != capabilities:
            self._add(replace(entry, learned=capabilities))
            self.revision += 1

    def adopt_default(self, name: str, runtime_id: str) -> None:
        runtime = self.runtimes.named(runtime_id)
        self._add(
            self._factory.on_runtime(name, name, runtime, f"the first chat model found on {runtime_id}")
        )
        self.default_model = name
        self.revision += 1

    def _add_bindings(self, catalog: LlmRuntimeCatalog) -> None:
        entries = {
            key: self._factory.from_settings(key, model) for key, model in self.settings.models.items()
        }
        for binding in (*catalog.get_chat_bindings(), *catalog.get_embedding_bindings()):
            model_id = binding.canonical_id()
            bean = bean_of(catalog, binding)
            entries[model_id] = self._factory.from_binding(binding, bean, entries.get(model_id))
        for entry in entries.values():
            self._add(entry)
        for binding in self.bindings:
            self._add_selectors(binding)

    def _add_selectors(self, binding: LlmRuntimeBinding) -> None:
        model_id = binding.canonical_id()
        for alias in filter(None, (binding.bean_name, *binding.aliases)):
            if (owner := self.names.setdefault(alias, model_id)) != model_id:
                problem = f"the alias '{alias}' names both '{owner}' and '{model_id}'. Keep it on one."
                raise self.configuration.error(("models", model_id, "aliases"), problem)
            self._ids_in_any_case.setdefault(alias.casefold(), model_id)
        # Many models may share a runtime, whose ID then stands for its primary or first one.
        if binding.runtime_id and (binding.primary or binding.runtime_id not in self._ids_by_runtime):
            self._ids_by_runtime[binding.runtime_id] = model_id

    def _add(self, entry: ModelEntry) -> None:
        self.entries[entry.id] = entry
        self.names[entry.id] = entry.id
        self._ids_in_any_case.setdefault(entry.id.casefold(), entry.id)
        if entry.runtime:
            self._ids_by_place.setdefault((entry.runtime.id, entry.name.casefold()), entry.id)

    def _list(self, name: str, tier: TierId | None = None) -> str:
        entry = self.resolve(name)
        if entry.embedding:
            path = tier_path(tier) if tier else ("default_model",)
            raise self.configuration.error(path, f"'{name}' is an embedding model, so it cannot chat.")
        if entry.descriptor.tier is None:
            entry = replace(entry, descriptor=entry.descriptor.merged(ModelDescriptor(entry.id, tier=tier)))
        self._add(entry)
        self.names[name] = entry.id
        self._ids_in_any_case.setdefault(name.casefold(), entry.id)
        return entry.id

    def _primary(self) -> str | None:
        bindings = [binding for binding in self.bindings if binding.type == "chat"]
        marked = [binding.canonical_id() for binding in bindings if binding.primary]
        if len(marked) > 1:
            problem = f"'{marked[0]}' and '{marked[1]}' are both primary. Keep one, or set `default-model`."
            raise self.configuration.error(("models", marked[1], "primary"), problem)
        # Beside layers, an entry that only describes a model must not become everyone's last resort.
        primary = (
            primary_of(bindings) if marked or not any(tier.chain for tier in self.tiers.values()) else None
        )
        return primary.canonical_id() if primary else None

    def _policy(
        self, path: KeyPath, file: str, kind: Literal["router", "cascade"], weak: TierId, strong: TierId
    ) -> Policy:
        """Loads a learned policy, and checks it against the models that it would route."""
        from registry.routing.policy import load_policy

        tiers, error = self.tiers, self.configuration.error
        if not all(each in tiers and tiers[each].chain for each in (weak, strong)):
            raise error(path, "a policy chooses between two tiers, and each needs a model.")
        try:
            policy = load_policy(file)
        except ConfigError as problem:
            raise error(path, str(problem)) from None
        if refusal := policy.refusal(kind, tiers[weak].chain[0], tiers[strong].chain[0]):
            raise error(path, f"the policy {file} cannot be used: {refusal.rstrip('.')}.")
        return policy

    def _guess(self, name: str) -> ModelEntry:
        entry = self._factory.from_name(name)
        if entry.runtime is None and len(self.names) <= _MAX_NAMES_TO_SUGGEST_FROM:
            return replace(entry, hint=did_you_mean(name, list(self.names)))
        return entry

    def _registered_twin(self, entry: ModelEntry) -> ModelEntry:
        """The registered entry of the same model, so that `openai/gpt-4o` has the budget of `gpt-4o`."""
        twin = self._ids_by_place.get((entry.runtime.id, entry.name.casefold())) if entry.runtime else None
        return self.entries[twin] if twin else entry


def constant_name(name: str) -> str:
    return name.strip().upper().replace("-", "_")


def _zone(configuration: Configuration) -> tzinfo:
    name = configuration.settings.budget_timezone
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        problem = f"'{name}' is not a time zone. Use a name such as Asia/Seoul."
        raise configuration.error(("budget_timezone",), problem) from None


def _check_references(snapshot: Snapshot) -> None:
    """Raises unless each setting that names a tier or a model names exactly one."""
    settings, tiers = snapshot.settings, snapshot.tiers
    for each in tiers.values():
        if escalate := each.settings.escalate:
            path = (*tier_path(each.id), "escalate", "to")
            tiers.require(escalate.to, path)
            stronger = tiers.get(tiers.resolve(escalate.to) or 0)
            if stronger is None or stronger is each or not stronger.chain:
                raise snapshot.configuration.error(path, "`escalate.to` must be another tier, with a model.")
    for name, tier in settings.task_types.items():
        tiers.require(tier, ("task_types", name))
    for name, intent in settings.intent_routing.intents.items():
        tiers.require(intent.tier or 1, ("intent_routing", "intents", name, "tier"))
    keys, teams = settings.gateway.keys, settings.gateway.teams
    for kind, callers in (("keys", keys), ("teams", teams)):
        for name, limits in callers.items():
            for model in limits.models or ():
                if snapshot.find(model) is None:
                    problem = f"There is no model '{model}'.{did_you_mean(model, list(snapshot.names))}"
                    raise snapshot.configuration.error(("gateway", kind, name, "models"), problem)
            for tier in limits.layers or ():
                tiers.require(tier_name(tier), ("gateway", kind, name, "layers"))
    for name, key in keys.items():
        if key.team is not None and key.team not in teams:
            problem = (
                f"There is no team '{key.team}' under gateway.teams.{did_you_mean(key.team, list(teams))}"
            )
            raise snapshot.configuration.error(("gateway", "keys", name, "team"), problem)
    if other := settings.gateway.other_names:
        tiers.require(tier_name(other), ("gateway", "other_names"))
    for pattern in settings.gateway.wildcards:
        runtime, _, name = pattern.partition("/")
        if runtime not in settings.runtimes or not name.endswith("*") or "*" in name[:-1]:
            problem = "a wildcard is RUNTIME/* or RUNTIME/START*, where RUNTIME is one of `runtimes`."
            raise snapshot.configuration.error(("gateway", "wildcards"), problem)
    for name, model_id in snapshot.names.items():
        named = tiers.id_of(name)
        if named and named in tiers and tiers[named].chain[:1] != (model_id,):
            problem = f"'{name}' names both the tier '{tier_name(named)}' and the model '{model_id}'."
            raise snapshot.configuration.error(tier_path(named), f"{problem} Rename one.")
