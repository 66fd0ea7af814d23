"""Turns the names of variables into the keys that they set."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable

from registry.settings.binder import Binder
from registry.settings.configuration import KeyPath
from registry.settings.nodes import Node, from_python
from registry.settings.problems import near_miss
from registry.settings.shapes import Shape, bare, relaxed, settings_shape
from registry.settings.spring import root_shape
from registry.settings.variables import PREFIX, Variables, latest

SHORTCUTS = ("BASE_URL", "MODEL", "API_KEY", "PROVIDER")
_NOT_SETTINGS = ("CONFIG", "PROFILES", "SAFE_MODE", "RECEIPT_KEY", *SHORTCUTS)
_OTHER_NAMES = {
    **dict.fromkeys(("ACTIVE_PROFILE", "ACTIVE_PROFILES", "PROFILES_ACTIVE", "PROFILES_INCLUDE"), "PROFILES"),
    **dict.fromkeys(("CONFIG_FILE", "CONFIG_PATH", "CONFIG_LOCATION"), "CONFIG"),
}
_SPRING_PREFIXES = ("SPRING_AI_", "SPRING_APPLICATION_NAME", "CONTEXA_LLM_")
_LIKE_A_SETTING = re.compile(
    r"^(LAYER_?\d|TIERS?_?\d|(TIERS?|RUNTIMES|MODELS|BREAKER|OPTIONS|PER_?USER)[_.])"
    r"|LOCAL(_?ONLY|$)|USD|BUDGET|IDENTIFIER|MASK|RATE_?LIMIT|PER_?MINUTE"
)
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d\w*)$")
"""Kubernetes makes such variables for each service whose name starts with modelreg."""
_MAX_WORDS = 32


class VariableBinder:
    """Binds modelreg's and Spring's variables as settings."""

    def __init__(
        self,
        binder: Binder,
        is_placeholder: Callable[[str], bool],
        known_names: Callable[[KeyPath], Iterable[str]],
    ) -> None:
        """`is_placeholder` tells a variable that a file refers to. `known_names` lists a map's entries."""
        self._binder = binder
        self._is_placeholder = is_placeholder
        self._known_names = known_names

    def bind(self, sources: list[Variables], *, has_file: bool, openai_address: bool) -> None:
        shortcuts = {
            name: node
            for name in SHORTCUTS
            if (node := latest(sources, PREFIX + name)) and not self._is_placeholder(PREFIX + name)
        }
        last = max(
            (n for n, source in enumerate(sources) for name in shortcuts if PREFIX + name in source.ours),
            default=-1,
        )
        for number, source in enumerate(sources):
            self._binder.next_source()
            for name, node in source.ours.items():
                if name.startswith(_SPRING_PREFIXES):
                    self._binder.bind(root_shape(shared=True), node.under(*_spring_keys(name)))
            self._binder.next_source()
            if number == last:
                self._bind_shortcuts(shortcuts, has_file=has_file, on_openai=openai_address and not has_file)
            self._binder.next_source()
            # Sorted, so that a model named by a layer's variable is known before MODELREG_MODELS__ is read.
            for name, node in sorted(source.ours.items()):
                if name.startswith(PREFIX):
                    self._bind_own(name.removeprefix(PREFIX), node)

    def _bind_own(self, name: str, node: Node) -> None:
        if name in _NOT_SETTINGS or name.startswith("TEST_"):
            return
        if not node.value and not relaxed(name).endswith("apikey"):
            return
        root, first = settings_shape(), name.partition("__")[0]
        typed, levels = name.strip("_").split("__"), _levels(root, re.findall(r"[^_.]+", name))
        has_all_levels = len(levels or ()) <= len(typed) or self._names_an_entry(typed, node)
        if relaxed(first) in root.fields and has_all_levels:
            self._binder.bind(root, self._nested(name.lower().split("__"), node))
        elif self._is_placeholder(PREFIX + name):
            return
        elif levels and not has_all_levels:
            example = PREFIX + "__".join(levels)
            self._binder.problems.add(node.origin, f"two underscores separate the levels, as in {example}.")
        elif first != name:
            self._binder.bind(root, node.under(*name.lower().split("__")))
        elif meant := _OTHER_NAMES.get(name) or near_miss(
            name, [*_NOT_SETTINGS, *(field.name for field in root.fields.values())]
        ):
            self._binder.problems.add(node.origin, f"unknown variable. Did you mean {PREFIX}{meant.upper()}?")
        elif _LIKE_A_SETTING.search(name) and not _SERVICE_LINK.search(name):
            self._binder.problems.add(
                node.origin,
                "is no setting. Write a setting's keys with two underscores between them, "
                f"as in {PREFIX}TIERS__WARD__LOCAL_ONLY or {PREFIX}PER_USER__DAILY_USD.",
            )

    def _names_an_entry(self, typed: list[str], node: Node) -> bool:
        """True if the second level is a name, though it holds a key's word, as in TIERS__LONG_CACHE."""
        if len(typed) != 2:
            return len(typed) > 2
        known = map(bare, self._known_names((typed[0].lower(),)))
        return node.value.startswith("{") or bare(typed[1]) in known

    def _nested(self, segments: list[str], node: Node) -> Node:
        shape: Shape | None = settings_shape()
        path: KeyPath = ()
        keys = []
        for segment in segments:
            if shape and shape.kind in ("map", "json"):
                segment = self._existing_name(segment, path, node)
                keys.append(f"[{segment}]")
                shape = shape.item
            else:
                keys.append(segment)
                shape = shape and (shape.item if shape.kind == "list" else shape.fields.get(relaxed(segment)))
                segment = shape.name if shape else segment
            path = (*path, segment)
        if shape and shape.kind in ("section", "map", "list", "json") and node.value.startswith(("{", "[")):
            try:
                node = from_python(json.loads(node.value), node.source)
            except (ValueError, RecursionError):
                if shape.kind != "list":
                    self._binder.problems.add(node.origin, "starts like JSON but is not valid JSON.")
                    node = Node("", node.source, style="variable")
        return node.under(*keys)

    def _existing_name(self, segment: str, path: KeyPath, node: Node) -> str:
        """The entry that a variable means. It can't spell `qwen2.5:7b`, so punctuation doesn't count."""
        wanted = bare(segment)
        matches = sorted({name for name in self._known_names(path) if bare(name) == wanted})
        if len(matches) > 1:
            matches = [name for name in matches if re.sub(r"\W", "_", name.lower()) == segment] or matches
        if len(matches) > 1:
            self._binder.problems.about(
                node.origin, path, "has several names that fit. Set this one in the file."
            )
        return matches[0] if matches else segment.replace("_", "-") if path[-1] == "headers" else segment

    def _bind_shortcuts(self, given: dict[str, Node], *, has_file: bool, on_openai: bool) -> None:
        address, model, key, provider = (given.get(name) for name in SHORTCUTS)
        runtime = "default" if address or provider else "openai" if on_openai else None
        if address and not provider:
            is_ollama = re.search(r":11434(/v1)?/?\s*$", address.value)
            provider = Node("ollama" if is_ollama else "openai", address.source, style="variable")
        settings: dict[KeyPath, Node | None] = {("default_model",): model}
        if runtime:
            for field, node in (("base_url", address), ("api_key", key), ("provider", provider)):
                settings["runtimes", runtime, field] = node
        if runtime and model:
            settings["models", f"[{model.value}]", "runtime"] = Node(runtime, model.source, style="variable")
        elif key and model and not has_file:
            self._binder.problems.add(
                key.origin, f"set {PREFIX}BASE_URL or {PREFIX}PROVIDER too: the key needs a server."
            )
        for path, node in settings.items():
            if node:
                self._binder.bind(settings_shape(), node.under(*path))


def _levels(shape: Shape, words: list[str]) -> list[str] | None:
    """Groups a variable's words into the keys of one setting, or returns `None` if they spell none."""
    if not words:
        return []
    if len(words) > _MAX_WORDS:
        return None
    if shape.kind == "json" or (shape.kind == "list" and words[0].isdecimal()):
        return ["_".join(words)]
    for count in range(1, len(words) + 1) if shape.kind == "map" else range(len(words), 0, -1):
        inner = shape.item if shape.kind == "map" else shape.fields.get(relaxed("".join(words[:count])))
        if inner and (rest := _levels(inner, words[count:])) is not None:
            return ["_".join(words[:count]), *rest]
    return None


def _spring_keys(name: str) -> list[str]:
    """Splits a Spring variable into keys by the schema, since `_` separates both levels and words."""
    shape, words, keys = root_shape(shared=True), name.lower().split("_"), []
    while words:
        if shape.kind == "list":
            count, shape = 1, shape.item
        else:
            counts = (count for count in range(len(words), 0, -1) if "".join(words[:count]) in shape.fields)
            count = next(counts, len(words))
            shape = shape.fields.get("".join(words[:count]), shape)
        keys.append("-".join(words[:count]))
        words = words[count:]
    return keys
