"""The paths of a Spring application's file that are ours, and how to tell such a file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from registry.settings.configuration import KeyPath
from registry.settings.nodes import Node, Pairs, leaves
from registry.settings.shapes import Shape, relaxed, settings_shape, split_key


class SpringProvider(NamedTuple):
    """One of Spring AI's model starters that modelreg can stand in for."""

    keys: KeyPath
    """Under `spring.ai`."""
    runtime: str
    selector: str
    """Its name in `spring.ai.model.chat`."""

    def has_key(self, path: KeyPath) -> bool:
        return path[2:][: len(self.keys)] == self.keys

    def is_named(self, name: str) -> bool:
        return relaxed(name) in (relaxed(self.selector), self.runtime)


PROVIDERS = (
    SpringProvider(("ollama",), "ollama", "ollama"),
    SpringProvider(("openai",), "openai", "openai"),
    SpringProvider(("openai_sdk",), "openai", "openai-sdk"),
    SpringProvider(("anthropic",), "anthropic", "anthropic"),
    SpringProvider(("azure", "openai"), "azure", "azure-openai"),
    SpringProvider(("mistralai",), "mistral", "mistral"),
    SpringProvider(("deepseek",), "deepseek", "deepseek"),
    SpringProvider(("google", "genai"), "gemini", "google-genai"),
    SpringProvider(("vertex", "ai", "gemini"), "vertex", "vertexai"),
    SpringProvider(("bedrock", "converse"), "bedrock", "bedrock-converse"),
)
CONNECTION_KEYS = ("base_url", "endpoint", "api_key", "project_id", "location")
MODEL_KEYS: tuple[KeyPath, ...] = (
    *((*under, key) for key in ("deployment_name", "model") for under in ((), ("options",))),
    ("text", "model"),
    ("text", "options", "model"),
)
"""Under `chat` or `embedding`: Spring AI 2's, and version 1's with `options`."""
OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "seed", "reasoning_effort", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    **dict.fromkeys(
        ("max_completion_tokens", "max_output_tokens", "num_predict", "max_tokens"), "max_tokens"
    ),
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "stop_sequences": "stop",
}
"""Spring AI's chat options, each with ours."""
OLLAMA_FIELDS: dict[str, KeyPath] = {
    "keep_alive": ("keep_alive",),
    **{
        name: ("options", name)
        for name in ("num_ctx", "num_gpu", "num_thread", "num_batch", "num_keep", "min_p", "repeat_last_n")
    },
}
"""Further options of Ollama's, each with its place in a request."""
CONTEXA_OLLAMA: KeyPath = ("contexa", "llm", "chat", "ollama")
BEDROCK_REGION: KeyPath = ("spring", "ai", "bedrock", "aws", "region")


def selectors(kind: str) -> tuple[KeyPath, ...]:
    """The keys that say which provider serves `chat` or `embedding`. The first that is set decides."""
    return (
        ("contexa", "llm", "selection", kind, "priority"),
        ("contexa", "llm", f"{kind}_model_priority"),
        ("spring", "ai", kind, "model", "priority"),
        ("spring", "ai", "model", kind),
    )


def option_paths(provider: SpringProvider, name: str) -> tuple[KeyPath, ...]:
    """Spring AI 2's key for a chat option, and version 1's."""
    return tuple(("spring", "ai", *provider.keys, "chat", *under, name) for under in ((), ("options",)))


@cache
def model_paths() -> tuple[KeyPath, ...]:
    """Every Spring key that `spring_models` reads."""
    use_keys = (
        *MODEL_KEYS,
        *((key,) for key in (*CONNECTION_KEYS, "enabled", "completions_path", "embeddings_path")),
    )
    of_a_provider = (
        *((key,) for key in (*CONNECTION_KEYS, "model")),
        *((kind, *key) for kind in ("chat", "embedding") for key in use_keys),
    )
    return (
        *(("spring", "ai", *provider.keys, *key) for provider in PROVIDERS for key in of_a_provider),
        *(path for provider in PROVIDERS for name in OPTIONS for path in option_paths(provider, name)),
        *(path for name in OLLAMA_FIELDS for path in option_paths(PROVIDERS[0], name)),
        *selectors("chat"),
        *selectors("embedding"),
        (*CONTEXA_OLLAMA, "model"),
        (*CONTEXA_OLLAMA, "base_url"),
        BEDROCK_REGION,
    )


ROOTS = ("spring", "contexa")
_BOOT_ROOTS = ("server", "logging", "management")
_PROFILE_KEYS = ("spring.profiles", "spring.config.activate")
_GUARDED = ("security", "layer1", "layer2", "model", "base_url", "timeout_ms")
_GUARDED_ROOTS = (
    "local_only",
    "monthly_usd",
    "daily_usd",
    "per_user",
    "identifiers",
    "identifier_rules",
    "tiers",
    "layer1",
    "layer2",
    "default_model",
    "runtimes",
)


def properties(document: Node, *roots: str) -> Iterator[tuple[str, Node]]:
    """The values under the given top-level keys, by their flat and relaxed keys."""
    for key, node in document.value if isinstance(document.value, Pairs) else ():
        if relaxed(split_key(key)[0]) in roots:
            yield from ((relaxed(name), leaf) for name, leaf in leaves(node, key))


def is_spring(documents: Iterable[Node]) -> bool:
    """True for a Spring application's files. Profile keys alone don't count, since ours use them too."""
    keys = [key for document in documents for key, _ in properties(document, *ROOTS, *_BOOT_ROOTS)]
    return any(key.startswith(ROOTS) for key in keys) and not all(
        key.startswith(_PROFILE_KEYS) for key in keys
    )


def own_shape() -> Shape:
    """Our keys, beside which Spring's are passed over: for documents that have only its profile keys."""
    own = settings_shape()
    return replace(own, fields={**own.fields, **{name: _route(name) for name in ROOTS}})


@cache
def root_shape(*, shared: bool) -> Shape:
    """Our keys and Spring's. `shared` says that other programs' keys stand beside them."""
    own = settings_shape()
    fields = {**own.fields, "spring": _spring(), "contexa": _route("contexa", *_tree(("contexa",)))}
    if not shared:
        return replace(own, fields=fields)
    # An application may well have sections of its own with these names.
    for name in ("gateway", "options", "breaker", "cache", "routing"):
        fields[name] = _tolerant(fields[name], (name,), deep=False)
    return replace(own, fields=fields, guarded=_GUARDED_ROOTS)


def _spring() -> Shape:
    own = settings_shape().fields
    layers = [own["layer1"], own["layer2"]]
    timeouts = (
        _route(layer.name, replace(layer.fields["timeoutms"], target=(layer.name, "timeout_ms"), priority=-1))
        for layer in layers
    )
    security = _route(
        "security", *(_tolerant(layer, (layer.name,)) for layer in layers), _route("tiered", *timeouts)
    )
    name = Shape("text", "name", target=("application_name",), priority=-1)
    security = replace(security, guarded=("layer1", "layer2", "local_only", "monthly_usd", "daily_usd"))
    return _route("spring", _route("application", name), _route("ai", security, *_tree(("spring", "ai"))))


def _tree(prefix: KeyPath, paths: Sequence[KeyPath] | None = None) -> Iterator[Shape]:
    """The shapes of the keys under `prefix`. Each is kept at its own path, for `spring_models` to read."""
    children: defaultdict[KeyPath, list[KeyPath]] = defaultdict(list)
    for path in model_paths() if paths is None else paths:
        if path[: len(prefix)] == prefix:
            children[path[: len(prefix) + 1]].append(path)
    for child, below in children.items():
        if below != [child]:
            yield _route(child[-1], *_tree(child, below))
        elif child[-1] in ("base_url", "stop", "stop_sequences") or child[-1].endswith("priority"):
            yield Shape("list", child[-1], items=Shape("text"), target=child)
        else:
            yield Shape("text", child[-1], target=child)


def _route(name: str, *fields: Shape) -> Shape:
    guarded = tuple(
        field.name
        for field in fields
        if field.name in _GUARDED and not (field.name == "model" and field.fields)
    )
    return Shape("section", name, {relaxed(field.name): field for field in fields}, guarded=guarded)


def _tolerant(shape: Shape, target: KeyPath | None = None, *, deep: bool = True) -> Shape:
    if shape.kind == "list":
        return replace(shape, items=_tolerant(shape.item))
    if shape.kind != "section":
        return shape
    fields = {key: _tolerant(field) for key, field in shape.fields.items()} if deep else shape.fields
    return replace(shape, fields=fields, guarded=tuple(shape.fields), target=target)
