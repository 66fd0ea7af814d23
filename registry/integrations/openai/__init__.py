"""Clients of the openai SDK that are answered in this process, by the gateway's protocol code."""

from registry.core.errors import MissingExtraError

try:
    import httpx2  # noqa: F401
    import openai  # noqa: F401
except ModuleNotFoundError as error:
    raise MissingExtraError.of("openai", "sdk_client") from error

from registry.integrations.openai.clients import async_sdk_client, sdk_client

__all__ = ["async_sdk_client", "sdk_client"]
