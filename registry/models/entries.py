"""Makes a `ModelEntry` from a `models:` entry, a binding or a bare name, by the four provider rules."""

from __future__ import annotations

from dataclasses import replace

from registry.core.bindings import BindingType, LlmRuntimeBinding
from registry.core.descriptors import NO_OPTIONS, ModelCapabilities, ModelDescriptor, ModelOptions
from registry.core.limits import model_scope
from registry.core.money import to_nanos
from registry.core.ports import ChatModel, EmbeddingModel
from registry.core.runtime import Runtime
from registry.models.entry import ModelEntry
from registry.models.families import find_quirk
from registry.models.inference import UNBOUND, guess_provider
from registry.models.runtimes import Runtimes, rate_limit
from registry.settings.configuration import Configuration
from registry.settings.schema import ModelSettings, OptionSettings


def options_of(settings: OptionSettings | None) -> ModelOptions:
    return ModelOptions(**dict(settings)) if settings else NO_OPTIONS


class EntryFactory:
    """Decides which runtime serves a model, and builds its entry."""

    def __init__(self, configuration: Configuration, runtimes: Runtimes) -> None:
        self._configuration = configuration
        self._runtimes = runtimes

    def from_name(self, model_id: str, name: str | None = None) -> ModelEntry:
        name = name or model_id
        prefix, _, rest = name.partition("/")
        if rest and (runtime := self._prefixed_runtime(prefix, rest)):
            entry = self.on_runtime(model_id, rest, runtime, f"rule 2: the prefix '{prefix}/'")
            return replace(entry, prefixed=True)
        provider, rule = guess_provider(name)
        guessed = None if provider == UNBOUND else self._runtimes.for_guess(provider)
        return self.on_runtime(model_id, name, guessed, rule)

    def on_runtime(self, model_id: str, name: str, runtime: Runtime | None, rule: str) -> ModelEntry:
        stated = self._configuration.settings.runtimes.get(runtime.id) if runtime else None
        provider, options = runtime.provider.name if runtime else UNBOUND, stated.options if stated else None
        descriptor = ModelDescriptor(model_id, model_id, provider, options=options_of(options))
        forwarded = find_quirk(name.strip(), "ollama_cloud") is not None
        return ModelEntry(
            id=model_id, descriptor=descriptor, name=name, rule=rule, runtime=runtime, forwarded=forwarded
        )

    def from_settings(self, model_id: str, settings: ModelSettings) -> ModelEntry:
        path = ("models", model_id)
        if settings.runtime is None:
            entry = self.from_name(model_id, settings.name)
        elif runtime := self._runtimes.named(settings.runtime):
            entry = self.on_runtime(
                model_id, settings.name or model_id, runtime, "rule 1: its `models:` entry"
            )
        else:
            problem = f"model '{model_id}' names the unknown runtime '{settings.runtime}'."
            raise self._configuration.error(
                (*path, "runtime"), problem + self._runtimes.suggest(settings.runtime)
            )
        if settings.price and settings.price.output is None and settings.type == "chat":
            raise self._configuration.error(
                (*path, "price"), f"the price of '{model_id}' needs `output` too."
            )
        stated = ModelDescriptor(
            model_id,
            settings.display_name,
            version=settings.version,
            capabilities=ModelCapabilities(**dict(settings.capabilities or {})),
            options=options_of(settings.options),
        )
        binding = LlmRuntimeBinding(
            runtime_id=settings.runtime,
            provider=entry.descriptor.provider,
            model_id=model_id,
            aliases=settings.aliases,
            type=BindingType(settings.type),
            primary=settings.primary,
            source=self._configuration.origin(*path),
        )
        return replace(
            entry,
            descriptor=entry.descriptor.merged(stated),
            binding=binding,
            embedding=settings.type == "embedding",
            price=settings.price,
            monthly_nanos=None if settings.monthly_usd is None else to_nanos(settings.monthly_usd),
            daily_nanos=None if settings.daily_usd is None else to_nanos(settings.daily_usd),
            api=settings.api,
            extra_body=settings.extra_body,
            rate_limit=rate_limit(model_scope(model_id), settings.rate_limit),
        )

    def from_binding(
        self,
        binding: LlmRuntimeBinding,
        bean: ChatModel | EmbeddingModel | None,
        configured: ModelEntry | None,
    ) -> ModelEntry:
        """An application's binding decides where the model runs; `configured` keeps its YAML settings."""
        entry = configured or self.from_name(binding.canonical_id())
        provider = binding.provider or entry.descriptor.provider
        runtime = None
        if bean is None:
            places = filter(None, (binding.runtime_id, binding.provider))
            runtime = next(filter(None, map(self._runtimes.named, places)), None)
            runtime = runtime or (None if binding.runtime_id or binding.provider else entry.runtime)
        if written := entry.binding:
            aliases = (*written.aliases, *binding.aliases)
            primary = binding.primary or written.primary
            binding = replace(binding, model_id=entry.id, aliases=aliases, primary=primary)
        return replace(
            entry,
            descriptor=entry.descriptor.merged(ModelDescriptor(entry.id, provider=provider)),
            name=entry.name if configured or runtime is entry.runtime else entry.id,
            rule="rule 1: a binding in the container",
            runtime=runtime,
            bean=bean,
            replaces_remote=entry.runtime is not None and not entry.local,
            binding=binding,
            embedding=binding.type is BindingType.EMBEDDING,
        )

    def _prefixed_runtime(self, prefix: str, rest: str) -> Runtime | None:
        runtime = self._runtimes.named(prefix)
        # Hub IDs such as google/gemma-3 and openai/gpt-oss-20b only look like a prefix.
        if runtime is None or runtime.id.lower() != prefix.lower():
            return None
        at_openai = runtime.id == "openai" and any(
            each.url == runtime.provider.base_url for each in runtime.servers
        )
        return None if at_openai and rest.lower().startswith("gpt-oss") else runtime
