"""The composition root: the one place that knows how the parts fit, and that imports dependency-injector."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from dependency_injector import containers, providers

from registry.advisors.cache import cache_advisor
from registry.advisors.chain import AdvisorChain, checked_advisor
from registry.advisors.safe_mode import in_safe_mode, safe_mode_advisor
from registry.budget.guard import BudgetGuard
from registry.budget.meter import Meter
from registry.budget.prices import Prices
from registry.client.clients import AsyncClient, Client, complete
from registry.concurrency.drivers import AsyncioDriver, BlockingDriver
from registry.concurrency.store_thread import StoreThread
from registry.core.bindings import LlmRuntimeBinding
from registry.core.blocking import run_blocking
from registry.core.clock import Clock
from registry.core.errors import InvalidRequestError, require_type
from registry.core.forking import building
from registry.core.lost_blocks import LostBlocks
from registry.core.observers import Observer, Observers, checked_observer
from registry.core.ports import ChatModel, EmbeddingModel
from registry.execution.services import Services
from registry.health.board import HealthBoard
from registry.health.hedge_history import hedge_histories
from registry.models.model_registry import DynamicModelRegistry
from registry.models.runtime_catalog import BeanCatalog, LlmRuntimeCatalog
from registry.models.snapshot import Snapshot
from registry.privacy.audit import AuditWriter
from registry.privacy.detectors import Detector, checked_detector
from registry.providers import presets
from registry.selection.guards import Guards
from registry.selection.planner import AutomaticRouter, Planner
from registry.selection.strategy import (
    Complete,
    DynamicModelSelectionStrategy,
    ModelSelectionStrategy,
    RegisteredModel,
    Selector,
)
from registry.settings.source import ConfigSource
from registry.stores.contract import Store
from registry.stores.factory import journal_path, open_store
from registry.transports import factory as transports
from registry.transports.identity import signer_for
from registry.upstream.discovery import ModelDiscovery
from registry.upstream.monitor import HealthMonitor
from registry.upstream.probe import ServerProbe
from registry.upstream.routes import Routes
from registry.usage.journal import Journal
from registry.usage.terms import current_terms
from registry.usage.tracing import trace_call
from registry.usage.writer import UsageWriter

if TYPE_CHECKING:
    from registry.audit import AuditLog
    from registry.selection.explain import Explainer
    from registry.status.board import StatusBoard
    from registry.usage.ledger import UsageLedger

T = TypeVar("T")


class Singleton(providers.ThreadSafeSingleton[T]):
    """Builds its part once, also when threads race for it, under the lock that a fork waits for."""

    storage_lock = building


def _on_first_use(name: str) -> Callable[..., Any]:
    """A class that no call needs, which is imported only when its part is built."""
    return lambda *parts: resolve_name(name)(*parts)


def _store(registry: DynamicModelRegistry) -> Store:
    configuration = registry.snapshot().configuration
    settings = configuration.settings
    state = settings.state.get_secret_value() if settings.state else None
    return open_store(state, settings.application_name, configuration.file, settings.ledger_retention_days)


def _journal(registry: DynamicModelRegistry, store: Store) -> Journal:
    return Journal(journal_path(store, registry.snapshot().settings.application_name))


def _flush(container: RegistryContainer) -> None:
    container.store_thread().drain()
    container.audit_writer().flush()
    container.usage_writer().flush()
    container.store().cache.drop_expired(container.clock().now())


def _record_configuration(container: RegistryContainer) -> Callable[[Snapshot], None]:
    """Gives the function that audits a new configuration. The store is built later, from the registry."""
    return lambda snapshot: container.audit_writer().note(snapshot)


def _release(container: RegistryContainer) -> None:
    container.flush()
    run_blocking(container.blocking_driver().close())
    container.store().close()


def _lifecycle(container: RegistryContainer) -> Iterator[None]:
    """`init_resources()` builds every part, and so fails on a bad configuration. It connects to nothing."""
    container.client()
    yield
    container.release()


def _complete(container: RegistryContainer) -> Complete:
    """Gives the function by which a model of the registry calls. The services are built later, from it."""
    return lambda request, context, canary: complete(container.services(), request, context, canary)


def _validate(prices: Prices, snapshot: Snapshot) -> None:
    prices.require_under_budgets(snapshot)
    if snapshot.settings.identifier_rules:
        from registry.privacy.identifiers.name_models import require_name_model

        require_name_model(snapshot)


def _is_outside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return True
    return False


def _checks_take_the_same_way(http_client: object, async_http_client: object) -> bool:
    """False if only the async HTTP client was replaced, since health checks use the sync one."""
    return http_client is not None or async_http_client is None


class RegistryContainer(containers.DeclarativeContainer):
    """Wires modelreg's parts. Use it alone, or as a sub-container of your own."""

    __self__: Any = providers.Self()

    # What an application supplies.
    config_file: providers.Provider[Any] = providers.Object(None)
    profiles: providers.Provider[Any] = providers.Object(None)
    settings: providers.Provider[Any] = providers.Object(None)
    chat_models = providers.Dict()
    embedding_models = providers.Dict()
    bindings = providers.List()
    advisors = providers.List()
    detectors = providers.List()
    observers = providers.List()
    intent_classifier: providers.Provider[Any] = providers.Object(None)
    http_client: providers.Provider[Any] = providers.Object(None)
    async_http_client: providers.Provider[Any] = providers.Object(None)
    clock = Singleton(Clock)
    application_catalog: providers.Provider[LlmRuntimeCatalog] = providers.Factory(
        BeanCatalog, chat_models, embedding_models, bindings
    )

    # The models.
    complete = providers.Callable(_complete, __self__)
    source = Singleton(ConfigSource, config_file, profiles, settings)
    prices = Singleton(Prices, clock)
    release = providers.Callable(_release, __self__)
    registry = Singleton(
        DynamicModelRegistry,
        source=source,
        providers=providers.Object(presets),
        application_catalog=application_catalog.provider,
        served_model=providers.Factory(RegisteredModel, complete).provider,
        validate=providers.Factory(partial, _validate, prices),
        accepted=providers.Callable(_record_configuration, __self__),
        release=release.provider,
        clock=clock,
        may_block=providers.Object(_is_outside_a_loop),
    )
    catalog: providers.Provider[LlmRuntimeCatalog] = providers.Callable(getattr, registry, "catalog")
    planner = Singleton(
        Planner, providers.Factory(AutomaticRouter, intent_classifier), detectors, LostBlocks()
    )

    # State that outlives a reload.
    tracer = providers.Factory(partial, providers.Object(trace_call), registry)
    events = Singleton(Observers, observers, providers.List(tracer))
    store = Singleton(_store, registry)
    local_store = Singleton(open_store, "memory", None, None, 1)
    store_thread = Singleton(StoreThread)
    health = Singleton(HealthBoard, clock, events)
    meter = Singleton(Meter, store, local_store.provider, clock, events)
    usage_writer = Singleton(
        UsageWriter, store, meter, health, registry, providers.Factory(_journal, registry, store)
    )
    audit_writer = Singleton(AuditWriter, store, clock)
    flush = providers.Callable(_flush, __self__)

    # The way to the servers.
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
        registry.provided.learn_capabilities,
    )
    directory = Singleton(ModelDiscovery, registry, routes, probe)

    # A request's way down: advisors, the strategy, the guards, the attempt loop.
    shipped_advisors = providers.List(
        providers.Object(safe_mode_advisor),
        providers.Factory(partial, providers.Object(cache_advisor), store.provider, prices, clock),
    )
    advisor_chain = Singleton(AdvisorChain, advisors, shipped_advisors)
    budget_guard = Singleton(BudgetGuard, prices, meter, usage_writer, clock)
    guards = Singleton(Guards, routes, health, budget_guard, detectors, blocking_driver, clock)
    selection_strategy: providers.Provider[ModelSelectionStrategy] = Singleton(
        DynamicModelSelectionStrategy, registry, planner, guards, complete
    )
    selector = Singleton(Selector, selection_strategy.provider, planner, directory)
    hedge_history = Singleton(hedge_histories)
    services_for = providers.Factory(
        Services,
        clock=clock,
        registry=registry,
        advisors=advisor_chain,
        selector=selector,
        planner=planner,
        detectors=detectors,
        guards=guards,
        routes=routes,
        monitor=monitor,
        hedge_histories=hedge_history,
        usage_writer=usage_writer,
        audit_writer=audit_writer,
        observers=events,
    )
    services = Singleton(services_for, driver=blocking_driver)
    async_services = Singleton(services_for, driver=asyncio_driver)

    # What an application uses.
    client = Singleton(Client, services, directory, release.provider)
    async_client = Singleton(AsyncClient, async_services, directory, release.provider)
    explainer: Singleton[Explainer] = Singleton(
        _on_first_use("registry.selection.explain:Explainer"),
        registry,
        planner,
        selector,
        guards,
        routes,
        usage_writer,
        blocking_driver,
        providers.Object(in_safe_mode),
    )
    lifecycle = providers.Resource(_lifecycle, __self__)
    usage: Singleton[UsageLedger] = Singleton(
        _on_first_use("registry.usage.ledger:UsageLedger"),
        store,
        clock,
        flush.provider,
        providers.Callable(current_terms, registry, prices).provider,
    )
    audit: Singleton[AuditLog] = Singleton(
        _on_first_use("registry.audit:AuditLog"), store, registry, clock, flush.provider
    )
    status_board: Singleton[StatusBoard] = Singleton(
        _on_first_use("registry.status.board:StatusBoard"),
        registry,
        routes,
        health,
        monitor,
        store,
        usage,
        clock,
    )


def create_container(
    config_file: str | os.PathLike[str] | None = None,
    *,
    profiles: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    chat_models: Mapping[str, ChatModel] | None = None,
    embedding_models: Mapping[str, EmbeddingModel] | None = None,
    bindings: Sequence[LlmRuntimeBinding] = (),
    advisors: Sequence[object] = (),
    detectors: Sequence[Detector] = (),
    observers: Sequence[Observer] = (),
    http_client: object = None,
    async_http_client: object = None,
    clock: Clock | None = None,
) -> RegistryContainer:
    """Raises `ConfigError` now for a bad configuration. `settings` win over files and variables."""
    for name, value, kind, wanted in (
        ("config_file", config_file, (str, os.PathLike), "a path"),
        ("profiles", profiles, Sequence, "a name or a list of names"),
        ("chat_models", chat_models, Mapping, "a dict of models by name"),
        ("embedding_models", embedding_models, Mapping, "a dict of models by name"),
        ("bindings", bindings, (list, tuple), "a list"),
        ("advisors", advisors, (list, tuple), "a list"),
        ("detectors", detectors, (list, tuple), "a list"),
        ("observers", observers, (list, tuple), "a list"),
        ("clock", clock, Clock, "a Clock, such as registry.testing.ManualClock"),
    ):
        if value is not None:
            require_type(name, value, kind, wanted)
    if not all(isinstance(each, LlmRuntimeBinding) for each in bindings or ()):
        raise InvalidRequestError("bindings must be LlmRuntimeBinding values.")
    if not all(isinstance(each, str) for each in profiles or ()):
        raise InvalidRequestError("profiles must be names.")
    container = RegistryContainer(
        config_file=providers.Object(config_file),
        profiles=providers.Object(profiles),
        settings=providers.Object(settings),
        http_client=providers.Object(http_client),
        async_http_client=providers.Object(async_http_client),
    )
    for beans, given in (
        (container.chat_models, chat_models),
        (container.embedding_models, embedding_models),
    ):
        beans.add_kwargs({name: providers.Object(model) for name, model in (given or {}).items()})
    container.bindings.add_args(*bindings or ())
    container.advisors.add_args(*[providers.Object(checked_advisor(each)) for each in advisors or ()])
    container.detectors.add_args(*[providers.Object(checked_detector(each)) for each in detectors or ()])
    container.observers.add_args(*[providers.Object(checked_observer(each)) for each in observers or ()])
    if clock:
        container.clock.override(clock)
    # Checked without building the registry, so that any provider can still be overridden.
    snapshot = Snapshot(container.source().preview(), presets, container.application_catalog())
    _validate(Prices(clock or Clock()), snapshot)
    return container
