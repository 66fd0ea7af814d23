"""Fits the parts inside messages to one model: reasoning, documents, images and cache markers."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, structs

from registry.core.errors import BadRequestError
from registry.core.messages import CacheMarker, Document, Image, Message, Part, Thought

Block = dict[str, Any]

_IMAGE_TYPES = {"iVBO": "image/png", "/9j/": "image/jpeg", "R0lG": "image/gif", "UklG": "image/webp"}
"""By the first characters of the data in base64."""


class ContentRules(Struct, frozen=True, kw_only=True):
    """The parts that one model takes, over one protocol."""

    maker: str
    """Whose reasoning may go back."""
    bound: bool = False
    """Its thoughts name their maker and, after a `#`, what they followed or how they came."""
    pdfs: bool = False
    text_documents: bool = False
    """Where it takes none, their text goes into the message."""
    media_in_results: bool = False
    names: bool = False
    image_detail: bool = False
    cache_ttls: tuple[str, ...] = ()
    """As in `ModelQuirks`."""
    assistant_markers: bool = True

    def made(self, thought: Thought) -> bool:
        return self.maker == thought.maker or (self.bound and self.maker == thought.maker.rpartition("#")[0])


def fit_content(messages: Sequence[Message], rules: ContentRules, notes: list[str]) -> list[Message]:
    """Fits each message's parts. Afterwards a cache marker follows its part, in the same message."""
    fitted: list[Message] = []
    moved: list[Part] = []
    for message in messages:
        if moved and message.role != "tool":
            fitted.append(Message("user", tuple(moved)))
            moved = []
        if message.name and message.role != "tool" and not rules.names:
            notes.append("dropped a message's name")
            message = structs.replace(message, name="")
        if not isinstance(message.content, str):
            parts = _fitted_parts(message, rules, fitted, notes)
            if message.role == "tool" and not rules.media_in_results and (media := _media(parts)):
                notes.append("moved the files of a tool's result to a user message")
                moved += f"[From the result of {message.name}]", *media
                parts = [part for part in parts if not isinstance(part, Image | Document)]
                parts.insert(0, "[Its files are in the next user message.]")
            message = message.with_parts(parts)
        fitted.append(message)
    return [*fitted, Message("user", tuple(moved))] if moved else fitted


def _fitted_parts(
    message: Message, rules: ContentRules, earlier: list[Message], notes: list[str]
) -> list[Part]:
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Document):
            part = _document(part, rules, message.role, notes)
        elif isinstance(part, Image):
            part = _image(part, rules, notes)
        if isinstance(part, Image | Document) and message.role not in ("user", "tool"):
            raise BadRequestError(f"This provider takes no image or document in a {message.role} message.")
        if isinstance(part, Thought) and not rules.made(part):
            notes.append("left out another model's reasoning")
        elif isinstance(part, CacheMarker):
            marked = message.with_parts(parts[-1:]) if parts or not earlier else earlier[-1]
            if not _takes_marker(marked, rules):
                notes.append("dropped a cache marker")
            elif parts:
                parts.append(fit_marker(part, rules.cache_ttls, notes))
            else:
                earlier[-1] = marked.with_parts([*marked.parts, fit_marker(part, rules.cache_ttls, notes)])
        elif not _is_blank(part):
            parts.append(part)
    return parts


def _takes_marker(message: Message, rules: ContentRules) -> bool:
    allowed = bool(rules.cache_ttls) and (rules.assistant_markers or message.role != "assistant")
    return allowed and any(map(_is_content, message.parts[-1:]))


def fit_marker(marker: CacheMarker, ttls: Sequence[str], notes: list[str]) -> CacheMarker:
    """A marker with an allowed lifetime. The default is left unsaid, since some models refuse to be told."""
    if marker.ttl and marker.ttl not in ttls:
        notes.append(f"changed a cache marker's ttl to {ttls[0]}")
    return marker if marker.ttl in ttls[1:] else CacheMarker()


def _image(image: Image, rules: ContentRules, notes: list[str]) -> Image:
    if image.detail not in (None, "auto") and not rules.image_detail:
        notes.append("dropped an image's detail")
    # Claude and Bedrock refuse an image that is not what its label says.
    if (actual := _IMAGE_TYPES.get(image.data[:4], image.media_type)) != image.media_type:
        notes.append(f"changed an image's media type to {actual}")
        return structs.replace(image, media_type=actual)
    return image


def _document(document: Document, rules: ContentRules, role: str, notes: list[str]) -> Document | str:
    if document.is_text:
        if rules.text_documents and role == "user":
            return document
        notes.append("sent a text document as text")
        return f"[Document: {document.name}]\n{text_of(document)}" if document.name else text_of(document)
    if document.media_type != "application/pdf":
        raise BadRequestError(f"A document is a PDF or text, and this one is {document.media_type[:80]!r}.")
    if not rules.pdfs:
        raise BadRequestError("This model takes no PDF document.")
    return document


def text_of(document: Document) -> str:
    try:
        return b64decode(document.data).decode("utf-8-sig")
    except ValueError:
        raise BadRequestError("A text document is not UTF-8. Save it as UTF-8.") from None


def _media(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if isinstance(part, Image | Document)]


def _is_blank(part: Part) -> bool:
    return isinstance(part, str) and (not part or part.isspace())


def _is_content(part: Part) -> bool:
    return not isinstance(part, Thought | CacheMarker) and not _is_blank(part)


def has_content(message: Message) -> bool:
    """Whether it holds anything but blank text, reasoning and markers."""
    return bool(message.tool_calls) or any(map(_is_content, message.parts))


def parts_to_send(message: Message) -> list[Part]:
    """Without blank text, which several protocols refuse."""
    return [part for part in message.parts if not isinstance(part, str) or (part and not part.isspace())]


def reasoning_of(message: Message) -> str:
    return "".join([thought.text for thought in message.thoughts])


def cache_control(marker: CacheMarker) -> Block:
    return {"cache_control": {"type": "ephemeral"} | ({"ttl": marker.ttl} if marker.ttl else {})}


def inline_data(image: Image, provider: str) -> str:
    if not image.data:
        raise BadRequestError(
            f"{provider} takes no image by URL, and modelreg fetches none. Send the image's bytes instead."
        )
    return image.data


def data_url(part: Image | Document) -> str:
    return f"data:{part.media_type};base64,{part.data}"


def turns(
    messages: Sequence[Message], blocks_of: Callable[[Message], list[Block]], beside_text: Block
) -> list[tuple[str, list[Block]]]:
    """Groups blocks into turns, where tool results are the user's and the system prompt is sent apart.

    A message that is only text skips `blocks_of`, for speed: its block is `beside_text` and its `text`.
    """
    result: list[tuple[str, list[Block]]] = []
    for message in messages:
        role, text = message.role, message.content
        if role == "system":
            continue
        if type(text) is not str or role == "tool" or message.tool_calls or not text or text.isspace():
            blocks = blocks_of(message)
        else:
            blocks = [{**beside_text, "text": text}]
        side = "assistant" if role == "assistant" else "user"
        if result and result[-1][0] == side:
            result[-1][1].extend(blocks)
        else:
            result.append((side, blocks))
    return result
