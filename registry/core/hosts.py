"""Judges a host by its spelling alone, without asking the network."""

from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_PRIVATE_NETWORKS = tuple(map(ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")))
_INTERNAL_SUFFIXES = (".local", ".internal", ".lan", ".svc", ".home.arpa")


@lru_cache(256)
def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def is_private(host: str) -> bool:
    """Certainly on the premises. A host name could resolve to anywhere, so it never is."""
    address = _address(host)
    return is_loopback(host) or (address is not None and any(address in each for each in _PRIVATE_NETWORKS))


def looks_internal(host: str) -> bool:
    """Enough to call a self-hosted model free of charge, and not enough to call it local."""
    single_label = "." not in host and ":" not in host
    return is_private(host) or single_label or host.endswith(_INTERNAL_SUFFIXES)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
