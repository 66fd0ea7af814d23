"""Ports for servers that start in a process of their own."""

from urllib.parse import urlsplit

from registry.testing import FaultServer


def reserved_port():
    """A stopped fault server's, which no parallel test is given while the real server starts."""
    with FaultServer() as placeholder:
        return urlsplit(placeholder.url).port
