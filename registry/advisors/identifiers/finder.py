"""Finds the identifiers of one call: built-in kinds, the configuration's, the caller's and the detectors'."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from registry.advisors.chain import AdvisedCall
from registry.advisors.identifiers.patterns import find_built_in
from registry.advisors.identifiers.spans import SearchText, Span, merged
from registry.advisors.identifiers.terms import Terms
from registry.core.errors import ConfigError

T = TypeVar("T")
Found = Iterable[tuple[int, int, str]]
Detector = Callable[[str], Found | Awaitable[Found]]
"""An application's own: gives the start, end and kind of each identifier in a text."""
TextKey = tuple[str, str]
"""A text and its label."""

_ON_THE_LOOP = 20_000
"""More characters than this are searched on a thread, so that other async calls go on."""


@dataclass(frozen=True, slots=True)
class Findings:
    """One text, and its identifiers in order."""

    text: SearchText
    spans: list[Span]


class Rules:
    """What one configuration counts as an identifier."""

    def __init__(
        self, terms: Collection[str], patterns: Mapping[str, str], detectors: Sequence[Detector]
    ) -> None:
        self.detectors = detectors
        self._terms = Terms((term, "term") for term in terms)
        self._patterns = [(_kind(name), re.compile(pattern)) for name, pattern in patterns.items()]

    def find(self, text: SearchText, label: str) -> list[Span]:
        # The user's own come first, and so give their kind to a span that is also a built-in one.
        own = [
            Span(*match.span(), kind)
            for kind, pattern in self._patterns
            for form in {text.decoded, text.plain}
            for match in pattern.finditer(form)
            if match[0]
        ]
        return [*own, *self._terms.find(text), *find_built_in(text.plain, label)]


class Finder:
    """Searches each text of a call once, however many attempts send it."""

    def __init__(self, rules: Rules, call: AdvisedCall) -> None:
        self._rules = rules
        self._call = call
        self._given = Terms((text, "term") for text in call.context.identifiers or ())
        self.findings: dict[TextKey, Findings] = {}

    async def search(self, keys: Iterable[TextKey]) -> None:
        texts = {key: SearchText(key[0]) for key in dict.fromkeys(keys) if key not in self.findings}
        detected = {key: await self._detect(text.decoded) for key, text in texts.items()}

        def search() -> None:
            for key, text in texts.items():
                spans = [*detected[key], *self._given.find(text), *self._rules.find(text, key[1])]
                self.findings[key] = Findings(text, merged(spans))

        await self.compute(search, texts)

    async def compute(self, work: Callable[[], T], keys: Iterable[TextKey]) -> T:
        """Runs work whose time grows with these texts."""
        is_long = sum([len(text) for text, _ in keys]) > _ON_THE_LOOP
        result: T = await self._call.driver.call(work) if is_long else work()
        return result

    async def _detect(self, text: str) -> list[Span]:
        spans: list[Span] = []
        for detector in self._rules.detectors if text.strip() else ():
            name = getattr(detector, "__name__", type(detector).__name__)
            found = await self._call.driver.call(_run, detector, name, text, timeout=self._call.time_left())
            spans += found
        return spans


def _run(detector: Detector, name: str, text: str) -> list[Span] | Awaitable[list[Span]]:
    """All of the detector's work, also a generator's, is done here and not on the event loop."""

    async def finish(pending: Awaitable[Found]) -> list[Span]:
        try:
            return _checked(await pending, text)
        except Exception as error:
            raise _failure(name, error) from error

    try:
        found = detector(text)
        return finish(found) if isinstance(found, Awaitable) else _checked(found, text)
    except Exception as error:
        raise _failure(name, error) from error


def _checked(found: Found, text: str) -> list[Span]:
    spans = [Span(start, end, _kind(kind)) for start, end, kind in found]
    if not all(
        type(each.start) is type(each.end) is int and 0 <= each.start < each.end <= len(text)
        for each in spans
    ):
        raise IndexError("a span lies outside the text")
    return spans


def _failure(name: str, error: Exception) -> ConfigError:
    """Its own message may quote the text, so only the cause holds that."""
    return ConfigError(
        f"The identifier detector {name} failed with {type(error).__name__}, so the request was not sent. "
        "A detector returns (start, end, kind) for each identifier in its text."
    )


def _kind(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40] or "identifier"
