"""Token counts without a tokenizer: a rough guess, and bounds that no tokenizer passes."""

from __future__ import annotations

import re
import zlib
from base64 import b64decode
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct, structs

from registry.core.ledger import Usage
from registry.core.messages import Document
from registry.core.reply import Completion
from registry.core.request import ChatRequest

_FRAME_TOKENS = 64
_MESSAGE_FRAME_TOKENS = 8
_TOKENS_AROUND_A_TEXT = 4
_TOOL_PREAMBLE_TOKENS = 1000
_USUAL_IMAGE_TOKENS = 1000
_USUAL_PDF_TOKENS = 5000
MOST_IMAGE_TOKENS = 50_000
"""For a model that is not listed. gpt-4o-mini counts the most: 2,833, and 5,667 for each of 8 tiles."""
_LONGEST_CONTEXT = 2_000_000
_SCANNED_PAGE_TOKENS = 5_000
"""For text that a provider reads off a page's picture."""
_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_NOT_TEXT = re.compile(rb"/Subtype\s*/(?:Image|Type1C|CIDFontType0C|OpenType)\b|/Length1\b")
_OTHER_FILTER = re.compile(rb"/(?:LZW|RunLength|ASCII\w+)Decode")
_STRING = re.compile(rb"\((?:[^()\\]|\\.){1,4000}\)|<[0-9A-Fa-f\s]{2,4000}>", re.DOTALL)
_MOST_INFLATED = 16_000_000
_MOST_SEARCHED = 2_000_000
"""Past this, all of a page's content counts as text, since finding its strings would hold up other calls."""
_PLAIN = b"abcdefghijklmnopqrstuvwxyz "


class Size(Struct, frozen=True):
    """The size of a text, and the token counts that follow from it."""

    utf8_bytes: int
    overhead_tokens: int = 0
    images: int = 0
    pdfs: tuple[Document, ...] = ()

    @property
    def at_most(self) -> int:
        """The most tokens for any model."""
        return self.at_most_for(MOST_IMAGE_TOKENS, None)

    def at_most_for(self, image_tokens: int, context_window: int | None) -> int:
        """The most tokens for one model. No token is shorter than a byte."""
        tokens = self.utf8_bytes + self.overhead_tokens + self.images * image_tokens
        if self.pdfs:
            in_pdfs = sum([most_pdf_tokens(pdf.data, image_tokens, context_window) for pdf in self.pdfs])
            tokens += min(in_pdfs, context_window or in_pdfs)
        return tokens

    @property
    def about(self) -> int:
        media = self.images * _USUAL_IMAGE_TOKENS + len(self.pdfs) * _USUAL_PDF_TOKENS
        return -(-self.utf8_bytes // 4) + media

    @property
    def at_least(self) -> int:
        """The fewest tokens. Ordinary text in any language has fewer than eight bytes a token."""
        return self.utf8_bytes // 8


def utf8_length(texts: Iterable[str]) -> int:
    length = 0
    for text in texts:
        length += len(text) if text.isascii() else len(text.encode(errors="replace"))
    return length


def request_size(request: ChatRequest) -> Size:
    texts, mixed, extras = [], [], []
    for message in request.messages:
        if type(content := message.content) is str and not message.tool_calls:
            texts.append(content)
            continue
        texts.append(message.text)
        mixed.append(message)
        if message.tool_calls or message.thoughts:
            extras.append((message.tool_calls, message.thoughts))
    size, overhead = utf8_length(texts), _FRAME_TOKENS + _MESSAGE_FRAME_TOKENS * len(texts)
    if extras or request.tools or request.output:
        size += len(msgspec.json.encode((extras, request.tools, request.output)))
        overhead += _TOOL_PREAMBLE_TOKENS
    if not mixed:
        return Size(size, overhead)
    documents = [document for message in mixed for document in message.documents]
    size += sum([len(each.data) * 3 // 4 for each in documents if not _is_pdf(each)])
    overhead += sum([_FRAME_TOKENS + utf8_length([each.name]) for each in documents])
    return Size(size, overhead, sum([len(each.images) for each in mixed]), tuple(filter(_is_pdf, documents)))


def plain_bytes(request: ChatRequest) -> int:
    """How many of its bytes are small letters or spaces. In any real text, two make a token at most."""
    texts = [message.text.encode(errors="replace") for message in request.messages]
    texts += [msgspec.json.encode(request.tools)] if request.tools else ()
    return sum([len(text) - len(text.translate(None, _PLAIN)) for text in texts])


def has_pdf(request: ChatRequest) -> bool:
    for message in request.messages:
        if type(message.content) is not str and any(map(_is_pdf, message.documents)):
            return True
    return False


def _is_pdf(document: Document) -> bool:
    return not document.is_text


def answer_size(completion: Completion) -> Size:
    calls = len(msgspec.json.encode(completion.tool_calls)) if completion.tool_calls else 0
    return Size(utf8_length((completion.text, completion.reasoning)) + calls, _MESSAGE_FRAME_TOKENS)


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
            is_searched = room > _MOST_INFLATED - _MOST_SEARCHED
            text_bytes += len(content) - (len(_STRING.sub(b"", content)) if is_searched else 0)
    if not pages:
        raise ValueError("its pages can't be counted")
    return pages, text_bytes


def estimated_chat_usage(request: ChatRequest, seen: Completion, generous: bool) -> Usage:
    """For an answer whose usage is missing or not final: a rough count, or if `generous` one from above."""
    asked, answered = request_size(request), answer_size(seen)
    prompt, answer = (asked.at_most, answered.at_most) if generous else (asked.about, answered.about)
    reported = seen.usage or Usage()
    answer = min(answer, request.options.max_tokens or answer)
    prompt, answer = reported.input_tokens or prompt, max(reported.output_tokens, answer)
    return structs.replace(reported, input_tokens=prompt, output_tokens=answer, estimated=True)


def estimated_text_usage(texts: Sequence[str], generous: bool) -> Usage:
    """The same for texts to embed."""
    size = Size(utf8_length(texts), _TOKENS_AROUND_A_TEXT * len(texts))
    return Usage(size.at_most if generous else size.about, estimated=True)
