"""Chooses the state store that a configuration names."""

from __future__ import annotations

import os
import re
import sys
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from registry.core.errors import ConfigError, MissingExtraError
from registry.stores.contract import Store

_REDIS_SCHEMES = ("redis", "rediss", "unix")
# Taken for a file's name, a mistyped address would give each machine a budget of its own.
_ADDRESS_LIKE = re.compile(r"://|^(?:rediss?|unix):|^[^/\\]+:\d+(?:/\d*)?$", re.IGNORECASE)


def open_store(
    state: str | None, application_name: str | None, config_file: Path | None, retention_days: int
) -> Store:
    """Opens nothing yet: a store connects at its first operation."""
    state = (state or "").strip()
    scheme, separator, rest = state.partition("://")
    if separator and scheme.lower() in _REDIS_SCHEMES:
        if find_spec("redis") is None:
            raise MissingExtraError.of("redis", "A Redis address in 'state'")
        from registry.stores.redis.store import RedisStore

        return RedisStore(f"{scheme.lower()}://{rest}", application_name, retention_days)
    if _ADDRESS_LIKE.search(state):
        raise ConfigError(
            "'state' looks like an address, but its scheme is not redis://, rediss:// or unix://. "
            "Give one of those, the path of a SQLite file, or 'memory'."
        )
    from registry.stores.sqlite.store import SqliteStore

    if state.lower() in ("memory", ":memory:"):
        return SqliteStore(None, application_name, retention_days)
    path = Path(state) if state else _default_file(application_name, config_file)
    return SqliteStore(path, application_name, retention_days)


def _default_file(application_name: str | None, config_file: Path | None) -> Path:
    from platformdirs import user_state_path

    if application_name:
        label, identity = application_name, application_name
    elif config_file:
        label, identity = config_file.stem, _spelling(config_file)
    else:
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        label, identity = Path.cwd().name, f"{Path.cwd()}\0{_spelling(script)}"
    readable = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:40] or "state"
    digest = sha256(identity.encode(errors="backslashreplace")).hexdigest()[:12]
    return user_state_path("modelreg", appauthor=False) / f"{readable}-{digest}.db"


def _spelling(path: Path | str) -> str:
    """Follows no symbolic link: a deployment that swaps one must keep its budget."""
    return os.path.normcase(os.path.normpath(Path(path).absolute()))
