"""Every configuration key, with its type and default. The docstrings feed the JSON Schema for editors."""

from __future__ import annotations

import re
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    SecretStr,
    WithJsonSchema,
)
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

DEFAULT_TIMEOUT_MS = 300_000
"""Long enough for a large local model to load from disk and answer."""

Usd = Annotated[Decimal, Field(ge=0, le=1_000_000)]


def _number_or_name(value: object) -> int | str:
    text = str(value).strip()
    if re.fullmatch(r"\+?0*[1-9][0-9]{0,8}(\.0+)?", text):
        return int(float(text))
    if not TIER_NAME.fullmatch(text):
        raise PydanticCustomError("tier", "should be a tier's name, or a whole number from 1")
    return text


def _none_if_off(value: object) -> object:
    return None if str(value).strip().lower() in ("off", "none") else value


Budget = Annotated[Usd | None, BeforeValidator(_none_if_off)]
Limit = Annotated[PositiveInt | None, BeforeValidator(_none_if_off)]


def _delay(value: object) -> int | str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|off|[1-9][0-9]{0,8}", text):
        raise PydanticCustomError("delay", "should be auto, off, or a whole number of milliseconds")
    return int(text) if text.isdecimal() else text


TIER_NAME = re.compile(r"[^\W\d_][\w.-]{0,63}")
Tier = Annotated[int | str, PlainValidator(_number_or_name), WithJsonSchema({"type": "string"})]


loading_from: ContextVar[tuple[PydanticBaseSettingsSource, ...]] = ContextVar("modelreg_sources", default=())
"""The sources of the load under way. The hook that names them is a class method, so it takes no argument."""


class Section(BaseModel):
    """The base of each group of settings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True, allow_inf_nan=False
    )


class OptionSettings(Section):
    """The keys under `options`."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """Randomness of sampling."""
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Share of probability that is sampled from."""
    top_k: NonNegativeInt | None = None
    """Number of likeliest tokens that are sampled from."""
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    """Above 1 discourages repetition."""
    max_tokens: PositiveInt | None = None
    """Longest answer, in tokens."""
    stop: tuple[str, ...] | None = None
    """Texts that end the answer."""
    seed: int | None = None
    """Seed for repeatable sampling."""
    presence_penalty: float | None = None
    """Penalty on tokens that have appeared."""
    frequency_penalty: float | None = None
    """Penalty that grows with each appearance of a token."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    """How much a reasoning model thinks."""


class CapabilitySettings(Section):
    """The keys under a model's `capabilities`."""

    streaming: bool | None = None
    """Whether it streams."""
    tool_calling: bool | None = None
    """Whether it calls tools."""
    multimodal: bool | None = None
    """Whether it reads images."""
    context_window: PositiveInt | None = None
    """Tokens of prompt and answer together."""
    max_output_tokens: PositiveInt | None = None
    """Longest answer that it can give."""
    reasoning: bool | None = None
    """Whether it thinks before answering."""
    documents: bool | None = None
    """Whether it reads PDFs."""


class CacheSettings(Section):
    """The keys under `cache`."""

    ttl_ms: NonNegativeInt
    """How long an answer is kept. 0 switches the cache off."""


class CallSettings(Section):
    """On a tier, or at the top level as the default for every call."""

    timeout_ms: PositiveInt | None = None
    """Limit for one attempt: the whole reply, or each wait for content when streamed. Default 300000."""
    first_token_timeout_ms: PositiveInt | None = None
    """Limit for a stream's first wait."""
    retries: Annotated[int, Field(ge=0, le=10)] | None = None
    """Further tries of the same model after a transient error. Default 0."""
    local_only: bool | None = None
    """Use local models only. A tier can't loosen the top level's `true`."""
    fail_over_on: tuple[Literal["authentication", "content_filter"], ...] | None = None
    """Further kinds of error that move a call to the next candidate."""
    stream_recovery: Literal["error", "continue", "restart"] | None = None
    """What to do when a stream breaks midway. Default error."""
    options: OptionSettings | None = None
    """Generation options. A tier's win over a model's, and those over the top level's."""
    hedge_after_ms: (
        Annotated[int | str, PlainValidator(_delay), WithJsonSchema({"type": "string"})] | None
    ) = None
    """A call with no content by then also starts on another server or model. `auto`, `off` or a number."""
    cache: CacheSettings | None = None
    """Answers a repeated request from the state store."""
    identifiers: Literal["off", "mask", "keep_local"] | None = None
    """What to do with a request that holds an identifier. Default off."""


class ModelReference(Section):
    """Written as a name, or as `{model: name}`."""

    model: str
    """A model ID or alias."""


class CanarySettings(Section):
    """A model that is tried out on a share of a tier's calls."""

    model: str
    """The model on trial: an ID or alias."""
    percent: Annotated[float, Field(ge=0, le=100)]
    """The share of users, or of calls without a user, that it gets."""


class EscalateSettings(Section):
    """The keys under a tier's `escalate`."""

    to: Tier
    """The stronger tier."""
    below_confidence: Annotated[float, Field(gt=0, le=1)] | None = None
    """An answer with less confidence than this is sent on."""
    policy: str | None = None
    """A file from `modelreg tune --cascade`, which decides that."""


class TierSettings(CallSettings):
    """`layer1`, `layer2` or an entry of `tiers`."""

    model: str | None = None
    """The primary model: an ID or alias."""
    backup: ModelReference | None = None
    """One model to try next."""
    backups: tuple[ModelReference, ...] = ()
    """Models to try next, in order."""
    aliases: tuple[str, ...] = ()
    """Other names that select this tier."""
    weights: dict[str, PositiveInt] = {}
    """Its models that share the load, each with its weight."""
    canary: CanarySettings | None = None
    """A model that gets a share of this tier's calls, with the tier's models behind it."""
    escalate: EscalateSettings | None = None
    """Sends a doubtful answer's request on to a stronger tier."""

    @property
    def chain(self) -> tuple[str, ...]:
        backups = (self.backup, *self.backups) if self.backup else self.backups
        return tuple(filter(None, (self.model, *(backup.model for backup in backups))))


class RateLimitSettings(Section):
    """The keys under `rate-limit`."""

    requests_per_minute: Limit = None
    """Calls a minute."""
    tokens_per_minute: Limit = None
    """Tokens a minute."""
    concurrent_calls: Limit = None
    """Calls at once."""


class SafeModeSettings(Section):
    """The keys under a runtime's `safe-mode`."""

    variable: str = "MODELREG_SAFE_MODE"
    """The environment variable that switches safe mode on."""
    replacements: dict[str, str] = {}
    """Each term, with the text that is sent in its place."""


class RuntimeSettings(Section):
    """One entry of `runtimes`."""

    provider: str | None = None
    """A protocol or preset. Default: the runtime's name."""
    base_url: tuple[SecretStr, ...] = ()
    """One address, or a pool of them."""
    api_key: SecretStr | None = None
    """The key. Empty, as from `${KEY:}`, means that one is needed and missing."""
    auth: Literal["key", "identity"] | None = None
    """`identity` uses Entra, AWS or Google credentials instead of a key."""
    local: bool | None = None
    """Whether prompts stay on your premises. Default: inferred from provider and address."""
    headers: dict[str, SecretStr] = {}
    """HTTP headers for each request."""
    extra_body: dict[str, Any] = Field(default={}, repr=False)
    """Vendor fields added to each request."""
    ca_file: str | None = None
    """PEM file of a private certificate authority."""
    connect_timeout_ms: PositiveInt = 3000
    """Limit for opening a connection."""
    region: str | None = None
    """AWS region, for Bedrock."""
    project: str | None = None
    """Google Cloud project, for Vertex."""
    location: str | None = None
    """Google Cloud location, for Vertex."""
    api_version: str | None = None
    """API version, for Azure OpenAI."""
    api: Literal["responses", "chat_completions"] | None = None
    """Which of OpenAI's two APIs to use. Default: chosen by the model's name."""
    rate_limit: RateLimitSettings | None = None
    """Limits for all of its models together."""
    safe_mode: SafeModeSettings | None = None
    """Replaces terms in prompts while a variable is true."""


class PriceSettings(Section):
    """The keys under a model's `price`."""

    input: Usd
    """USD per million input tokens."""
    output: Usd | None = None
    """USD per million output tokens. Required for a chat model."""
    cached_input: Usd | None = None
    """USD per million tokens read from the prompt cache."""
    cache_write: Usd | None = None
    """USD per million tokens written to the prompt cache."""


class ModelSettings(Section):
    """One entry of `models`."""

    runtime: str | None = None
    """The runtime that serves it. Default: inferred from its name."""
    name: str | None = None
    """The name sent to the server. Default: the model's key."""
    type: Literal["chat", "embedding"] = "chat"
    """What it is called for."""
    aliases: tuple[str, ...] = ()
    """Other names that select it."""
    primary: bool = False
    """Makes it the default model of its type."""
    display_name: str | None = None
    """Its name in listings."""
    version: str | None = None
    """A version label for its descriptor."""
    options: OptionSettings | None = None
    """Generation options for this model."""
    capabilities: CapabilitySettings | None = None
    """What it can do. Unset means unknown."""
    price: PriceSettings | None = None
    """Its price, instead of the built-in one."""
    monthly_usd: Budget = None
    """Monthly budget for this model."""
    daily_usd: Budget = None
    """Daily budget for this model."""
    api: Literal["responses", "chat_completions"] | None = None
    """Which of OpenAI's two APIs to use. Default: chosen by the model's name."""
    extra_body: dict[str, Any] = Field(default={}, repr=False)
    """Vendor fields added to each request for this model."""
    rate_limit: RateLimitSettings | None = None
    """Limits for this model."""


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
    intents: dict[str, IntentSettings] = {}
    """Intents to add or change, by name."""


class GatewayKeySettings(Section):
    """One entry of `gateway.keys`."""

    key: SecretStr
    """The secret that the client sends."""
    layers: tuple[Tier, ...] | None = None
    """The tiers that it may use, by number or name. Default: all."""
    local_only: bool = False
    """Keep its calls on local models."""
    monthly_usd: Budget = None
    """Monthly budget for this key."""
    daily_usd: Budget = None
    """Daily budget for this key."""
    models: tuple[str, ...] | None = None
    """Models that it may use, besides those of its `layers`."""
    rate_limit: RateLimitSettings | None = None
    """Limits for this key."""
    expires: datetime | None = None
    """The date or time from which it is refused. UTC, unless it says otherwise."""


class GatewaySettings(Section):
    """The keys under `gateway`."""

    keys: dict[str, GatewayKeySettings] = {}
    """Client keys, by name."""
    allowed_hosts: tuple[str, ...] = ()
    """Further Host headers that the gateway accepts."""
    allowed_origins: tuple[str, ...] = ()
    """Web pages that may call the gateway from a browser, such as https://app.example.org."""
    access_log: bool = True
    """Write one JSON line for each request."""
    wildcards: tuple[str, ...] = ()
    """Unlisted models that it serves too, each as `RUNTIME/*` or `RUNTIME/START*`."""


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


def _regular_expression(value: object) -> str:
    try:
        return re.compile(str(value)).pattern
    except (re.error, OverflowError, RecursionError) as error:
        problem = {"why": str(error)}
        raise PydanticCustomError("pattern", "should be a regular expression: {why}", problem) from None


class IdentifierRuleSettings(Section):
    """The keys under `identifier-rules`."""

    terms: tuple[str, ...] = Field(default=(), repr=False)
    """Further texts that count as identifiers."""
    patterns: dict[str, Annotated[str, BeforeValidator(_regular_expression)]] = {}
    """Further kinds of identifier by name, each with its regular expression."""


class Settings(BaseSettings, CallSettings):
    """The whole configuration."""

    model_config = SettingsConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True
    )

    layer1: TierSettings | None = None
    """Tier 1: fast and cheap."""
    layer2: TierSettings | None = None
    """Tier 2 and above: strong."""
    tiers: dict[str, TierSettings] = {}
    """Further tiers, by name."""
    default_model: str | None = None
    """The model for calls with no tier, and the last resort."""
    runtimes: dict[str, RuntimeSettings] = {}
    """Where models are served, by name."""
    models: dict[str, ModelSettings] = {}
    """What can't be inferred about models, by ID."""
    task_types: dict[str, Tier] = {}
    """Your own task types, each with its tier."""
    intent_routing: IntentRoutingSettings = Field(default_factory=IntentRoutingSettings)
    """Routing by the words of a prompt."""
    breaker: BreakerSettings = Field(default_factory=BreakerSettings)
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
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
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
