"""Which profiles are active, and which `---` documents they switch on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from registry.core.errors import ConfigError, did_you_mean
from registry.settings.binder import QUOTE_IT
from registry.settings.nodes import MAX_DEPTH, Node
from registry.settings.placeholders import Placeholders
from registry.settings.problems import UnusableValueError, near_miss, near_name, shown
from registry.settings.shapes import bare, relaxed
from registry.settings.spring import properties

DEFAULT = "default"

_NAME = re.compile(r"\w[\w.+@-]{0,99}")
_CONDITIONS = ("spring.config.activate.onprofile", "spring.profiles")
_PLATFORM = "spring.config.activate.oncloudplatform"
_ACTIVE = "spring.profiles.active"
_INCLUDE = "spring.profiles.include"
_DEFAULT = "spring.profiles.default"
_GROUP = "spring.profiles.group."
_AZURE = {"WEBSITE_SITE_NAME", "WEBSITE_INSTANCE_ID", "WEBSITE_RESOURCE_GROUP", "WEBSITE_SKU"}
_PLATFORMS: dict[str, Callable[[Mapping[str, str]], bool]] = {
    "cloud_foundry": lambda environ: "VCAP_APPLICATION" in environ or "VCAP_SERVICES" in environ,
    "heroku": lambda environ: "DYNO" in environ,
    "sap": lambda environ: "HC_LANDSCAPE" in environ,
    "nomad": lambda environ: "NOMAD_ALLOC_ID" in environ,
    "kubernetes": lambda environ: "KUBERNETES_SERVICE_HOST" in environ,
    "azure_app_service": _AZURE.issubset,
    "aws_ecs": lambda environ: environ.get("AWS_EXECUTION_ENV", "").startswith("AWS_ECS"),
    "none": lambda _: True,
}
"""How Spring Boot detects each platform. The first that it finds counts."""


def split_names(text: str, origin: str) -> list[str]:
    names = [name for part in text.split(",") if (name := part.strip())]
    if not all(_NAME.fullmatch(name) for name in names):
        raise ConfigError(f"{origin}: profile names are letters, digits and '-_.+@', separated by commas.")
    return names


class Profiles:
    """The active profiles, and the test of whether a document applies under them."""

    def __init__(self, chosen: Sequence[str], main: Sequence[Node], environ: Mapping[str, str]) -> None:
        """`chosen` is what the caller or our variable asked for. If empty, Spring's keys in `main` decide."""
        self._environ = environ
        self._always = [document for document in main if is_unconditional(document)]
        self._placeholders = Placeholders(environ, self._always)
        self._keys: dict[str, list[Node]] = {}
        for key, nodes in (pair for document in self._always for pair in spring_keys(document).items()):
            # Each source adds to the included profiles. Any other key is replaced.
            self._keys[key] = [*self._keys.get(key, ()), *nodes] if key == _INCLUDE else nodes
        self._mentioned: set[str] = set()
        self.active = self._with_groups([*self._listed(_INCLUDE), *(chosen or self._listed(_ACTIVE))])
        self.effective = self.active or self._with_groups(self._listed(_DEFAULT) or [DEFAULT])

    def require(self, name: str, origin: str | None, with_files: Sequence[str]) -> None:
        """Raises if a profile with no file is mistyped, since that could leave out `local-only`.

        With no `origin`, Spring's keys chose it. It may then be meant for other files, so only a slip raises.
        """
        if name == DEFAULT or name in self._mentioned or _group_key(name) in self._keys:
            return
        known = [*self._mentioned, *with_files]
        if origin or near_name(name, set(known) - set(self.effective)):
            raise ConfigError(
                f"{origin or 'spring.profiles'}: profile '{shown(name)}' matches nothing: it has no file, "
                f"and no document has that on-profile.{did_you_mean(name.lower(), known)}"
            )

    def require_no_more(self, documents: Iterable[Node]) -> None:
        """Raises, as Spring does, if a profile's own document chooses profiles. That comes too late."""
        for document in (each for each in documents if not any(each is main for main in self._always)):
            for key, nodes in spring_keys(document).items():
                if key in (_ACTIVE, _INCLUDE):
                    names = {name for node in nodes for name in split_names(self._text(node), node.origin)}
                    if not names.issubset(self.effective):
                        raise ConfigError(
                            f"{nodes[0].origin}: a profile can't switch on another. "
                            "List both under spring.profiles.group in the main file."
                        )

    def applies(self, document: Node) -> bool:
        conditions = _conditions(document)
        platforms = [self._platform_of(node) for node in conditions.pop(_PLATFORM, ())]
        matches = [self._matches(node) for nodes in conditions.values() for node in nodes]
        return (not matches or any(matches)) and (not platforms or self._platform() in platforms)

    def _platform(self) -> str:
        if stated := self._keys.get("spring.main.cloudplatform"):
            return self._platform_of(stated[0])
        return next(name for name, is_detected in _PLATFORMS.items() if is_detected(self._environ))

    def _platform_of(self, node: Node) -> str:
        typed = relaxed(self._text(node).strip())
        if name := next((name for name in _PLATFORMS if relaxed(name) == typed), None):
            return name
        raise ConfigError(f"{node.origin}: the cloud platform should be one of: {', '.join(_PLATFORMS)}.")

    def _matches(self, node: Node) -> bool:
        if node.style == "tagged":
            raise ConfigError(f"{node.origin}: 'on-profile' {QUOTE_IT}")
        results = []
        for expression in self._text(node).split(","):
            tokens = re.findall(r"[()!&|]|[^\s()!&|]+", expression)[::-1]
            self._mentioned.update(filter(_NAME.fullmatch, tokens))
            for token in {*tokens} - {*self.effective}:
                if active := next((name for name in self.active if bare(name) == bare(token)), None):
                    names = f"'{shown(token)}' is not the active profile, '{shown(active)}'"
                    raise ConfigError(f"{node.origin}: {names}. Spell them alike.")
            try:
                results.append(self._evaluate(tokens, None, 0))
            except ValueError:
                raise ConfigError(
                    f"{node.origin}: 'on-profile' takes a name or an expression such as 'prod & !(eu | us)'. "
                    "Mixing '&' and '|' needs parentheses."
                ) from None
        return any(results)

    def _evaluate(self, tokens: list[str], closing: str | None, depth: int) -> bool:
        """Consumes the reversed `tokens` up to `closing`."""
        operands, operators = [self._operand(tokens, depth)], set()
        while (token := tokens.pop() if tokens else None) != closing:
            operators.add(token)
            if operators not in ({"&"}, {"|"}):
                raise ValueError
            operands.append(self._operand(tokens, depth))
        return all(operands) if "&" in operators else any(operands)

    def _operand(self, tokens: list[str], depth: int) -> bool:
        if not tokens or depth > MAX_DEPTH or (token := tokens.pop()) in "&|)":
            raise ValueError
        if token == "!":
            return not self._operand(tokens, depth + 1)
        return self._evaluate(tokens, ")", depth + 1) if token == "(" else token in self.effective

    def _with_groups(self, names: list[str]) -> tuple[str, ...]:
        found: dict[str, None] = {}
        pending = names[::-1]
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = None
                pending.extend(reversed(self._listed(_group_key(name))))
        return tuple(found)

    def _listed(self, key: str) -> list[str]:
        return [
            name for node in self._keys.get(key, ()) for name in split_names(self._text(node), node.origin)
        ]

    def _text(self, node: Node) -> str:
        try:
            return self._placeholders.expand(node)
        except UnusableValueError as error:
            raise ConfigError(f"{node.origin}: the profile {error}") from None


def is_unconditional(document: Node) -> bool:
    return not _conditions(document)


def _group_key(name: str) -> str:
    return _GROUP + relaxed(name)


def spring_keys(document: Node) -> dict[str, list[Node]]:
    """The values under `spring`, by flat and relaxed key. A list's items share one key."""
    keys: dict[str, list[Node]] = {}
    for key, node in properties(document, "spring"):
        keys.setdefault(key.partition("[")[0].rstrip("."), []).append(node)
    return keys


def _conditions(document: Node) -> dict[str, list[Node]]:
    conditions = {}
    for key, nodes in spring_keys(document).items():
        if key == "spring.profiles" and nodes[0].value is None:
            continue
        if key in (*_CONDITIONS, _PLATFORM):
            conditions[key] = nodes
        elif meant := _misspelt(key):
            raise ConfigError(f"{nodes[0].origin}: unknown profile key. Did you mean '{meant}'?")
    return conditions


def _misspelt(key: str) -> str | None:
    """The profile key that `key` misspells. Such a slip would apply a document always, or never."""
    section, _, last = key.rpartition(".")
    if key.startswith("spring.config.activ") or last == "onprofile":
        return "spring.config.activate.on-profile"
    meant = near_miss(section, ["spring.profiles"]) and near_miss(last, ["active", "include", "default"])
    return f"spring.profiles.{meant}" if meant and key != f"spring.profiles.{meant}" else None
