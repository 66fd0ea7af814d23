"""What an advisor sees of one attempt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from registry.core.refusal import Refusal
from registry.core.reply import Completion
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.selection.plan import Candidate, Plan


class ModelAttempt:
    """One try of a call on one model. Each try has its own, so nothing here reaches the next model."""

    is_hedge = False
    """It starts beside a slow attempt, so nothing should make it wait."""
    refusal: Refusal | None = None
    """Set by `before_attempt` to pass this model over. Later advisors then don't see the attempt."""
    answer: Completion | None = None
    """Set by `before_attempt` to an earlier answer of this model, which is then not asked or paid."""
    mask_error: Callable[[str], Awaitable[str]] | None = None
    """Set by `before_attempt` to rewrite the server's error message, which may quote the request."""

    def __init__(self, plan: Plan, candidate: Candidate, request: ChatRequest | EmbeddingRequest) -> None:
        self.plan = plan
        self.position = candidate.position
        """Among the plan's candidates."""
        self.entry = entry = candidate.entry
        self.model_id = entry.id
        self.provider = entry.descriptor.provider
        self.local = entry.local
        self.request = request
        """As the advisors before have left it, with this model's options."""
        self.vectors: dict[int, list[float]] = {}
        """As `answer`, for embeddings: by a text's position. Only the other texts are sent."""
        self.adjustments: list[str] = []
        """Add a few words for each change. They are recorded with the attempt."""
        self.metadata: dict[str, Any] = {}
        """Added to the reply's metadata, if this attempt answers."""
        self.state: dict[Any, Any] = {}
        """For what an advisor keeps from one of this attempt's hooks to the next."""
