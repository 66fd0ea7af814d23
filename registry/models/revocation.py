"""Takes from a refused edit the access that it ends, so that no mistake elsewhere keeps a key alive."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from registry.settings.configuration import Configuration
from registry.settings.schema import GatewayKeySettings, GatewaySettings

log = logging.getLogger("modelreg")

_COMMENT = re.compile(r"(?:^[ \t]*!|(?<!\S)#).*", re.MULTILINE)
_WORD = re.compile(r"""[^\s,:=/"'{}\[\]]+""")


def with_revocations(
    good: Configuration, edit: Configuration | None, read_texts: Callable[[], Mapping[Path, str]]
) -> Configuration | None:
    """The last good configuration without the keys and groups that the edit removes; `None` if it has none.

    `edit` is `None` where the files can't be read as settings. A missing or blank file revokes nothing.
    """
    old = good.settings.gateway
    if not (old.keys or old.teams) or (edit and not edit.files):
        return None
    keys, groups = _left_in(edit.settings.gateway, old) if edit else _still_written(good, read_texts())
    teams = {name: team.model_copy(update={"groups": groups[name]}) for name, team in old.teams.items()}
    ended = [f"the key {name}" for name in old.keys.keys() - keys.keys()]
    for name, team in old.teams.items():
        ended += [f"the group {group}" for group in team.groups if group not in groups[name]]
    if not ended:
        return None
    log.warning("Though the edit is refused, it revokes %s", ", ".join(sorted(ended)))
    gateway = old.model_copy(update={"keys": keys, "teams": teams})
    return replace(good, settings=good.settings.model_copy(update={"gateway": gateway}))


_Kept = tuple[dict[str, GatewayKeySettings], dict[str, tuple[str, ...]]]
"""The keys that stay, and each team's groups that do."""


def _left_in(new: GatewaySettings, old: GatewaySettings) -> _Kept:
    keys = {
        name: key
        for name, key in old.keys.items()
        if (now := new.keys.get(name)) and _secret(now) == _secret(key)
    }
    groups = {name: team.groups for name, team in new.teams.items()} if new.oidc else {}
    return keys, {
        name: tuple(group for group in team.groups if group in groups.get(name, ()))
        for name, team in old.teams.items()
    }


def _still_written(good: Configuration, texts: Mapping[Path, str]) -> _Kept:
    """What stays of an unreadable edit. A key goes if a file lost its name, secret or secret's holder."""
    lost: set[str] = set()
    for path, before in good.texts.items():
        if (now := texts.get(path, "")) != before and now.strip():
            lost |= _words(before) - _words(now)
    holders = defaultdict(list)
    for holder, value in (*good.environ.items(), *((path.name, text) for path, text in good.texts.items())):
        holders[value.strip()].append(holder)

    def stays(*marks: str) -> bool:
        return lost.isdisjoint(_WORD.findall(" ".join(marks)))

    old = good.settings.gateway
    keys = {name: key for name, key in old.keys.items() if stays(name, _secret(key), *holders[_secret(key)])}
    return keys, {name: tuple(filter(stays, team.groups)) for name, team in old.teams.items()}


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_COMMENT.sub("", text)))


def _secret(key: GatewayKeySettings) -> str:
    secret = key.key or key.key_sha256
    return secret.get_secret_value().strip() if secret else ""
