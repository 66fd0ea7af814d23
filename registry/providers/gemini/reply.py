"""Reads the replies of Gemini and Vertex, whose streams have no terminator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from registry.core.errors import BadRequestError, ContentFilterError, InvalidOutputError, QuotaError
from registry.core.reply import TokenLogprob
from registry.providers.common.assembly import Ending
from registry.providers.common.failures import error_in_success
from registry.providers.common.reader import Reader
from registry.providers.common.wire import CamelCase, decoder


class _Call(CamelCase):
    name: str = ""
    id: str = ""
    args: Any = None


class _Part(CamelCase):
    text: str = ""
    thought: bool | None = None
    thought_signature: str = ""
    function_call: _Call | None = None


class _Content(CamelCase):
    parts: list[_Part] | None = None


class _Token(CamelCase):
    token: str = ""
    log_probability: float = 0.0


class _Alternatives(CamelCase):
    candidates: tuple[_Token, ...] = ()


class _Logprobs(CamelCase):
    chosen_candidates: tuple[_Token, ...] = ()
    top_candidates: tuple[_Alternatives, ...] = ()

    def tokens(self) -> list[TokenLogprob]:
        tops = [
            tuple([(top.token, top.log_probability) for top in each.candidates])
            for each in self.top_candidates
        ]
        return [
            TokenLogprob(each.token, each.log_probability, tops[place] if place < len(tops) else ())
            for place, each in enumerate(self.chosen_candidates)
        ]


class _Candidate(CamelCase):
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str = ""
    logprobs_result: _Logprobs | None = None
    citation_metadata: dict[str, Any] | None = None
    grounding_metadata: dict[str, Any] | None = None


class _Feedback(CamelCase):
    block_reason: str = ""
    block_reason_message: str = ""


class _Usage(CamelCase):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0
    cached_content_token_count: int = 0
    service_tier: str = ""
    traffic_type: str = ""

    def tier(self) -> str | None:
        """Vertex says `ON_DEMAND_PRIORITY` where Gemini says `priority`."""
        return (self.service_tier or self.traffic_type).lower().removeprefix("on_demand_") or None


class _Chunk(CamelCase):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None
    error: Any = None


_CHUNK = decoder(_Chunk)
_CHUNKS = decoder(list[_Chunk])
_FILTERS = ("SAFETY", "RECITATION", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "MODEL_ARMOR", "ESCALATION")
_IMAGE_FILTERS = ("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION")
_BAD_OUTPUTS = (
    "MALFORMED_FUNCTION_CALL",
    "MALFORMED_RESPONSE",
    "UNEXPECTED_TOOL_CALL",
    "TOO_MANY_TOOL_CALLS",
    "NO_IMAGE",
    "IMAGE_OTHER",
)


class GeminiReader(Reader):
    """Reads one reply of Gemini or Vertex."""

    endings: ClassVar[Mapping[str, Ending]] = {
        "STOP": "stop",
        **dict.fromkeys(("MAX_TOKENS", "CONTINUATION"), "length"),
        **dict.fromkeys(("LANGUAGE", "MISSING_THOUGHT_SIGNATURE"), BadRequestError),
        "PUP_LIMITED_DISABLED": QuotaError,
        **dict.fromkeys(_FILTERS + _IMAGE_FILTERS, ContentFilterError),
        **dict.fromkeys(_BAD_OUTPUTS, InvalidOutputError),
    }
    tool_names: Mapping[str, str] = {}
    """The caller's name for each tool, by the name that it was offered under."""

    def read_event(self, data: bytes) -> None:
        self._read_chunk(self.decode(_CHUNK, data), data)

    def read_whole(self, data: bytes) -> bool:
        # A proxy that loses `alt=sse` gets the stream as one array.
        for chunk in self.decode(_CHUNKS, data) if data[:1] == b"[" else [self.decode(_CHUNK, data)]:
            self._read_chunk(chunk, data)
        return self.finished

    def _read_chunk(self, chunk: _Chunk, data: bytes) -> None:
        if chunk.error:
            raise error_in_success(data)
        if (feedback := chunk.prompt_feedback) and feedback.block_reason:
            self.finished = True
            self.reject(
                ContentFilterError, f"{feedback.block_reason} {feedback.block_reason_message}".strip()
            )
        if chunk.candidates:
            self._read_candidate(chunk.candidates[0])
        if (usage := chunk.usage_metadata) and usage.prompt_token_count is not None:
            self.set_usage(
                usage.prompt_token_count + usage.tool_use_prompt_token_count,
                usage.candidates_token_count + usage.thoughts_token_count,
                usage.cached_content_token_count,
                reasoning=usage.thoughts_token_count,
                service_tier=usage.tier(),
            )
            # An early chunk may count the prompt alone, and then says nothing of the text beside it.
            if not (self.finished or usage.candidates_token_count):
                self._progress_at_usage = 0

    def _read_candidate(self, candidate: _Candidate) -> None:
        reason = candidate.finish_reason
        if reason and reason != "FINISH_REASON_UNSPECIFIED":
            # After a malformed call, the message quotes the call.
            self.end(reason, "" if reason in _BAD_OUTPUTS else candidate.finish_message)
        for part in (candidate.content and candidate.content.parts) or ():
            if call := part.function_call:
                name = self.tool_names.get(call.name, call.name)
                self.add_call(call.id, name, call.args, part.thought_signature)
            elif part.thought:
                self.add_reasoning(part.text)
            else:
                self.add_text(part.text)
        if candidate.logprobs_result:
            self.add_logprobs(candidate.logprobs_result.tokens())
        if candidate.citation_metadata or candidate.grounding_metadata:
            self.add_annotations(filter(None, (candidate.citation_metadata, candidate.grounding_metadata)))
