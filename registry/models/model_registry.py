"""The stable object that services hold, around a snapshot that edits replace."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import tzinfo
from functools import lru_cache
from threading import RLock, Thread
from typing import cast

from msgspec import structs

from registry.core.clock import Clock
from registry.core.descriptors import ModelCapabilities, ModelDescriptor, ModelStatus
from registry.core.errors import ConfigError, InvalidRequestError, ModelSelectionError
from registry.core.forking import reset_after_fork
from registry.core.ports import ChatModel
from registry.models.edits import require_safe_edit
from registry.models.entry import ModelEntry
from registry.models.revocation import with_revocations
from registry.models.runtime_catalog import BindingCatalog, LlmRuntimeCatalog
from registry.models.runtimes import Providers
from registry.models.snapshot import Snapshot
from registry.settings.configuration import Configuration
from registry.settings.source import ConfigSource, FileStamp

POLL_SECONDS = 0.5
SETTLE_SECONDS = 0.5

log = logging.getLogger("modelreg")

_CACHED_LIVE_MODELS = 4096
_QUICK_TO_LOAD_BYTES = 32 * 1024


class Watcher:
    """Tells when the configuration's files have changed and come to rest."""

    def __init__(self, source: ConfigSource, clock: Clock) -> None:
        self._source = source
        self._clock = clock
        self.next_look = 0.0
        self._loaded = self._seen = self._stamp()

    def mark_loaded(self) -> None:
        """Notes the files' state. Call it before reading, so that a write meanwhile is a new edit."""
        self._loaded = self._stamp()

    def forget_loaded(self) -> None:
        self._loaded = {}

    @property
    def bytes_watched(self) -> int:
        return sum(stamp.size for stamp in self._seen.values())

    def changed_since_loaded(self) -> bool:
        return self._stamp() != self._loaded

    def has_settled_edit(self) -> bool:
        """True for an edit that is no longer being written. Half a file can be valid and lack a guard."""
        self.next_look = self._clock.monotonic() + POLL_SECONDS
        before, self._seen = self._seen, self._stamp()
        if self._seen == self._loaded:
            return False
        now = self._clock.now()
        quiet = all(abs(now - stamp.modified_at) >= SETTLE_SECONDS for stamp in self._seen.values())
        return quiet or self._seen == before

    def _stamp(self) -> dict[int, FileStamp]:
        """The state of each file that exists, so that a newly watched, empty place is no edit."""
        return {place: stamp for place, stamp in enumerate(self._source.stamp()) if stamp}


class DynamicModelRegistry:
    """Knows every model, and follows edits of the configuration while the process runs."""

    def __init__(
        self,
        source: ConfigSource,
        providers: Providers,
        application_catalog: Callable[[], LlmRuntimeCatalog],
        served_model: Callable[[str], ChatModel],
        validate: Callable[[Snapshot], None],
        accepted: Callable[[Snapshot], None],
        release: Callable[[], None],
        clock: Clock,
        may_block: Callable[[], bool],
    ) -> None:
        self._source = source
        self._providers = providers
        self._application_catalog = application_catalog
        self._served_model = lru_cache(_CACHED_LIVE_MODELS)(served_model)
        self._validate = validate
        self._accepted = accepted
        self._release = release
        self._clock = clock
        self._may_block = may_block
        self._reloading: Future[Snapshot] | None = None
        """Set while a large edit is read beside an event loop."""
        self._lock = RLock()
        self._registered: dict[str, ModelDescriptor] = {}
        self._unavailable: set[str] = set()
        self._watcher = Watcher(source, clock)
        self._snapshot = self._build(self._read())
        self.reload_error: str | None = None
        """Why the files on disk are not the configuration in use, while that is so."""
        self.catalog = BindingCatalog(
            lambda: self.snapshot().bindings, lambda binding: self.get_model(binding.canonical_id())
        )
        reset_after_fork(self)

    def snapshot(self) -> Snapshot:
        if self._clock.monotonic() >= self._watcher.next_look:
            self._look_for_edit()
        return self._snapshot

    @property
    def zone(self) -> tzinfo:
        """The time zone in force. It looks for no edit, so a background thread may ask."""
        return self._snapshot.zone

    def latest(self) -> Snapshot | Future[Snapshot]:
        """The snapshot for a new call, or a future of it while an edit is being read."""
        if self._clock.monotonic() >= self._watcher.next_look:
            self._look_for_edit()
        return self._reloading or self._snapshot

    def get_model(self, model_id: str) -> ChatModel:
        entry = self.snapshot().resolve(model_id)
        if refusal := entry.refusal:
            raise ModelSelectionError(f"{model_id}: {refusal.reason}")
        if entry.embedding:
            raise ModelSelectionError(f"{model_id}: an embedding model cannot chat")
        return self._served_model(entry.id) if entry.bean is None else cast("ChatModel", entry.bean)

    def get_descriptor(self, model_id: str) -> ModelDescriptor | None:
        entry = self.snapshot().find(model_id)
        return entry.descriptor if entry else None

    def get_all_models(self) -> list[ModelDescriptor]:
        return [entry.descriptor for entry in list(self.snapshot().entries.values())]

    def get_models_by_provider(self, provider: str) -> list[ModelDescriptor]:
        if not isinstance(provider, str):
            raise InvalidRequestError("A provider's name is a string.")
        return [
            model
            for model in self.get_all_models()
            if model.status is ModelStatus.AVAILABLE and (model.provider or "").lower() == provider.lower()
        ]

    def resolve_canonical_model_id(self, model_id: str) -> str:
        """The ID behind a name or alias. A name that is not registered stands for itself."""
        return self.snapshot().resolve(model_id).id

    def register_model(self, descriptor: ModelDescriptor) -> None:
        """Merges into what is known of the model. Registrations outlive reloads."""
        if not isinstance(descriptor, ModelDescriptor):
            raise InvalidRequestError("register_model takes a ModelDescriptor.")
        with self._lock:
            model_id = self.snapshot().register(descriptor).id
            merged = self._registered.get(model_id, ModelDescriptor(model_id)).merged(descriptor)
            self._registered[model_id] = structs.replace(merged, status=ModelStatus.AVAILABLE)
            if descriptor.status is ModelStatus.UNAVAILABLE:
                self._unavailable.add(model_id)

    def update_model_status(self, model_id: str, status: ModelStatus) -> None:
        if status not in list(ModelStatus):
            raise InvalidRequestError("status is ModelStatus.AVAILABLE or ModelStatus.UNAVAILABLE.")
        with self._lock:
            snapshot = self.snapshot()
            entry = snapshot.find(model_id)
            if entry is None:
                raise ModelSelectionError(f"'{model_id}' is not a registered model.")
            snapshot.register(ModelDescriptor(entry.id, status=ModelStatus(status)), replace_status=True)
            if status == ModelStatus.UNAVAILABLE:
                self._unavailable.add(entry.id)
            else:
                self._unavailable.discard(entry.id)

    def learn_capabilities(self, model_id: str, capabilities: ModelCapabilities) -> None:
        """Keeps what a model's server has said of it. What the configuration says still wins."""
        with self._lock:
            self._snapshot.learn(model_id, capabilities)

    def refresh_models(self) -> None:
        """Rereads configuration and catalog now. On a `ConfigError`, the last good ones stay."""
        with self._lock:
            self._take_edit(must_be_at_rest=False)

    def shutdown(self) -> None:
        """Writes the ledger and closes connections. A later call opens them again."""
        self._served_model.cache_clear()
        self._release()

    def after_fork(self) -> None:
        self._lock = RLock()
        if self._reloading:
            self._reloading = None
            self._watcher.forget_loaded()

    def _look_for_edit(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._reloading is None and self._watcher.has_settled_edit():
                    self._follow_edit()
            finally:
                self._lock.release()

    def _follow_edit(self) -> None:
        if self._watcher.bytes_watched < _QUICK_TO_LOAD_BYTES or self._may_block():
            self._reload()
            return
        self._reloading = done = Future[Snapshot]()

        def reload() -> None:
            try:
                with self._lock:
                    self._reload()
            finally:
                self._reloading = None
                done.set_result(self._snapshot)

        Thread(target=reload, name="modelreg-reload", daemon=True).start()

    def _reload(self) -> None:
        try:
            if self._take_edit(must_be_at_rest=True):
                log.info("Reloaded the configuration")
        except ConfigError as error:
            log.error("Keeping the last good configuration: %s", error)

    def _take_edit(self, must_be_at_rest: bool) -> bool:
        """Reads the files, and tells whether they now apply. Of a refused edit, only revocations do."""
        self._watcher.mark_loaded()
        edit = None
        try:
            snapshot = self._build(edit := self._read())
            if must_be_at_rest and self._watcher.changed_since_loaded():
                return False
            require_safe_edit(self._snapshot, snapshot)
        except ConfigError as error:
            if narrowed := with_revocations(self._snapshot.configuration, edit, self._source.texts):
                # In place, since building a snapshot reads other files, which the edit may have broken too.
                self._snapshot.configuration, self._snapshot.settings = narrowed, narrowed.settings
                self._replace(self._snapshot)
            self.reload_error = str(error)
            raise
        self._replace(snapshot)
        self.reload_error = None
        return True

    def _read(self) -> Configuration:
        configuration = self._source.load()
        gateway = configuration.settings.gateway
        if (gateway.keys or gateway.teams) and not configuration.texts:
            return replace(configuration, texts=self._source.texts())
        return configuration

    def _build(self, configuration: Configuration) -> Snapshot:
        snapshot = Snapshot(configuration, self._providers, self._application_catalog())
        self._validate(snapshot)
        for note in snapshot.configuration.notes:
            log.warning("%s", note)
        for descriptor in self._registered.values():
            snapshot.register(descriptor)
        for model_id in self._unavailable & snapshot.entries.keys():
            snapshot.register(ModelDescriptor(model_id, status=ModelStatus.UNAVAILABLE))
        return snapshot

    def _replace(self, new: Snapshot) -> None:
        for old in list(self._snapshot.entries.values()):
            if old.learned and (entry := new.entries.get(old.id)) and _place(entry) == _place(old):
                new.learn(old.id, old.learned)
        if new.settings.audit != "off" or self._snapshot.settings.audit != "off":
            self._accepted(new)
        self._snapshot = new


def _place(entry: ModelEntry) -> object:
    return entry.name, entry.runtime and entry.runtime.servers
