"""The gateway: OpenAI's and Anthropic's APIs, as an ASGI application over the async client."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from registry.container import RegistryContainer
    from registry.gateway.app import Gateway

__all__ = ["create_app"]


def create_app(container: RegistryContainer, *, keys_required: bool = False) -> Gateway:
    """An ASGI application to serve or to mount. `keys_required` shuts out even this machine without a key."""
    # Imported here, since the in-process openai client uses the API without the application and its pages.
    from registry.gateway.app import Gateway, require_extra

    require_extra("prometheus_client", "cryptography", "jwt")
    return Gateway(container, keys_required)
