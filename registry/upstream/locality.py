"""Keeps a private prompt from an Ollama cloud model that has been copied to a local-looking name.

1. The server's list marks such a copy. It is read before a prompt, and believed for a few seconds.
2. Since 0.18, Ollama itself refuses to forward a model that is asked for as `name:tag:local`. Older
   versions and some proxies know no such name, so it is used only where the server has shown that it does.
3. A server under another provider's name may be an Ollama too, so it is asked for such a list.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf

from msgspec import json, structs

from registry.core.errors import BadRequestError, ProviderError
from registry.providers.codec import Codec, ListedModel, WireRequest

Fetch = Callable[[WireRequest], Awaitable[bytes]]
"""Sends a request that holds no prompt, and gives its reply's body."""

_BELIEVED_SECONDS = 10.0
_BUSY_OR_DOWN = (429, 500, 502, 503, 504)
_LOCAL = ":local"
_TWO_SUFFIXES = "either :local or :cloud"
"""In Ollama's refusal of a name that has two suffixes."""


class LocalityCheck:
    """What one server has shown about one model."""

    def __init__(self, name: str) -> None:
        self._name = name
        # With no tag before it, an older Ollama would read the suffix as the tag of another model.
        tagged = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
        self._local_name = tagged if tagged.lower().endswith(_LOCAL) else tagged + _LOCAL
        self._list_due = self._suffix_due = -inf
        self._takes_suffix = False
        self.unknown_due = -inf
        """When `confirm_unknown` is next needed."""

    async def confirm(self, codec: Codec, fetch: Fetch, now: float) -> bool:
        """Raises if the list marks the model as forwarded. True if the server takes `with_suffix`."""
        if now < self._list_due:
            return self._takes_suffix
        try:
            listed = await _read_list(codec, fetch)
        except ProviderError as error:
            if _is_outage(error):
                raise
            listed = None
        is_listed = listed is not None and self._is_listed_as_local(codec, listed)
        if now >= self._suffix_due:
            if await self._knows_suffix(fetch, has_list=listed is not None):
                self._takes_suffix = True
            self._suffix_due = inf if self._takes_suffix else now + _BELIEVED_SECONDS
        if is_listed or self._takes_suffix:
            self._list_due = now + _BELIEVED_SECONDS
        return self._takes_suffix

    async def confirm_unknown(self, codec: Codec, fetch: Fetch, now: float) -> None:
        """Reads the list of a server that only may be an Ollama. One that has none is not asked again."""
        try:
            listed = await _read_list(codec, fetch)
        except ProviderError as error:
            if error.error_kind == "timeout":
                raise
            # No other outage fails the attempt, since a proxy may answer so to any path that it lacks.
            if not _is_outage(error):
                self.unknown_due = inf
            return
        self._is_listed_as_local(codec, listed)
        self.unknown_due = now + _BELIEVED_SECONDS

    def with_suffix(self, wire: WireRequest) -> WireRequest:
        """The same request, for the model only if it is local. Ollama's codec writes the name first."""
        old, new = (b'{"model":' + json.encode(name) for name in (self._name, self._local_name))
        assert wire.body.startswith(old)
        return structs.replace(wire, body=wire.body.replace(old, new, 1))

    def _is_listed_as_local(self, codec: Codec, listed: list[ListedModel]) -> bool:
        """False if the list lacks the model. Raises if it marks the model as forwarded."""
        if codec.is_listed(self._name, frozenset(model.name for model in listed if model.remote)):
            raise BadRequestError("its server forwards this model to a cloud, so the prompt was not sent")
        return codec.is_listed(self._name, frozenset(model.name for model in listed))

    async def _knows_suffix(self, fetch: Fetch, has_list: bool) -> bool:
        """Asks for a name with the suffix twice, which Ollama refuses before it looks for any model."""
        path = "/api/show" if has_list else "/api/chat"  # A proxy that hides the list may pass only chats.
        try:
            await fetch(WireRequest(path, json.encode({"model": self._local_name + _LOCAL})))
        except ProviderError as error:
            if _is_outage(error) and not has_list:
                raise
            return _TWO_SUFFIXES in str(error)
        return False


async def _read_list(codec: Codec, fetch: Fetch) -> list[ListedModel]:
    request = codec.list_request()
    return codec.decode_list(request, await fetch(request)).models


def _is_outage(error: ProviderError) -> bool:
    """True if the answer may well be there a moment later, so that the error settles nothing."""
    return error.error_kind in ("connection", "timeout") or error.status in _BUSY_OR_DOWN
