"""Reads a server's address, and judges where it is without asking the network."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, unquote, urlsplit

from registry.core.hosts import is_private, looks_internal
from registry.core.runtime import Provider


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    """A server's address, in its parts."""

    scheme: str
    host: str
    port: int | None
    url: str
    password: str
    authorization: str | None

    @classmethod
    def parse(cls, text: str, provider: Provider) -> Address:
        """Raises `ValueError` with a message that never quotes the address, which may hold a password."""
        text = text.strip()
        schemeless = "://" not in text
        try:
            parts = urlsplit(f"//{text}" if schemeless else text)
            host, port = parts.hostname or "", parts.port
        except ValueError:
            host, port = "", None
        if not host or not text.isascii() or not text.isprintable() or " " in text:
            raise ValueError("it needs a valid host and port, as in http://localhost:11434")
        if parts.query or parts.fragment or "@" in parts.path:
            raise ValueError("it cannot hold '?' or '#' (a password's special characters need %-escapes)")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        # Without a scheme, plain HTTP is assumed only where it cannot expose a key to the internet.
        plain = is_private(host) or (provider.self_hosted and looks_internal(host))
        scheme = parts.scheme or ("http" if plain else "https")
        if scheme not in ("http", "https"):
            raise ValueError("it must start with http:// or https://")
        if schemeless and plain and port is None and provider.self_hosted:
            port = urlsplit(provider.base_url or "").port

        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        for suffix in provider.strip_paths:
            path = path.removesuffix(suffix)
        authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        password = unquote(parts.password or "")
        url = f"{scheme}://{authority}{path or provider.base_path}"
        return cls(
            scheme, host, port, url, password, _basic_authorization(parts) if "@" in parts.netloc else None
        )

    def proxy(self, environ: Mapping[str, str]) -> str | None:
        def variable(name: str) -> str:
            return environ.get(name) or environ.get(name.upper(), "")

        proxy = variable(f"{self.scheme}_proxy") or variable("all_proxy")
        if not proxy or any(map(self._is_exempted_by, variable("no_proxy").replace(",", " ").split())):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _is_exempted_by(self, pattern: str) -> bool:
        try:
            return ip_address(self.host) in ip_network(pattern, strict=False)
        except ValueError:
            suffix = "." + pattern.lower().lstrip("*.")
            return pattern == "*" or any(
                f".{name}".endswith(suffix) for name in (self.host, f"{self.host}:{self.port}")
            )


def _basic_authorization(url: SplitResult) -> str:
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return f"Basic {b64encode(login.encode()).decode()}"
