"""The top level, with the small sections that stand only there."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from registry.settings.schema.base import Budget, Pattern, Section, Tier
from registry.settings.schema.calls import CallSettings, TierSettings
from registry.settings.schema.gateway import GatewaySettings
from registry.settings.schema.models import ModelSettings, RuntimeSettings

loading_from: ContextVar[tuple[PydanticBaseSettingsSource, ...]] = ContextVar("modelreg_sources", default=())
"""The sources of the load under way. The hook that names them is a class method, so it takes no argument."""


class BreakerSettings(Section):
    """The keys under `breaker`."""

    failure_threshold: PositiveInt = 5
    """Failures in a row that open a breaker."""
    recovery_timeout_ms: PositiveInt = 60_000
    """Wait before an open breaker lets probes through."""
    success_threshold: PositiveInt = 3
    """Successful probes that close it."""
    half_open_max_calls: PositiveInt = 3
    """Probes allowed at once."""


class IntentSettings(Section):
    """One entry of `intent-routing.intents`."""

    tier: Tier | None = None
    """The tier for this intent. Required for one that modelreg does not ship."""
    words: tuple[str, ...] = ()
    """Words that signal it."""


class IntentRoutingSettings(Section):
    """The keys under `intent-routing`."""

    enabled: bool = False
    """Choose a tier from the prompt's words."""
    intents: dict[str, IntentSettings] = Field(default_factory=dict)
    """Intents to add or change, by name."""


class PerUserSettings(Section):
    """The keys under `per-user`."""

    monthly_usd: Budget = None
    """Each user's monthly budget."""
    daily_usd: Budget = None
    """Each user's daily budget."""


class RoutingSettings(Section):
    """The keys under `routing`."""

    policy: str | None = None
    """A file from `modelreg tune`, which picks the layer for a request with no tier and no model."""


class IdentifierRuleSettings(Section):
    """The keys under `identifier-rules`."""

    find: tuple[Literal["clinical", "names", "places", "dates", "record_numbers"], ...] = ()
    """Further kinds to find: `clinical` for all of names, places, dates and record-numbers."""
    model_folder: str | None = None
    """Holds the model that finds names, in place of the Hugging Face cache."""
    terms: tuple[str, ...] = Field(default=(), repr=False)
    """Further texts that count as identifiers."""
    patterns: dict[str, Pattern] = Field(default_factory=dict)
    """Further kinds of identifier by name, each with its regular expression."""

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(
            ("names", "places", "dates", "record_numbers") if "clinical" in self.find else self.find
        )


class Settings(BaseSettings, CallSettings):
    """The whole configuration."""

    # An absent section is constructed and not validated, which would build its schema a second time.

    model_config = SettingsConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True
    )

    layer1: TierSettings | None = None
    """Tier 1: fast and cheap."""
    layer2: TierSettings | None = None
    """Tier 2 and above: strong."""
    tiers: dict[str, TierSettings] = Field(default_factory=dict)
    """Further tiers, by name."""
    default_model: str | None = None
    """The model for calls with no tier, and the last resort."""
    runtimes: dict[str, RuntimeSettings] = Field(default_factory=dict)
    """Where models are served, by name."""
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    """What can't be inferred about models, by ID."""
    task_types: dict[str, Tier] = Field(default_factory=dict)
    """Your own task types, each with its tier."""
    intent_routing: IntentRoutingSettings = Field(default_factory=IntentRoutingSettings.model_construct)
    """Routing by the words of a prompt."""
    breaker: BreakerSettings = Field(default_factory=BreakerSettings.model_construct)
    """When a failing server is rested."""
    health_interval_ms: NonNegativeInt = 300_000
    """Time between background health checks; 0 turns them off."""
    monthly_usd: Budget = None
    """Monthly budget for all models together."""
    daily_usd: Budget = None
    """Daily budget for all models together."""
    per_user: PerUserSettings | None = None
    """A budget for each user ID."""
    routing: RoutingSettings | None = None
    """Routing by a learned policy."""
    identifier_rules: IdentifierRuleSettings | None = None
    """What counts as an identifier, besides the built-in kinds."""
    cache_size_mb: PositiveInt = 256
    """The most that the response cache may hold."""
    budget_timezone: str = "UTC"
    """The time zone in which a day or a month starts."""
    application_name: str | None = None
    """Names the default state file. A change needs a restart."""
    state: SecretStr | None = None
    """A SQLite path, a redis:// URL or `memory`. A change needs a restart."""
    ledger_retention_days: PositiveInt = 90
    """Days for which records of single calls are kept."""
    audit: Literal["off", "digests", "payloads"] = "off"
    """Record each prompt before it leaves the premises: its digest, or also its text."""
    gateway: GatewaySettings = Field(default_factory=GatewaySettings.model_construct)
    """Settings of `modelreg serve`."""

    @property
    def all_tiers(self) -> dict[int | str, TierSettings]:
        layers = {number: layer for number, layer in ((1, self.layer1), (2, self.layer2)) if layer}
        return dict([*layers.items(), *self.tiers.items()])

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Ours in place of the stock sources, which would read any variable `STATE` or `RETRIES`."""
        return (init_settings, *loading_from.get())
