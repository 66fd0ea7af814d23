"""What follows an answer to `output=`: its JSON alone, or the turns that ask for a corrected one."""

from __future__ import annotations

from typing import Any

from pydantic_core import to_json

from registry.core.errors import InvalidOutputError
from registry.core.messages import Message
from registry.core.reply import Reply


def bare_text(reply: Reply[Any]) -> str:
    """The reply's text, but JSON comes without any fence or prose, for readers that parse it themselves."""
    is_bare = reply.output_source is None or (reply.output_source == "strict" and reply.text[:1] in "{[")
    return reply.text if is_bare else to_json(reply.output).decode()


def correction(error: InvalidOutputError) -> tuple[Message, ...]:
    """The answer goes back as plain text: its signed reasoning could be refused in a changed turn."""
    reason = error.feedback or error
    complaint = (
        f"That answer cannot be used: {reason}\nAnswer again with the corrected JSON and nothing else."
    )
    return Message("assistant", (error.raw_answer or "").strip() or "(no answer)"), Message("user", complaint)
