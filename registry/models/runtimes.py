"""The runtimes of one configuration, each from its entry, its provider's defaults and the environment."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from registry.core.errors import ConfigError, did_you_mean
from registry.core.hosts import is_loopback, is_private, looks_internal
from registry.core.limits import RateLimit
from registry.core.runtime import Provider, Runtime, Server
from registry.models.addresses import Address
from registry.settings.configuration import Configuration
from registry.settings.schema import RateLimitSettings, RuntimeSettings
from registry.settings.shapes import kebab

_CLOUD_SETTINGS = ("region", "project", "location", "api_version")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def rate_limit(scope: str, settings: RateLimitSettings | None) -> RateLimit | None:
    limits = settings.model_dump(exclude_none=True) if settings else None
    return RateLimit(scope, **limits) if limits else None


class Providers(Protocol):
    """Looks providers up by name."""

    def find_provider(self, name: str) -> Provider | None: ...

    def provider_names(self) -> list[str]: ...


class Runtimes:
    """The configured runtimes, and on demand the one that each provider has by default."""

    def __init__(self, configuration: Configuration, providers: Providers) -> None:
        self._configuration = configuration
        self._providers = providers
        self.configured = {
            name: _RuntimeBuilder(configuration, name, settings, self._provider_of(name, settings)).build()
            for name, settings in configuration.settings.runtimes.items()
        }
        self._by_name = {name.lower(): runtime for name, runtime in self.configured.items()}

    def named(self, name: str) -> Runtime | None:
        """A configured runtime, or a provider's default one."""
        if runtime := self.configured.get(name) or self._by_name.get(name.lower()):
            return runtime
        provider = self._providers.find_provider(name)
        if provider is None:
            return None
        if provider.name not in self._by_name:
            defaults = RuntimeSettings.model_construct()  # Validating would build its schema again.
            builder = _RuntimeBuilder(self._configuration, provider.name, defaults, provider)
            self._by_name[provider.name] = builder.build()
        return self._by_name[provider.name]

    def for_guess(self, provider: str) -> Runtime | None:
        """Where a model goes whose provider was guessed from its name."""
        # `provider: openai` names a protocol that anyone may serve, so it says nothing of who has GPT.
        if provider not in self._by_name and provider != "openai":
            own = [runtime for runtime in self.configured.values() if runtime.provider.name == provider]
            if len(own) == 1 and (own[0].free or not own[0].provider.self_hosted):
                return own[0]
        return self.named(provider)

    def suggest(self, name: str) -> str:
        return did_you_mean(name, [*self.configured, *self._providers.provider_names()])

    def _provider_of(self, name: str, settings: RuntimeSettings) -> Provider:
        if provider := self._providers.find_provider(settings.provider or name):
            return provider
        known = self._providers.provider_names()
        problem = (
            f"has the unknown provider '{settings.provider}'" if settings.provider else "needs a `provider`"
        )
        hint = did_you_mean(settings.provider or name, known) or f" Use one of: {', '.join(known)}."
        raise self._configuration.error(("runtimes", name, "provider"), f"runtime '{name}' {problem}.{hint}")


class _RuntimeBuilder:
    """Makes one `Runtime`. Its settings win over the provider's variables, and those over its defaults."""

    def __init__(
        self, configuration: Configuration, name: str, settings: RuntimeSettings, provider: Provider
    ) -> None:
        self._configuration = configuration
        self._name = name
        self._settings = settings
        self._provider = provider
        # Some other server that speaks a provider's protocol gets neither its key nor its address.
        self._is_the_providers_own = (
            settings.provider is None
            or name.lower() == provider.name
            or "base_url" not in settings.model_fields_set
        )
        self._cloud = {
            key: getattr(settings, key) or self._variable(provider.setting_variables.get(key, ()))
            for key in _CLOUD_SETTINGS
        }

    def build(self) -> Runtime:
        settings, provider = self._settings, self._provider
        addresses = self._addresses()
        local = settings.local
        if local is None:
            local = (
                provider.self_hosted and bool(addresses) and all(is_private(each.host) for each in addresses)
            )
        on_premises = provider.self_hosted and all(looks_internal(each.host) for each in addresses)
        key = self._key()
        identity = self._identity(key)
        headers = self._headers()
        servers = tuple(self._server(address, local) for address in addresses)
        secrets = [key, *headers.values(), *(address.password for address in addresses)]
        secrets += [value.split()[-1] for server in servers for value in server.headers.values()]
        secrets += [value.split()[-1] for value in headers.values() if value]
        secrets += [unquote(urlsplit(server.proxy).password or "") for server in servers if server.proxy]
        if settings.ca_file and not Path(settings.ca_file).is_file():
            raise self._error("ca_file", f"`ca-file` {settings.ca_file} is not a file.")
        return Runtime(
            id=self._name,
            provider=provider,
            servers=servers,
            local=local,
            free=local or (on_premises and settings.local is None),
            api_key=None if identity else key,
            identity=identity,
            unusable=self._missing_setting(addresses)
            or (None if key or identity else self._missing_key(local)),
            headers=headers,
            extra_body=settings.extra_body,
            api=settings.api,
            ca_file=settings.ca_file,
            connect_timeout=settings.connect_timeout_ms / 1000,
            rate_limit=rate_limit(f"runtime:{self._name}", settings.rate_limit),
            replacements=self._replacements(),
            secrets=tuple(filter(None, secrets)),
            **self._cloud,
        )

    def _written_addresses(self) -> list[str]:
        written = [text for url in self._settings.base_url if (text := url.get_secret_value())]
        if (
            not written
            and self._is_the_providers_own
            and (variable := self._variable(self._provider.url_variables))
        ):
            return [variable]
        return written

    def _addresses(self) -> list[Address]:
        for key, value in self._cloud.items():
            if value and not re.fullmatch(r"[\w.:-]+" if key == "project" else r"[\w-]+", value):
                raise self._error(key, f"`{kebab(key)}` holds characters that it cannot have.")
        texts = self._written_addresses()
        said_local_of_a_cloud = self._settings.local and not self._provider.self_hosted
        if not texts and self._provider.base_url and self._is_the_providers_own and not said_local_of_a_cloud:
            location = self._cloud["location"]
            prefix = "" if location == "global" else f"{location}-"
            template = self._provider.location_urls.get(location or "", self._provider.base_url)
            texts = [template.format(location_prefix=prefix, **self._cloud)]
        try:
            return list(dict.fromkeys(Address.parse(text, self._provider) for text in texts))
        except ValueError as error:
            where = "`base-url`" if self._settings.base_url else " or ".join(self._provider.url_variables)
            raise self._error("base_url", f"{where} is not an address: {error}.") from None

    def _server(self, address: Address, local: bool) -> Server:
        direct = local or (is_loopback(address.host) and self._settings.local is None)
        proxy = None if direct else address.proxy(self._configuration.environ)
        headers = {"authorization": address.authorization} if address.authorization else {}
        return Server(address.url, proxy, headers)

    def _key(self) -> str | None:
        key = self._settings.api_key.get_secret_value().strip() if self._settings.api_key else None
        if not key and self._is_the_providers_own:
            key = self._variable(self._provider.key_variables)
        if key and not _HEADER_VALUE.fullmatch(key):
            raise self._error("api_key", "the API key holds a line break or a character outside ASCII.")
        return key or None

    def _identity(self, key: str | None) -> str | None:
        identity, auth = self._provider.identity, self._settings.auth
        if auth == "identity" and identity is None:
            raise self._error("auth", f"{self._provider.name} has no cloud identity. Use `api-key`.")
        by_default = auth is None and not key and identity != "entra"
        return identity if auth == "identity" or by_default else None

    def _headers(self) -> dict[str, str]:
        headers = {
            name.lower(): text.get_secret_value().strip() for name, text in self._settings.headers.items()
        }
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
                raise self._error("headers", "a header holds a character that HTTP does not allow there.")
        return headers

    def _missing_setting(self, addresses: list[Address]) -> str | None:
        for key in self._provider.required_settings:
            if key in self._cloud and not self._cloud[key]:
                return self._advice(kebab(key), self._provider.setting_variables.get(key, ()))
        return None if addresses else self._advice("base-url", self._provider.url_variables)

    def _missing_key(self, local: bool) -> str | None:
        if local or self._provider.self_hosted or self._settings.headers:
            return None
        if self._written_addresses() and self._settings.api_key is None and self._provider.base_url:
            return None
        return self._advice("api-key", self._provider.key_variables)

    def _advice(self, key: str, variables: tuple[str, ...]) -> str:
        usable = variables[:1] if self._is_the_providers_own else ()
        fixes = " or ".join([*usable, f"runtimes.{self._name}.{key}"])
        return f"no {'credentials' if key == 'api-key' else key}: set {fixes}"

    def _replacements(self) -> dict[str, str]:
        safe_mode = self._settings.safe_mode
        if safe_mode is None:
            return {}
        enabled = _SWITCH.get((self._variable([safe_mode.variable]) or "").lower())
        if enabled is None:
            raise self._error("safe_mode", f"{safe_mode.variable} must be true or false.")
        return safe_mode.replacements if enabled else {}

    def _variable(self, names: Iterable[str]) -> str | None:
        return next(filter(None, (self._configuration.environ.get(name, "").strip() for name in names)), None)

    def _error(self, key: str, message: str) -> ConfigError:
        return self._configuration.error(("runtimes", self._name, key), f"runtime '{self._name}': {message}")
