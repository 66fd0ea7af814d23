"""Reads what a provider says in an error, whichever of the many shapes it uses."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from registry.providers.common.wire import UNREADABLE, fix_surrogates

_MAX_MESSAGE = 8000
_MAX_NESTING = 4
_MAX_WAIT = 86_400.0
_STATUS = re.compile(r"[45]\d\d")
_TITLE = re.compile(r"<title>([^<]{1,200})</title>", re.IGNORECASE)
_WAIT_IN_WORDS = re.compile(r"(?:retry|try again) (?:in|after) (?:(\d{1,4})m(?!s))?([\d.]{1,20}) ?(ms|s)")


@dataclass(slots=True)
class ErrorBody:
    """The codes and the message in a provider's error."""

    message: str = ""
    codes: set[str] = field(default_factory=set)
    """Every machine-readable name in it, in lower case."""
    status: int | None = None
    parameter: str = ""
    retry_delay: float | None = None
    is_json: bool = True

    @classmethod
    def read(cls, body: bytes) -> ErrorBody:
        text = body.decode("utf-8-sig", "replace").strip()
        try:
            document = json.loads(text.removeprefix("data:"))
        except UNREADABLE:
            if text.startswith("<"):
                title = _TITLE.search(text, 0, _MAX_MESSAGE)
                text = f"an HTML page ({title[1].strip()})" if title else "an HTML page"
            return cls(text[:_MAX_MESSAGE], is_json=False)
        said = cls()
        said._gather(document[0] if isinstance(document, list) and document else document, 0)
        said.message = fix_surrogates(said.message[:_MAX_MESSAGE])
        return said

    def _gather(self, node: Any, depth: int) -> None:
        if isinstance(node, str):
            self._say(node)
        if not isinstance(node, dict) or depth > _MAX_NESTING:
            return
        for key in ("code", "type", "__type", "status", "status_code", "reason", "error_type"):
            if key in node:
                self._note(node[key])
        if isinstance(parameter := node.get("param"), str):
            self.parameter = parameter
        if isinstance(place := node.get("loc"), list):
            # A validation error also echoes the input, which may be the prompt: only its place is kept.
            self._say(".".join(str(step) for step in place if isinstance(step, str | int)))
        if isinstance(delay := node.get("retryDelay"), str):
            self.retry_delay = _seconds(delay.removesuffix("s"))
        if "PerDay" in str(node.get("quotaId")):
            self.codes.add("daily_quota")
        for key in ("message", "Message", "msg", "error", "detail", "raw"):
            if key in node:
                self._gather_each(node[key], depth)
        for key in ("innererror", "metadata", "details", "violations"):
            if key in node and not isinstance(node[key], str):
                self._gather_each(node[key], depth)

    def _gather_each(self, value: Any, depth: int) -> None:
        for item in value[:8] if isinstance(value, list) else (value,):
            self._gather(item, depth + 1)

    def _note(self, code: object) -> None:
        if isinstance(code, str | int):
            if _STATUS.fullmatch(str(code)):
                self.status = self.status or int(code)
            else:
                self.codes.add(str(code).rpartition("#")[2].lower())

    def _say(self, text: str) -> None:
        text = text[:_MAX_MESSAGE]
        if len(self.message) < _MAX_MESSAGE and text not in self.message:
            self.message = f"{self.message}: {text}" if self.message else text

    def wait(self, headers: Mapping[str, str], now: float) -> float | None:
        """Seconds until a retry. Azure pairs a true wait with a zero, so a zero counts last."""
        milliseconds = _seconds(headers.get("retry-after-ms", ""), 1000)
        header = headers.get("retry-after", "")
        seconds = _seconds(header)
        if header and seconds is None:
            seconds = _until(header, now)
        waits = [wait for wait in (milliseconds, seconds, self.retry_delay) if wait is not None]
        if waits:
            return next(filter(None, waits), 0.0)
        if said := _WAIT_IN_WORDS.search(self.message.lower()):
            return 60 * int(said[1] or 0) + (_seconds(said[2], 1000 if said[3] == "ms" else 1) or 0)
        return None


def _seconds(text: str, per_second: int = 1) -> float | None:
    try:
        seconds = float(text) / per_second
    except ValueError:
        return None
    return min(seconds, _MAX_WAIT) if 0 <= seconds < float("inf") else None


def _until(date: str, now: float) -> float | None:
    from calendar import timegm
    from email.utils import parsedate_tz

    parts = parsedate_tz(date)
    try:
        return min(max(timegm(parts[:6]) - (parts[9] or 0) - now, 0.0), _MAX_WAIT) if parts else None
    except (ValueError, OverflowError):
        return None
