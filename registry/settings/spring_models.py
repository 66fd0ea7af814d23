"""Turns Spring AI's and Contexa's keys into modelreg's models, runtimes and defaults."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace
from pydantic import ValidationError

from registry.core.forking import lazy_property
from registry.settings.binder import Assignment
from registry.settings.configuration import KeyPath
from registry.settings.nodes import Node
from registry.settings.problems import Problems, UnusableValueError, shown
from registry.settings.schema import OptionSettings, Settings
from registry.settings.shapes import Shape, kebab, relaxed, settings_shape
from registry.settings.spring import (
    BEDROCK_REGION,
    CONTEXA_OLLAMA,
    MODEL_KEYS,
    OLLAMA_FIELDS,
    OPTIONS,
    PROVIDERS,
    ROOTS,
    SpringProvider,
    model_paths,
    option_paths,
    properties,
    selectors,
)

_DECIDES = re.compile(
    r"spring\.ai\.security\.(layer[3-9]\.model|mapping\..*)"
    r"|(spring\.ai|contexa\.llm)\.(?!security\.|mcp\.|vectorstore\.)(?!.*\b(image|audio|moderation|ocr|rerank)\b)"
    r"(.*\.)?(model|baseurl|endpoint|apiendpoint|url|deploymentname|completionspath|chat\.options\..*)"
)
_ADDRESS_KEYS = ("base_url", "api_key", "completions_path", "embeddings_path")
_ENDINGS = {
    "chat": ("completions_path", "/chat/completions"),
    "embedding": ("embeddings_path", "/embeddings"),
}


class _Found(NamedTuple):
    path: KeyPath
    assignment: Assignment
    value: Any
    """`None` where its placeholder cannot be filled."""

    @property
    def key(self) -> str:
        return ".".join(map(kebab, self.path))

    def __str__(self) -> str:
        return f"{self.assignment.node.origin}: {self.key}"


_Model = tuple[SpringProvider, _Found]


class SpringModels:
    """Adds to `assignments` what Spring's keys mean. modelreg's own keys in the same source still win."""

    def __init__(
        self,
        assignments: dict[KeyPath, list[Assignment]],
        value_of: Callable[[Assignment, KeyPath], Any],
        problems: Problems,
    ) -> None:
        self._ours = assignments
        self._theirs = {path: assignments.pop(path) for path in list(assignments) if path[0] in ROOTS}
        self._value_of = value_of
        self._problems = problems
        self._has_tiers = any(
            path[0] in ("layer1", "layer2", "tiers", "default_model") for path in assignments
        )
        self._taken: dict[str, tuple[str, str]] = {}
        self._unfilled: set[KeyPath] = set()
        self.notes: list[str] = []

    def translate(self) -> None:
        for provider in PROVIDERS:
            self._connect(provider, "chat", self._runtime_of(provider))
            self._add_options(provider)
        if address := self._first((*CONTEXA_OLLAMA, "base_url")):
            self._set(("runtimes", "ollama", "base_url"), address, address.value or [], priority=-1)
        self._add_models("chat")
        self._add_models("embedding")

    @staticmethod
    def unread_keys(documents: Sequence[Node], settings: Settings) -> Iterator[str]:
        """A note for each key about a model, its address or its options that modelreg cannot follow."""
        found = [pair for document in documents for pair in properties(document, *ROOTS)]
        known = {relaxed(".".join(path)) for path in model_paths()}
        for key, node in found:
            if _DECIDES.fullmatch(key) and key.partition("[")[0] not in known and node.value:
                yield f"{node.origin}: {key} is not read. Use modelreg's `runtimes` and `models` for it."
        has_a_chat_model = (
            settings.all_tiers
            or settings.default_model
            or any(each.type == "chat" for each in settings.models.values())
        )
        if not has_a_chat_model and any(key.startswith("spring.ai.") for key, _ in found):
            yield (
                "No chat model is named, and Spring AI's default is not assumed. "
                "Set spring.ai.NAME.chat.model."
            )

    @lazy_property
    def _chosen_provider(self) -> SpringProvider | None:
        """The provider that serves chat, where the file settles that. Only its variables must be set."""
        present = [
            provider
            for provider in PROVIDERS
            if any(map(provider.has_key, self._theirs)) and self._is_enabled(provider, "chat")
        ]
        if not (selector := self._first(*selectors("chat"))):
            return present[0] if len(present) == 1 else None
        names = map(relaxed, _names(selector))
        return next((each for name in names for each in present if each.is_named(name)), None)

    def _add_options(self, provider: SpringProvider) -> None:
        """Puts a provider's chat options on its runtime, since in Spring they hold for all its models."""
        runtime = ("runtimes", self._runtime_of(provider))
        for theirs, ours in OPTIONS.items():
            found = self._first(*option_paths(provider, theirs))
            # Ollama takes a negative length for no limit.
            if not (found and found.value) or (ours == "max_tokens" and found.value.startswith("-")):
                continue
            value = found.value.lower() if ours == "reasoning_effort" else found.value
            try:
                OptionSettings.model_validate({ours: value})
            except ValidationError:
                self.notes.append(f"{found} is not read, since `options` takes no such value.")
                continue
            if ("options", ours) not in self._ours:
                path = (*runtime, "options", ours)
                self._ours.setdefault(path, []).append(
                    replace(found.assignment, shape=_shape_at(path), rank=(found.assignment.rank[0], -2))
                )
        for theirs, place in OLLAMA_FIELDS.items() if provider.runtime == "ollama" else ():
            if (found := self._first(*option_paths(provider, theirs))) and found.value:
                self._set((*runtime, "extra_body", *place), found, found.value)

    def _add_models(self, kind: str) -> None:
        models = [(provider, model) for provider in PROVIDERS if (model := self._model_of(provider, kind))]
        own = self._first((*CONTEXA_OLLAMA, "model"), needed=True) if kind == "chat" else None
        if own and own.value:
            models.insert(0, (PROVIDERS[0], own))
        if selector := self._first(*selectors(kind)):
            chosen = self._chosen(kind, selector, models)
            # A lone model would become the default, though Spring was told to use another, or none.
            if chosen is None and not (kind == "chat" and self._has_tiers):
                return
        else:
            chosen = models[0] if own and own.value else None
            if len(models) > 1 and not chosen and not (kind == "chat" and self._has_tiers):
                self.notes.append(
                    f"Several providers name a {kind} model. Choose one with spring.ai.model.{kind}."
                )
        if chosen and not self._has_tiers:
            models = [each for each in models if each is chosen or not self._lacks_a_variable(each[0])]
        # The chosen one goes first, since only one model can have the bare name.
        for each in sorted(models, key=lambda each: each is not chosen):
            model_id = self._add_model(*each, kind)
            if each is chosen and kind == "chat":
                self._set(("default_model",), each[1], model_id, priority=-1)
            elif each is chosen:
                self._set(("models", model_id, "primary"), each[1], "true")

    def _model_of(self, provider: SpringProvider, kind: str) -> _Found | None:
        root = ("spring", "ai", *provider.keys)
        if not self._is_enabled(provider, kind):
            return None
        paths = [
            *((*root, kind, *key) for key in MODEL_KEYS),
            *([(*root, "model")] if kind == "chat" else []),
        ]
        model = self._first(*paths, needed=kind == "chat" and provider is self._chosen_provider)
        return model if model and model.value else None

    def _lacks_a_variable(self, provider: SpringProvider) -> bool:
        return any(map(provider.has_key, self._unfilled))

    def _is_enabled(self, provider: SpringProvider, kind: str) -> bool:
        enabled = self._first(("spring", "ai", *provider.keys, kind, "enabled"))
        return not (enabled and str(enabled.value).lower() == "false")

    def _add_model(self, provider: SpringProvider, model: _Found, kind: str) -> str:
        root, runtime, model_id = ("spring", "ai", *provider.keys), self._runtime_of(provider), model.value
        if self._taken.setdefault(model_id, (runtime, kind)) != (runtime, kind):
            model_id = f"{runtime}-{kind}/{model.value}"
            self._set(("models", model_id, "name"), model, model.value)
        if kind == "embedding":
            self._set(("models", model_id, "type"), model, kind)
            has_chat_fields = any(
                path in self._theirs for name in OLLAMA_FIELDS for path in option_paths(provider, name)
            )
            if has_chat_fields or any(
                (*root, use, key) in self._theirs for use in _ENDINGS for key in _ADDRESS_KEYS
            ):
                self._set(("runtimes", f"{runtime}-embedding", "provider"), model, runtime)
                self._connect(provider, kind, runtime := f"{runtime}-embedding")
        self._set(("models", model_id, "runtime"), model, runtime)
        return str(model_id)

    def _runtime_of(self, provider: SpringProvider) -> str:
        has_project = ("spring", "ai", *provider.keys, "project_id") in self._theirs
        has_key = ("spring", "ai", *provider.keys, "api_key") in self._theirs
        return "vertex" if provider.runtime == "gemini" and has_project and not has_key else provider.runtime

    def _connect(self, provider: SpringProvider, kind: str, runtime: str) -> None:
        root = ("spring", "ai", *provider.keys)
        # An unset variable of any other provider only leaves that one unusable, with a note.
        is_chosen = kind == "chat" and provider is self._chosen_provider
        needed = is_chosen and provider.selector in ("ollama", "openai", "anthropic")

        def setting(*keys: str) -> _Found | None:
            return self._first(
                *((*root, *under, key) for under in ((kind,), ()) for key in keys), needed=needed
            )

        if address := setting("base_url", "endpoint"):
            urls = [address.value] if isinstance(address.value, str) else address.value or []
            if provider.runtime in ("openai", "deepseek"):
                urls = [self._api_root(url, root, kind) for url in urls]
            self._set(("runtimes", runtime, "base_url"), address, urls)
        if key := setting("api_key"):
            self._set(("runtimes", runtime, "api_key"), key, key.value or "")
        cloud = (
            {"project": setting("project_id"), "location": setting("location")}
            if provider.runtime in ("gemini", "vertex")
            else {}
        )
        if provider.runtime == "bedrock":
            cloud["region"] = self._first(BEDROCK_REGION)
        for name, found in cloud.items():
            if found and found.value:
                self._set(("runtimes", runtime, name), found, found.value)

    def _api_root(self, url: str, root: KeyPath, kind: str) -> str:
        """The address with the path that Spring AI 1 adds: /v1, or the file's own. Version 2 adds none."""
        url, (key, ending) = url.rstrip("/"), _ENDINGS[kind]
        if (path := self._first((*root, kind, key))) and path.value:
            whole = f"{url}/{path.value.strip('/')}"
            if not whole.endswith(ending):
                self._problems.add(
                    path.assignment.node.origin, f"{kebab(key)} must end in {ending}.", path.path
                )
            return whole.removesuffix(ending)
        is_version_2 = (*root, kind, "model") in self._theirs
        return url if is_version_2 or re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"

    def _chosen(self, kind: str, selector: _Found, models: list[_Model]) -> _Model | None:
        names = _names(selector)
        if names == ["none"]:
            return None
        for name in map(relaxed, names):
            for each in models:
                if each[0].is_named(name):
                    return each
            # Spring would use Ollama's default model here, so a cloud that is listed later must not step in.
            if name == "ollama":
                break
        message = f"{selector.key} chooses '{shown(names[0])}', for which modelreg finds no {kind} model."
        origin = selector.assignment.node.origin
        if kind == "chat" and not self._has_tiers:
            self._problems.add(origin, f"{message} Name one, or set default-model.", selector.path)
        self.notes.append(f"{origin}: {message}")
        return None

    def _first(self, *paths: KeyPath, needed: bool = False) -> _Found | None:
        """The value from the latest source; within one source, that of the first path."""
        rivals = [
            (each.rank[0], -n, path, each)
            for n, path in enumerate(paths)
            for each in self._theirs.get(path, ())
        ]
        empty = None
        for *_, path, assignment in sorted(rivals, key=lambda rival: rival[:2], reverse=True):
            try:
                value = self._value_of(assignment, path)
            except UnusableValueError as error:
                found = _Found(path, assignment, None)
                if needed:
                    self._problems.add(assignment.node.origin, f"'{found.key}' {error}", path)
                self._unfilled.add(path)
                self.notes.append(f"{found} {error}")
                return found
            if isinstance(value, str | list):
                return _Found(path, assignment, value.strip() if isinstance(value, str) else value)
            # An address that was meant and is missing must not be taken for the provider's usual one.
            empty = empty or (_Found(path, assignment, None) if path[-1] == "base_url" else None)
        return empty

    def _set(self, path: KeyPath, found: _Found, value: str | list[str], priority: int = -2) -> None:
        node = replace(
            found.assignment.node,
            value=",".join(value) if isinstance(value, list) else value,
            style="variable",
        )
        self._ours.setdefault(path, []).append(
            Assignment((found.assignment.rank[0], priority), _shape_at(path), node)
        )


def _names(selector: _Found) -> list[str]:
    return [selector.value] if isinstance(selector.value, str) else selector.value or ["none"]


def _shape_at(path: KeyPath) -> Shape:
    shape = settings_shape()
    for key in path:
        shape = shape.fields[relaxed(key)] if shape.kind == "section" else shape.item
    return shape
