"""The runtimes of one configuration, by name."""

from __future__ import annotations

from typing import Protocol

from registry.core.errors import did_you_mean
from registry.core.runtime import Provider, Runtime
from registry.models.runtime_builder import RuntimeBuilder
from registry.settings.configuration import Configuration
from registry.settings.schema import RuntimeSettings


class Providers(Protocol):
    """Looks providers up by name."""

    def find_provider(self, name: str) -> Provider | None: ...

    def provider_names(self) -> list[str]: ...


class Runtimes:
    """The configured runtimes, and on demand the one that each provider has by default."""

    def __init__(self, configuration: Configuration, providers: Providers) -> None:
        self._configuration = configuration
        self._providers = providers
        self.configured = {
            name: RuntimeBuilder(configuration, name, settings, self._provider_of(name, settings)).build()
            for name, settings in configuration.settings.runtimes.items()
        }
        self._by_name = {name.lower(): runtime for name, runtime in self.configured.items()}

    def named(self, name: str) -> Runtime | None:
        """A configured runtime, or a provider's default one."""
        if runtime := self.configured.get(name) or self._by_name.get(name.lower()):
            return runtime
        provider = self._providers.find_provider(name)
        if provider is None:
            return None
        if provider.name not in self._by_name:
            defaults = RuntimeSettings.model_construct()  # Validating would build its schema again.
            builder = RuntimeBuilder(self._configuration, provider.name, defaults, provider)
            self._by_name[provider.name] = builder.build()
        return self._by_name[provider.name]

    def for_guess(self, provider: str) -> Runtime | None:
        """Where a model goes whose provider was guessed from its name."""
        # `provider: openai` names a protocol that anyone may serve, so it says nothing of who has GPT.
        if provider not in self._by_name and provider != "openai":
            own = [runtime for runtime in self.configured.values() if runtime.provider.name == provider]
            if len(own) == 1 and (own[0].free or not own[0].provider.self_hosted):
                return own[0]
        return self.named(provider)

    def suggest(self, name: str) -> str:
        return did_you_mean(name, [*self.configured, *self._providers.provider_names()])

    def _provider_of(self, name: str, settings: RuntimeSettings) -> Provider:
        if provider := self._providers.find_provider(settings.provider or name):
            return provider
        known = self._providers.provider_names()
        problem = (
            f"has the unknown provider '{settings.provider}'" if settings.provider else "needs a `provider`"
        )
        hint = did_you_mean(settings.provider or name, known) or f" Use one of: {', '.join(known)}."
        raise self._configuration.error(("runtimes", name, "provider"), f"runtime '{name}' {problem}.{hint}")
