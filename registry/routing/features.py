"""Turns text into the numbers that a policy weighs. Any change here needs a new `policy.FORMAT`."""

from __future__ import annotations

import re
from itertools import repeat
from math import log, log1p
from string import ascii_lowercase, digits, punctuation
from typing import NamedTuple
from unicodedata import normalize
from zlib import crc32

_READ_AT_EACH_END = 2000
_ZEROS = bytes.maketrans(digits.encode(), b"0" * len(digits))
_SPACES = bytes.maketrans(punctuation.encode(), b" " * len(punctuation))
_NO_LETTERS = bytes.maketrans(ascii_lowercase.encode(), b" " * len(ascii_lowercase))
_KEYS = dict(zip("‘’“”–—", "''\"\"--", strict=True))
_TYPESET = re.compile(f"[{''.join(_KEYS)}]")
_NOT_A_SYLLABLE = re.compile("[^\0-\x7f\u0e00-\u0eff\u3040-\ud7a3]")
"""Korean joins endings to its words, and Chinese, Japanese and Thai put no spaces between them."""
_TWO_SYLLABLES = re.compile(rb"[\x80-\xff][\x80-\xff]{2,5}")
"""Each syllable is three bytes of UTF-8. With its first byte apart, `re` skips quickly over ASCII."""
_PROMPT, _ANSWER, _ENDING, _PROMPT_SHAPE, _ANSWER_SHAPE = range(5)
"""Seeds of the hash, so that a word has one weight in a prompt and another in an answer."""
_NUMBERS = bytes(byte if chr(byte) in digits else 32 for byte in range(256))
_BAND_WIDTHS = (0.5, 1, 0.1, 0.1)
"""One for each of a text's measures."""
PROMPT_MEASURES, ANSWER_MEASURES, CONFIDENCE_MEASURES = 4, 6, 2


class Features(NamedTuple):
    """What a policy sees of one request."""

    groups: tuple[set[int], ...]
    """Hashes of the prompt's words and shape, and for a cascade of the answer's words, ending and shape."""
    measures: tuple[float, ...]


def both_ends(text: str) -> str:
    """The start and end of a long text, since instructions stand before or after a pasted document."""
    if len(text) <= 2 * _READ_AT_EACH_END:
        return text
    return f"{text[:_READ_AT_EACH_END]}\n{text[-_READ_AT_EACH_END:]}"


def as_typed(text: str) -> str:
    """Undoes what an editor or an input method changes unasked, such as curly quotes and wide digits."""
    return text if text.isascii() else _TYPESET.sub(lambda mark: _KEYS[mark[0]], normalize("NFKC", text))


def of_prompt(prompt: str) -> Features:
    text, syllables = _read(prompt)
    words = text.translate(_SPACES).split()
    hashes = _hashes(words, syllables, _PROMPT)
    measures = _measures(text, words, hashes)
    return Features((hashes, _symbols(text, _PROMPT_SHAPE) | _bands(text, measures)), measures)


def of_answer(prompt: str, answer: str, confidence: float | None) -> Features:
    """A cascade's features. The answer keeps its punctuation, which shows if it is cut off or rambles."""
    asked = of_prompt(prompt)
    text, syllables = _read(answer)
    words = text.split()
    hashes = _hashes(words, syllables, _ANSWER)
    last = b" ".join(words[-2:])
    ending = {crc32(last[-length:], _ENDING) for length in (1, 3, 6)}
    # A sum goes wrong where it leaves a given number out, or takes many steps.
    given, used = _numbers(prompt), _numbers(answer)
    numbers = len(given - used) / (len(given) + 1), log1p(len(used - given))
    sureness = () if confidence is None else (confidence, log(max(1 - confidence, 1e-4)))
    measures = (*asked.measures, *_measures(text, words, hashes), *numbers, *sureness)
    return Features((*asked.groups, hashes, ending, _symbols(text, _ANSWER_SHAPE)), measures)


def _symbols(text: bytes, seed: int) -> set[int]:
    """Hashes runs of digits and punctuation, such as `$0.00`, which tell sums and code from prose."""
    return set(map(crc32, text.translate(_NO_LETTERS).split(), repeat(seed)))


def _bands(text: bytes, measures: tuple[float, ...]) -> set[int]:
    """The bands that the measures and the outer lines' lengths are in, so that an effect may be a curve."""
    lines = text.split(b"\n")
    lengths = [len(line).bit_length() for line in (*lines[:3], *lines[:-4:-1])]
    steps = [
        int(value / width + shift)
        for value, width in zip(measures, _BAND_WIDTHS, strict=True)
        for shift in (0, 0.5)
    ]
    return {100 * place + band for place, band in enumerate(steps + lengths)}


def _numbers(text: str) -> set[bytes]:
    return set(both_ends(text).encode("ascii", "replace").translate(_NUMBERS).split())


def _read(text: str) -> tuple[bytes, list[bytes]]:
    """The text with every digit made 0, and its pairs of syllables, as bytes, which hash fastest."""
    text = as_typed(both_ends(text))
    if not text.isascii() and (syllables := _TWO_SYLLABLES.findall(_NOT_A_SYLLABLE.sub(" ", text).encode())):
        return text.encode("ascii", "ignore").lower().translate(_ZEROS), syllables
    return text.lower().encode(errors="replace").translate(_ZEROS), []


def _hashes(words: list[bytes], syllables: list[bytes], seed: int) -> set[int]:
    """Hashes words, pairs of words and syllables. A word's hash seeds that of its pair with the next."""
    seeds = repeat(seed)
    singles = list(map(crc32, words, seeds))
    return {*singles, *map(crc32, words[1:], singles), *map(crc32, syllables, seeds)}


def _measures(text: bytes, words: list[bytes], hashes: set[int]) -> tuple[float, ...]:
    """How long the text is, how many digits it has, how long its words are, and how few repeat."""
    count = len(words) + 1
    letters = len(b"".join(words))
    return log1p(len(hashes)), log1p(text.count(b"0")), log1p(letters / count), len(set(words)) / count
