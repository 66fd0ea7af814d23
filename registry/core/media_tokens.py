"""The most tokens that a model counts for an image or a PDF."""

from __future__ import annotations

import re
import zlib
from base64 import b64decode
from functools import lru_cache

MOST_IMAGE_TOKENS = 50_000
"""For a model that is not listed. gpt-4o-mini counts the most: 2,833, and 5,667 for each of 8 tiles."""
_IMAGE_TOKENS = (
    (r"gpt-4o-mini", MOST_IMAGE_TOKENS),
    # Up to 6,144 patches, each of 1.2 to 2.46 tokens.
    (r"gpt-(4\.1|5)-(mini|nano)|\bo4-mini", 15_200),
    # Up to 8 tiles of 170 tokens, and 85.
    (r"gpt-4o|gpt-4\.[15]|gpt-4-turbo|gpt-5(-|$)|gpt-5\.1|\bo[13](-|$)", 1_445),
    # Up to 10,000 patches of 1.2 tokens at the original detail, and 30,000 on later models.
    (r"gpt-5\.[2-5]", 12_100),
    (r"gpt-(5\.6|6)", 36_100),
    # About 1,600, and 4,784 on the models that take high resolutions.
    (r"claude", 5_000),
    # 258 for each tile of 768 pixels, in at most 3,072 by 3,072; Gemini 3 counts up to 2,240.
    (r"gemini", 5_000),
)
_LONGEST_CONTEXT = 2_000_000
_SCANNED_PAGE_TOKENS = 5_000
"""For text that a provider reads off a page's picture."""
_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_NOT_TEXT = re.compile(rb"/Subtype\s*/(?:Image|Type1C|CIDFontType0C|OpenType)\b|/Length1\b")
_OTHER_FILTER = re.compile(rb"/(?:LZW|RunLength|ASCII\w+)Decode")
_STRING = re.compile(rb"\((?:[^()\\]|\\.){1,4000}\)|<[0-9A-Fa-f\s]{2,4000}>", re.DOTALL)
_MOST_INFLATED = 16_000_000


@lru_cache(256)
def most_image_tokens(model_name: str) -> int:
    name = model_name.lower()
    return next((tokens for family, tokens in _IMAGE_TOKENS if re.search(family, name)), MOST_IMAGE_TOKENS)


def most_pdf_tokens(data: str, image_tokens: int, context_window: int | None) -> int:
    """A picture of each page, and all its text. Where those can't be counted, the whole context window."""
    window = context_window or _LONGEST_CONTEXT
    try:
        pages, text_bytes = _pages_and_text(b64decode(data))
    except (ValueError, zlib.error):
        return window
    return min(pages * (image_tokens + _SCANNED_PAGE_TOKENS) + text_bytes, window)


def _pages_and_text(pdf: bytes) -> tuple[int, int]:
    pages, text_bytes, room, end = len(_PAGE.findall(pdf)), 0, _MOST_INFLATED, 0
    while stream := _STREAM.search(pdf, end):
        header = pdf[max(pdf.rfind(b"obj", end, stream.start()), end) : stream.start()]
        end = pdf.index(b"endstream", stream.end())
        if _NOT_TEXT.search(header):
            continue
        content = pdf[stream.end() : end]
        if b"/FlateDecode" in header:
            content = zlib.decompressobj().decompress(content, room)
            pages += len(_PAGE.findall(content))
        if (room := room - len(content)) <= 0 or _OTHER_FILTER.search(header):
            raise ValueError("its text can't be measured")
        if b"BT" in content:  # It draws text.
            text_bytes += len(content) - len(_STRING.sub(b"", content))
    if not pages:
        raise ValueError("its pages can't be counted")
    return pages, text_bytes
