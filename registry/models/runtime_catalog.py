"""The catalog of bindings: its protocol, and the default over any list of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from registry.core.bindings import BindingType, LlmRuntimeBinding
from registry.core.errors import ConfigError, ModelSelectionError, did_you_mean
from registry.core.ports import ChatModel, EmbeddingModel


class LlmRuntimeCatalog(Protocol):
    """A source of bindings and of the models behind them."""

    def get_chat_bindings(self) -> Sequence[LlmRuntimeBinding]: ...

    def get_embedding_bindings(self) -> Sequence[LlmRuntimeBinding]: ...

    def find_binding(self, selector: str) -> LlmRuntimeBinding | None: ...

    def resolve_chat_model(self, selector: str) -> ChatModel: ...

    def resolve_primary_chat_model(self, priority: Sequence[str] = ()) -> ChatModel | None:
        """The first that a selector or provider in `priority` names, else the primary one."""


def primary_of(bindings: Sequence[LlmRuntimeBinding]) -> LlmRuntimeBinding | None:
    """The one marked primary or, as with Spring's beans, the only one."""
    only = bindings[0] if len(bindings) == 1 else None
    return next((binding for binding in bindings if binding.primary), only)


class BindingCatalog:
    """An `LlmRuntimeCatalog` over any list of bindings."""

    def __init__(
        self,
        bindings: Callable[[], Iterable[LlmRuntimeBinding]],
        resolve: Callable[[LlmRuntimeBinding], ChatModel],
    ) -> None:
        self._bindings = bindings
        self._resolve = resolve

    def get_chat_bindings(self) -> list[LlmRuntimeBinding]:
        return [binding for binding in self._bindings() if binding.type is BindingType.CHAT]

    def get_embedding_bindings(self) -> list[LlmRuntimeBinding]:
        return [binding for binding in self._bindings() if binding.type is BindingType.EMBEDDING]

    def find_binding(self, selector: str) -> LlmRuntimeBinding | None:
        matching = [binding for binding in self._bindings() if binding.matches(selector)]
        return min(
            matching, key=lambda each: (each.canonical_id() != selector, not each.primary), default=None
        )

    def resolve_chat_model(self, selector: str) -> ChatModel:
        binding = self.find_binding(selector)
        if binding is None or binding.type is not BindingType.CHAT:
            raise ModelSelectionError(f"No chat binding matches '{selector}'.")
        return self._resolve(binding)

    def resolve_primary_chat_model(self, priority: Sequence[str] = ()) -> ChatModel | None:
        bindings = self.get_chat_bindings()
        preferred = (
            binding
            for wanted in priority
            for binding in bindings
            if binding.matches(wanted) or wanted.lower() == (binding.provider or "").lower()
        )
        chosen = next(preferred, None) or primary_of(bindings)
        return self._resolve(chosen) if chosen else None


class BeanCatalog(BindingCatalog):
    """The application's own models. A bean that no binding mentions is bound under its name."""

    def __init__(
        self,
        chat_models: Mapping[str, ChatModel],
        embedding_models: Mapping[str, EmbeddingModel],
        bindings: Sequence[LlmRuntimeBinding],
    ) -> None:
        bound = {binding.bean_name: binding.type for binding in bindings if binding.bean_name}
        every = list(bindings)
        for kind, beans, method in (
            (BindingType.CHAT, chat_models, "complete"),
            (BindingType.EMBEDDING, embedding_models, "embed"),
        ):
            for name, bean in beans.items():
                if not callable(getattr(bean, method, None)):
                    raise ConfigError(
                        f"The {kind} model '{name}' in the container has no `{method}(request)` method."
                    )
                if name not in bound:
                    every.append(LlmRuntimeBinding(bean_name=name, type=kind, source="container"))
            for name in bound.keys() - beans.keys():
                if bound[name] is kind:
                    hint = did_you_mean(name, beans)
                    raise ConfigError(f"A binding names the bean '{name}', which is absent.{hint}")
        super().__init__(lambda: every, lambda binding: chat_models[binding.bean_name or ""])
        self.embedding_models = embedding_models


def bean_of(catalog: LlmRuntimeCatalog, binding: LlmRuntimeBinding) -> ChatModel | EmbeddingModel | None:
    if not binding.bean_name:
        return None
    if binding.type is BindingType.CHAT:
        return catalog.resolve_chat_model(binding.canonical_id())
    return catalog.embedding_models[binding.bean_name] if isinstance(catalog, BeanCatalog) else None
