"""Turns an answer into the object that `output=` asked for, and words the retry where it can't."""

from __future__ import annotations

from typing import Any

from registry.core.errors import InvalidOutputError, ProviderError
from registry.core.messages import Message
from registry.core.reply import Completion
from registry.output.extraction import Extracted, extract_json


def read_output(completion: Completion, output: Any) -> Extracted[Any] | None:
    """`None` for an answer that calls tools first."""
    if completion.finish_reason == "length":
        raise InvalidOutputError("the token limit cut the answer off; raise max_tokens")
    if completion.tool_calls:
        return None
    return extract_json(completion.text, output, reasoning=completion.reasoning)


def correction(rejected: str, error: ProviderError) -> tuple[Message, ...]:
    complaint = f"That answer cannot be used: {error}\nAnswer again with the corrected JSON and nothing else."
    return Message("assistant", rejected.strip() or "(no answer)"), Message("user", complaint)
