"""Keeps a private prompt from an Ollama cloud model that has been copied to a local-looking name.

1. The server's list marks such a copy. It is read before a prompt, and believed for a few seconds.
2. Since 0.18, Ollama itself refuses to forward a model that is asked for as `name:tag:local`. Older
   versions and some proxies know no such name, so it is used only where the server has shown that it does.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf

from msgspec import json, structs

from registry.core.errors import BadRequestError, ProviderError
from registry.providers.codec import Codec, WireRequest

Fetch = Callable[[WireRequest], Awaitable[bytes]]
"""Sends a request that holds no prompt, and gives its reply's body."""

_BELIEVED_SECONDS = 10.0
_BUSY_OR_DOWN = (429, 500, 502, 503, 504)
_LOCAL = ":local"
_TWO_SUFFIXES = "either :local or :cloud"
"""In Ollama's refusal of a name that has two suffixes."""


class LocalityCheck:
    """What one Ollama server has shown about one model."""

    def __init__(self, name: str) -> None:
        self._name = name
        # With no tag before it, an older Ollama would read the suffix as the tag of another model.
        tagged = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
        self._local_name = tagged if tagged.lower().endswith(_LOCAL) else tagged + _LOCAL
        self._list_due = self._suffix_due = -inf
        self._takes_suffix = False

    async def confirm(self, codec: Codec, fetch: Fetch, now: float) -> bool:
        """Raises if the list marks the model as forwarded. True if the server takes `with_suffix`."""
        if now < self._list_due:
            return self._takes_suffix
        is_listed = await self._is_listed_as_local(codec, fetch)
        if now >= self._suffix_due:
            if await self._knows_suffix(fetch, has_list=is_listed is not None):
                self._takes_suffix = True
            self._suffix_due = inf if self._takes_suffix else now + _BELIEVED_SECONDS
        if is_listed or self._takes_suffix:
            self._list_due = now + _BELIEVED_SECONDS
        return self._takes_suffix

    def with_suffix(self, wire: WireRequest) -> WireRequest:
        """The same request, for the model only if it is local. Ollama's codec writes the name first."""
        old, new = (b'{"model":' + json.encode(name) for name in (self._name, self._local_name))
        assert wire.body.startswith(old)
        return structs.replace(wire, body=wire.body.replace(old, new, 1))

    async def _is_listed_as_local(self, codec: Codec, fetch: Fetch) -> bool | None:
        """`None` if the list is hidden."""
        request = codec.list_request()
        try:
            listed = codec.decode_list(request, await fetch(request)).models
        except ProviderError as error:
            _raise_if_outage(error)
            return None
        if codec.is_listed(self._name, frozenset(model.name for model in listed if model.remote)):
            raise BadRequestError("its server forwards this model to a cloud, so the prompt was not sent")
        return codec.is_listed(self._name, frozenset(model.name for model in listed))

    async def _knows_suffix(self, fetch: Fetch, has_list: bool) -> bool:
        """Asks for a name with the suffix twice, which Ollama refuses before it looks for any model."""
        path = "/api/show" if has_list else "/api/chat"  # A proxy that hides the list may pass only chats.
        try:
            await fetch(WireRequest(path, json.encode({"model": self._local_name + _LOCAL})))
        except ProviderError as error:
            if not has_list:
                _raise_if_outage(error)
            return _TWO_SUFFIXES in str(error)
        return False


def _raise_if_outage(error: ProviderError) -> None:
    """The answer may well be there a moment later, so the attempt fails and no prompt is sent unchecked."""
    if error.error_kind in ("connection", "timeout") or error.status in _BUSY_OR_DOWN:
        raise error
