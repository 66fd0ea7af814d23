"""Token counts without a tokenizer: a rough guess, and bounds that no tokenizer passes."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from registry.core.media_tokens import MOST_IMAGE_TOKENS, most_image_tokens, most_pdf_tokens
from registry.core.messages import Document
from registry.core.reply import Completion
from registry.core.request import ChatRequest

_FRAME_TOKENS = 64
_MESSAGE_FRAME_TOKENS = 8
_TOOL_PREAMBLE_TOKENS = 1000
_USUAL_IMAGE_TOKENS = 1000
_USUAL_PDF_TOKENS = 5000


class Size(Struct, frozen=True):
    """The size of a text, and the token counts that follow from it."""

    utf8_bytes: int
    overhead_tokens: int = 0
    images: int = 0
    pdfs: tuple[Document, ...] = ()

    @property
    def at_most(self) -> int:
        """For any model."""
        return self._at_most(MOST_IMAGE_TOKENS, None)

    def at_most_for(self, model_name: str, context_window: int | None) -> int:
        return self._at_most(most_image_tokens(model_name) if self.images or self.pdfs else 0, context_window)

    def _at_most(self, image_tokens: int, context_window: int | None) -> int:
        """No token is shorter than a byte."""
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
        """Ordinary text in any language has fewer than eight bytes a token."""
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
