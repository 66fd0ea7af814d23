"""Finds the identifiers of one call: built-in kinds, the configuration's, the caller's and the detectors'."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import Lock

from msgspec import Struct

from registry.core.clock import Deadline
from registry.core.errors import ConfigError
from registry.core.forking import reset_after_fork
from registry.core.ports import Driver
from registry.privacy.detectors import Detector, detect
from registry.privacy.identifiers.dates import find_dates
from registry.privacy.identifiers.patterns import find_built_in
from registry.privacy.identifiers.people import Known
from registry.privacy.identifiers.pieces import (
    MARGIN,
    Find,
    Steps,
    finish,
    finish_slowly,
    in_batches,
    search_in_pieces,
)
from registry.privacy.identifiers.records import find_unlabelled
from registry.privacy.identifiers.spans import SearchText, Span, merged
from registry.privacy.identifiers.texts import NAME, SIGNED_THOUGHT

TextKey = tuple[str, str]
"""A text and its label."""

_LONGEST_MATCH = 16_000
"""Of a user's pattern, in characters."""
_MODEL_PIECE, _MODEL_MARGIN = 800, 150
"""Another call waits for one piece, which takes the model about 0.15 seconds."""
MOST_FOR_THE_MODEL = 200_000
"""Characters of one request that it has not read before."""
_MOST_REMEMBERED = 400_000
"""In spans, where a text counts as four. That is about 40 MB."""


class Text(Struct, eq=False):
    """One text of a request, and its identifiers in order."""

    source: str
    label: str
    digest: bytes
    key: bytes
    """The digest of the text with its label."""
    spans: list[Span] = []


class _Result(Struct, frozen=True, gc=False):
    spans: tuple[Span, ...]
    values: int = 0
    """For a search for known values: how many were looked for, and the digest of those."""
    of_values: bytes = b""


class _Memory:
    """Where the latest searches found something, by the digest of their text. It holds no text."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._results: OrderedDict[Hashable, _Result] = OrderedDict()
        self._size, self._lock = 0, Lock()

    def get(self, key: Hashable) -> _Result | None:
        with self._lock:
            if result := self._results.get(key):
                self._results.move_to_end(key)
            return result

    def put(self, key: Hashable, result: _Result) -> _Result:
        if len(result.spans) < _MOST_REMEMBERED // 2:
            with self._lock:
                if earlier := self._results.pop(key, None):
                    self._size -= len(earlier.spans) + 4
                self._results[key] = result
                self._size += len(result.spans) + 4
                while self._size > _MOST_REMEMBERED:
                    self._size -= len(self._results.popitem(last=False)[1].spans) + 4
        return result


class Rules:
    """What one configuration counts as an identifier, and the memory of its searches."""

    def __init__(
        self,
        terms: Collection[str],
        patterns: Mapping[str, str],
        find: Collection[str] = (),
        model_folder: Path | None = None,
    ) -> None:
        self._find, self.model_folder = find, model_folder
        self._terms = Known((term, "term") for term in terms)
        self._patterns = [(_kind(name), _compiled(pattern)) for name, pattern in patterns.items()]
        self.memory = _Memory()
        self.detectors: dict[int, Detector] = {}
        """Those that the memory knows by their `id`, which no other object may get meanwhile."""

    def search(self, source: str, label: str) -> Steps[list[Span]]:
        headings: set[str] = set()

        def find(text: SearchText) -> list[Span]:
            return [
                *self._terms.find(text),
                *find_built_in(text.plain, label, headings),
                *(find_dates(text.plain) if "dates" in self._find else ()),
                *(find_unlabelled(text.plain) if "record_numbers" in self._find and label != NAME else ()),
            ]

        # The user's own come first, and so give their kind to a span that is also a built-in one.
        own = (yield from search_in_pieces(source, self._match, _LONGEST_MATCH)) if self._patterns else []
        return merged(own + (yield from search_in_pieces(source, find, _margin(self._terms))))

    def search_for_names(self, source: str, label: str) -> Steps[list[Span]]:
        """Names and places, which take a model."""
        from registry.privacy.identifiers.english import find_in_english
        from registry.privacy.identifiers.korean import find_in_korean

        def find(text: SearchText) -> list[Span]:
            assert self.model_folder
            plain = text.plain.encode(errors="replace").decode()  # No model takes half of a surrogate pair.
            found = [*find_in_korean(plain), *find_in_english(plain, label, self.model_folder)]
            return [span for span in found if f"{span.kind}s" in self._find]

        try:
            return (yield from search_in_pieces(source, find, _MODEL_MARGIN, _MODEL_PIECE))
        except Exception as error:
            # Its own message may quote the text, so only the cause holds that.
            problem = f"The model that finds names failed with {type(error).__name__}"
            raise ConfigError(f"{problem}, so the request was not sent.") from error

    def _match(self, text: SearchText) -> list[Span]:
        return [
            Span(*match.span(), kind)
            for kind, pattern in self._patterns
            for form in {text.decoded, text.plain}
            for match in pattern.finditer(form)
            if match[0]
        ]


class Finder:
    """Searches each text once, however many attempts and turns send it."""

    def __init__(
        self,
        rules: Rules,
        known: Collection[str],
        detectors: Sequence[Detector],
        driver: Driver,
        deadline: Deadline,
    ) -> None:
        self._rules, self._memory = rules, rules.memory
        self._detectors, self._driver, self._deadline = detectors, driver, deadline
        self._given = [(text, "term") for text in known]
        self._texts: dict[TextKey, Text] = {}
        self.is_over_the_limit = False
        """Some text was too much for the model, and so has not been searched for names."""
        rules.detectors |= {id(detector): detector for detector in detectors}

    async def search(self, keys: Sequence[TextKey]) -> list[Text]:
        """Each different text, in order, with its identifiers."""
        new = await finish(self._by_rules(keys), self._driver)
        for detector in reversed(self._detectors):
            for text in new.values():
                text.spans[:0] = await self._detect(detector, text)
        if self._rules.model_folder:
            await self._find_names(
                [text for text in new.values() if text.label not in (NAME, SIGNED_THOUGHT)]
            )
        self._texts |= new
        return [self._texts[key] for key in dict.fromkeys(keys)]

    def matches(self, text: Text, name: Hashable, find: Find) -> Steps[Sequence[Span]]:
        """What another search finds in a text. `name` tells that search from all others."""
        if not (result := self._memory.get(key := (text.digest, name))):
            result = self._memory.put(key, _Result(tuple((yield from search_in_pieces(text.source, find)))))
        return result.spans

    def occurrences(
        self, texts: Iterable[Text], values: list[tuple[str, str]], given: bool = False
    ) -> Steps[dict[Text, Sequence[Span]]]:
        """Where these values stand. As a conversation's list grows, old texts are read for the new ones."""
        digests = [b""]
        for batch in in_batches(values):
            for value, kind in batch:
                digests.append(_digest(f"{kind} {value}", digests[-1]))
            yield None

        known_after = cache(lambda done: Known(values[done:], given))
        found: dict[Text, Sequence[Span]] = {}
        for text in texts if values else ():
            result = self._memory.get(key := (text.digest, "given" if given else "found"))
            if not result or digests[result.values : result.values + 1] != [result.of_values]:
                result = _Result(())
            if result.values < len(values):
                yield len(values) - result.values > 200
                known = known_after(result.values)
                more = yield from search_in_pieces(text.source, known.find, _margin(known))
                result = self._memory.put(key, _Result((*result.spans, *more), len(values), digests[-1]))
            found[text] = result.spans
            yield None
        return found

    def _by_rules(self, keys: Sequence[TextKey]) -> Steps[dict[TextKey, Text]]:
        new: dict[TextKey, Text] = {}
        for key in keys:
            yield None
            if key not in new and key not in self._texts:
                source, label = key
                digest = b""
                for at in range(0, len(source), 2**20):
                    digest = _digest(source[at : at + 2**20], digest)
                    yield None
                if not (result := self._memory.get(place := _digest(label, digest + b" "))):
                    result = self._memory.put(place, _Result(tuple((yield from self._rules.search(*key)))))
                new[key] = Text(source, label, digest, place, list(result.spans))
        for text, spans in (yield from self.occurrences(new.values(), self._given, given=True)).items():
            text.spans[:0] = spans
        return new

    async def _find_names(self, texts: list[Text]) -> None:
        results = {text: self._memory.get((text.key, "names")) for text in texts}
        if sum([len(text.source) for text, result in results.items() if not result]) > MOST_FOR_THE_MODEL:
            self.is_over_the_limit = True
            return
        for text, result in results.items():
            if not result:
                steps = self._rules.search_for_names(text.source, text.label)
                result = _Result(tuple(await finish_slowly(steps, self._driver, self._deadline)))
                self._memory.put((text.key, "names"), result)
            text.spans += result.spans

    async def _detect(self, detector: Detector, text: Text) -> Sequence[Span]:
        if not text.source or text.source.isspace():
            return ()
        if not (result := self._memory.get(key := (text.digest, id(detector)))):
            searched = await self._driver.call(SearchText, text.source)
            found = await self._driver.call(
                detect, detector, searched.decoded, timeout=self._deadline.timeout()
            )
            spans = [searched.in_source(Span(start, end, _kind(kind))) for start, end, kind in found]
            result = self._memory.put(key, _Result(tuple(spans)))
        return result.spans


def _digest(text: str, before: bytes) -> bytes:
    return sha256(sha256(text.encode(errors="surrogatepass")).digest() + before).digest()


def _margin(known: Known) -> int:
    """Room for the longest value, also in JSON's escapes."""
    return MARGIN + 3 * known.longest


def _compiled(pattern: str) -> re.Pattern[str]:
    """One that was copied from a form's check, such as `^P\\d{6}$`, must match inside a text too."""
    if whole := re.fullmatch(r"\^(.*[^\\])\$", pattern):
        pattern = f"(?<![A-Za-z0-9])(?:{whole[1]})(?![A-Za-z0-9])"
    return re.compile(pattern, re.MULTILINE)


def _kind(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40] or "identifier"
