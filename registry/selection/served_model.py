"""The live `ChatModel` of a model that a server holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from registry.client.prompts import Prompt, read_messages
from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext
from registry.core.reply import Completion
from registry.core.request import ChatRequest

if TYPE_CHECKING:
    from registry.client.router import Router


class ServedModel:
    def __init__(self, router: Callable[[], Router], model_id: str) -> None:
        self._router = router
        self.model_id = model_id

    def complete(self, request: ChatRequest | Prompt) -> Completion:
        """Blocks. It asks this model and no other, under the same guards as any call."""
        if not isinstance(request, ChatRequest):
            request = ChatRequest(read_messages(request))
        context = ExecutionContext(preferred_model=self.model_id, allow_fallback=False)
        return run_blocking(self._router().complete(request, context))

    def __repr__(self) -> str:
        return f"ServedModel({self.model_id!r})"
