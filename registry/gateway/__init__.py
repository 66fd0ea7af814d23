"""The gateway: OpenAI's and Anthropic's APIs, as an ASGI application over the async client."""

from registry.gateway.app import create_app

__all__ = ["create_app"]
