"""Turns an answer into the object that `output=` asked for, with one corrective retry for each model."""

from __future__ import annotations

from typing import Any

from registry.core.errors import InvalidOutputError, ProviderError
from registry.core.messages import Message
from registry.core.reply import Completion
from registry.output.extraction import extract_json
from registry.selection.plan import Candidate


class StructuredOutput:
    def __init__(self, output: Any) -> None:
        self._output = output
        self.value: Any = None
        self.source: str | None = None
        self._rejected: str | None = None
        self._corrections: dict[Candidate, tuple[Message, ...]] = {}

    def accept(self, completion: Completion) -> None:
        if completion.finish_reason == "length":
            raise InvalidOutputError("the token limit cut the answer off; raise max_tokens")
        if completion.tool_calls:
            return
        self._rejected = completion.text
        found = extract_json(completion.text, self._output, reasoning=completion.reasoning)
        self.value, self.source, self._rejected = found.value, found.source, None

    def correct(self, candidate: Candidate, error: ProviderError) -> bool:
        """Prepares this model's one corrective retry, if it has not had it."""
        rejected, self._rejected = self._rejected, None
        if rejected is None or candidate in self._corrections:
            return False
        complaint = (
            f"That answer cannot be used: {error}\nAnswer again with the corrected JSON and nothing else."
        )
        self._corrections[candidate] = (
            Message("assistant", rejected.strip() or "(no answer)"),
            Message("user", complaint),
        )
        return True

    def correction(self, candidate: Candidate) -> tuple[Message, ...]:
        return self._corrections.get(candidate, ())
