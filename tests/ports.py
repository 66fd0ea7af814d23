"""Ports for servers that start in a process of their own."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from registry.testing import FaultServer

_kept = {}


def reserved_port():
    """A stopped fault server's, which no parallel test is given while the real server starts."""
    with FaultServer() as placeholder:
        return urlsplit(placeholder.url).port


def keep_port(port, threads):
    """Keeps a stopped server's port from all later servers, for as long as one of these threads lives."""
    for holder in [holder for holder, users in _kept.items() if not any(each.is_alive() for each in users)]:
        del _kept[holder]
        holder.close()
    _kept[holder := socket.socket()] = threads
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with suppress(OSError):
        holder.bind(("127.0.0.1", port))
