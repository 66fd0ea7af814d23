"""The catalog of bindings: its protocol, and the default over any list of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from registry.core.bindings import BindingType, LlmRuntimeBinding
from registry.core.errors import ConfigError, ModelSelectionError, did_you_mean
from registry.core.ports import ChatModel


class LlmRuntimeCatalog(Protocol):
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


def bean_catalog(beans: Mapping[str, ChatModel], bindings: Sequence[LlmRuntimeBinding]) -> BindingCatalog:
    """The application's own models. A bean that no binding mentions is bound under its name."""
    for name, bean in beans.items():
        if not isinstance(bean, ChatModel):
            raise ConfigError(f"The chat model '{name}' in the container has no `complete(request)` method.")
    bound = {binding.bean_name for binding in bindings if binding.bean_name}
    for name in bound - beans.keys():
        raise ConfigError(f"A binding names the bean '{name}', which is absent.{did_you_mean(name, beans)}")
    unbound = [LlmRuntimeBinding(bean_name=name, source="container") for name in beans if name not in bound]
    return BindingCatalog(lambda: [*bindings, *unbound], lambda binding: beans[binding.bean_name or ""])
