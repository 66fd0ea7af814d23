"""Reads and answers a request to OpenAI's /v1/embeddings."""

from __future__ import annotations

import struct

from msgspec import json

from registry.core.reply import Embeddings
from registry.gateway.errors import invalid
from registry.gateway.exchange import Json
from registry.gateway.protocols.fields import ignored_fields

MAX_INPUTS = 2048

_FIELDS = frozenset(("model", "input", "encoding_format", "dimensions", "user", "identifiers"))


def read(body: Json) -> tuple[list[str], list[str]]:
    """The texts, and the names of the fields that are ignored."""
    ignored, given = ignored_fields(body, _FIELDS), body.get("input")
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise invalid(
            "input",
            "input must be text, since tokens mean something else to each model. "
            "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
        )
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_INPUTS:
        raise invalid("input", f"input must be a string, or a list of 1 to {MAX_INPUTS:,} strings.")
    if body.get("encoding_format") not in (None, "float", "base64"):
        raise invalid("encoding_format", "encoding_format must be float or base64.")
    return texts, ignored


def write(body: Json, result: Embeddings, cost: float | None) -> bytes:
    """Encodes one vector at a time, so that other threads get turns in between."""
    as_base64, tokens = body.get("encoding_format") == "base64", result.usage.input_tokens
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "cost": cost}
    pieces = [json.encode({"object": "list", "model": result.model_id, "usage": usage})[:-1], b',"data":[']
    for n, vector in enumerate(result.vectors):
        # msgspec writes bytes as base64.
        written = struct.pack(f"<{len(vector)}f", *vector) if as_base64 else vector
        pieces += b"," if n else b"", json.encode({"object": "embedding", "index": n, "embedding": written})
    return b"".join([*pieces, b"]}"])
