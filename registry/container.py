"""The composition root: the one place that knows how the parts fit, and that imports dependency-injector."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dependency_injector import containers, providers

from registry.budget.meter import Meter
from registry.budget.prices import Prices
from registry.client.clients import AsyncClient, Client
from registry.client.router import Router
from registry.core.bindings import LlmRuntimeBinding
from registry.core.blocking import run_blocking
from registry.core.observers import Observer, Observers
from registry.core.ports import ChatModel, Clock
from registry.execution.services import Services
from registry.health.board import HealthBoard
from registry.health.discovery import ModelDiscovery
from registry.health.monitor import HealthMonitor
from registry.health.routes import Routes
from registry.health.server_probe import ServerProbe
from registry.models.model_registry import DynamicModelRegistry
from registry.models.runtime_catalog import LlmRuntimeCatalog, bean_catalog
from registry.models.snapshot import Snapshot
from registry.providers import presets
from registry.selection.explain import Explainer
from registry.selection.planner import Planner
from registry.selection.served_model import ServedModel
from registry.selection.status import StatusBoard
from registry.selection.strategy import DynamicModelSelectionStrategy, ModelSelectionStrategy
from registry.settings.source import ConfigSource
from registry.stores.contract import Store
from registry.stores.factory import open_store
from registry.transports import factory as transports
from registry.transports.drivers import AsyncioDriver, BlockingDriver
from registry.transports.identity import signer_for
from registry.transports.store_thread import StoreThread
from registry.usage.ledger import UsageLedger
from registry.usage.terms import current_terms
from registry.usage.tracing import trace_call
from registry.usage.writer import UsageWriter

# Eight racing threads get eight objects from a plain Singleton.
Singleton = providers.ThreadSafeSingleton


def _store(registry: DynamicModelRegistry) -> Store:
    configuration = registry.snapshot().configuration
    settings = configuration.settings
    state = settings.state.get_secret_value() if settings.state else None
    return open_store(state, settings.application_name, configuration.file, settings.ledger_retention_days)


def _flush(store_thread: StoreThread, usage_writer: UsageWriter) -> None:
    store_thread.drain()
    usage_writer.flush()


def _release(container: RegistryContainer) -> None:
    container.flush()
    run_blocking(container.blocking_driver().close())
    container.store().close()


def _served_model(container: RegistryContainer, model_id: str) -> ChatModel:
    return ServedModel(container.router, model_id)


def _checks_take_the_same_way(http_client: object, async_http_client: object) -> bool:
    """Health checks block on a thread, so an application's async client alone cannot carry them."""
    return http_client is not None or async_http_client is None


class RegistryContainer(containers.DeclarativeContainer):
    __self__: Any = providers.Self()

    # What an application supplies.
    config_file: providers.Provider[Any] = providers.Object(None)
    profiles: providers.Provider[Any] = providers.Object(None)
    settings: providers.Provider[Any] = providers.Object(None)
    chat_models = providers.Dict()
    bindings = providers.List()
    observers = providers.List()
    intent_classifier: providers.Provider[Any] = providers.Object(None)
    http_client: providers.Provider[Any] = providers.Object(None)
    async_http_client: providers.Provider[Any] = providers.Object(None)
    clock = Singleton(Clock)
    application_catalog: providers.Provider[LlmRuntimeCatalog] = providers.Factory(
        bean_catalog, chat_models, bindings
    )

    # The catalog.
    source = Singleton(ConfigSource, config_file, profiles, settings)
    prices = Singleton(Prices, clock)
    release = providers.Callable(_release, __self__)
    registry = Singleton(
        DynamicModelRegistry,
        source=source,
        providers=providers.Object(presets),
        application_catalog=application_catalog.provider,
        served_model=providers.Callable(_served_model, __self__).provider,
        validate=prices.provided.require_under_budgets,
        release=release.provider,
        clock=clock,
    )
    catalog: providers.Provider[LlmRuntimeCatalog] = providers.Callable(getattr, registry, "catalog")
    planner = Singleton(Planner, registry, intent_classifier)

    # State that outlives a reload.
    events = Singleton(Observers, observers, (trace_call,))
    store = Singleton(_store, registry)
    local_store = Singleton(open_store, "memory", None, None, 1)
    store_thread = Singleton(StoreThread)
    health = Singleton(HealthBoard, clock, events)
    meter = Singleton(Meter, store, local_store.provider, clock, events)
    usage_writer = Singleton(UsageWriter, store, meter, health)
    flush = providers.Callable(_flush, store_thread, usage_writer)

    # The engine.
    transport = Singleton(transports.blocking_transport, http_client)
    async_transport = Singleton(transports.async_transport, async_http_client)
    blocking_driver = Singleton(BlockingDriver, transport.provider, clock)
    asyncio_driver = Singleton(AsyncioDriver, async_transport.provider, clock, store_thread)
    codec_loader = providers.Object(presets.load_codec)
    signer_loader = providers.Object(signer_for)
    routes = Singleton(Routes, health, codec_loader, signer_loader)
    probe = Singleton(ServerProbe, blocking_driver, clock)
    monitor = Singleton(
        HealthMonitor,
        probe,
        health,
        clock,
        providers.Callable(_checks_take_the_same_way, http_client, async_http_client),
    )
    services = Singleton(Services, clock, routes, health, monitor, prices, meter, usage_writer, events)
    selection_strategy: providers.Provider[ModelSelectionStrategy] = Singleton(
        DynamicModelSelectionStrategy, registry, planner, routes.provided.health_refusal
    )
    directory = Singleton(ModelDiscovery, registry, routes, probe)
    router = Singleton(Router, services, blocking_driver, planner, selection_strategy.provider, directory)
    async_router = Singleton(
        Router, services, asyncio_driver, planner, selection_strategy.provider, directory
    )

    # What an application uses.
    client = Singleton(Client, router, release.provider)
    async_client = Singleton(AsyncClient, async_router, release.provider)
    explainer = Singleton(Explainer, router, store)
    status = Singleton(StatusBoard, services)
    usage = Singleton(
        UsageLedger,
        store,
        clock,
        flush.provider,
        providers.Callable(current_terms, registry, prices).provider,
    )


def create_container(
    config_file: str | os.PathLike[str] | None = None,
    *,
    profiles: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    chat_models: Mapping[str, ChatModel] | None = None,
    bindings: Sequence[LlmRuntimeBinding] = (),
    observers: Sequence[Observer] = (),
    http_client: object = None,
    async_http_client: object = None,
    clock: Clock | None = None,
) -> RegistryContainer:
    """Raises `ConfigError` now for a bad configuration. `settings` win over files and variables."""
    container = RegistryContainer(
        config_file=providers.Object(config_file),
        profiles=providers.Object(profiles),
        settings=providers.Object(settings),
        http_client=providers.Object(http_client),
        async_http_client=providers.Object(async_http_client),
    )
    container.chat_models.add_kwargs(
        {name: providers.Object(model) for name, model in (chat_models or {}).items()}
    )
    container.bindings.add_args(*bindings)
    container.observers.add_args(*map(providers.Object, observers))
    if clock:
        container.clock.override(clock)
    # Checked without building the registry, so that any provider can still be overridden.
    snapshot = Snapshot(container.source().preview(), presets, container.application_catalog())
    Prices(clock or Clock()).require_under_budgets(snapshot)
    return container
