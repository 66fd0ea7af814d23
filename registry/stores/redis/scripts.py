"""Runs the Lua scripts on a Redis server: once each, briefly, and with no secret in any error."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from msgspec import msgpack
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from registry.core.errors import ConfigError, StoreError
from registry.core.redaction import redact

_TIMEOUT_SECONDS = 1.0


class RedisScripts:
    """One application's connection to Redis."""

    def __init__(self, url: str, application_name: str | None) -> None:
        name = quote(application_name or "default", safe="", errors="backslashreplace")
        self._prefix = f"modelreg:v1:{name}"
        self._client = _client_for(url)
        self._scripts = {
            name: self._client.register_script(_source(name)) for name in ("reservations", "records", "cache")
        }
        parts = urlsplit(url)
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        query = parse_qs(parts.query)
        self._secrets = [
            unquote(parts.password or ""),
            *query.get("password", ()),
            *query.get("ssl_password", ()),
        ]

    def __str__(self) -> str:
        return self._address

    def run(self, script: str, operation: str, arguments: dict[str, Any], *binary: bytes) -> Any:
        try:
            return self._scripts[script]([self._prefix], [operation, msgpack.encode(arguments), *binary])
        # An option in the address that the client doesn't know shows only on connecting, as a TypeError.
        except (RedisError, OSError, ValueError, OverflowError, TypeError) as error:
            reason = redact(str(error), self._secrets)
        # Raised out here, it has no cause or context that could quote the password.
        raise StoreError(f"The state in {self} can't be used: {reason}")

    def close(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)


def _client_for(url: str) -> Redis:
    try:
        parts = urlsplit(url)
        # A bare / ? or # in a password would pass its pieces off as the host, which errors show.
        is_whole = "@" not in parts.path + parts.query + parts.fragment
        if is_whole and (parts.scheme == "unix" or re.fullmatch(r"(/\d*)?", parts.path)):
            client = Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                # A script whose reply was lost may have run, and running it again would count twice.
                retry=Retry(NoBackoff(), 0),
                max_connections=2**31,
                protocol=2,
            )
            client.connection_pool.connection_kwargs["decode_responses"] = False
            return client
    except ValueError:
        pass
    raise ConfigError(
        "'state' is not a valid Redis address. Write redis://[user:password@]host[:port][/number], "
        "with any / ? # or @ in the password percent-encoded."
    )


@cache
def _source(script: str) -> bytes:
    folder = files(__package__) / "lua"
    body = (folder / f"{script}.lua").read_bytes()
    return (folder / "frame.lua").read_bytes().replace(b"-- OPERATIONS", body)
