"""Words the retry of an answer that is not what `output=` asked for."""

from __future__ import annotations

from registry.core.errors import InvalidOutputError
from registry.core.messages import Message


def correction(error: InvalidOutputError) -> tuple[Message, ...]:
    """The answer goes back as plain text: its signed reasoning could be refused in a changed turn."""
    reason = error.feedback or error
    complaint = (
        f"That answer cannot be used: {reason}\nAnswer again with the corrected JSON and nothing else."
    )
    return Message("assistant", (error.raw_answer or "").strip() or "(no answer)"), Message("user", complaint)
