"""Fits a request to Claude, at Anthropic and on Bedrock alike."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import structs

from registry.core.descriptors import SAMPLING, same_names
from registry.core.messages import CacheMarker, Message, Thought
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.core.tokens import request_size
from registry.models.families import ModelQuirks, quirks_of
from registry.providers.common.options import OptionProfile
from registry.providers.common.schemas import forces_tool
from registry.providers.common.wire import encode_json

_NAMES = same_names(*SAMPLING, "max_tokens", "reasoning_effort", "reasoning_budget") | {
    "stop": "stop_sequences"
}
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 32768, "max": 32768}
_SMALLEST_BUDGET = 1024
_CAUTIOUS_LIMIT = 4096


@lru_cache(maxsize=256)
def claude_quirks(name: str) -> ModelQuirks:
    """A model's quirks over Anthropic's protocol. Another maker's keeps only the rules of its turns."""
    model = quirks_of(name)
    if model.family == "claude":
        return model
    return structs.replace(model, schemas=False, reasoning_levels=False, thinking_off="", efforts=())


@lru_cache(maxsize=256)
def _profile(name: str, parallel_calls: bool) -> OptionProfile:
    model = claude_quirks(name)
    return OptionProfile(
        _NAMES | (same_names("parallel_tool_calls") if parallel_calls else {}),
        max_temperature=1.0,
        max_output=model.max_output,
        efforts=model.efforts,
        temperature_excludes_top_p=model.temperature_excludes_top_p,
    ).without(model.unsupported)


def claude_options(
    target: Target, request: ChatRequest, messages: Sequence[Message], parallel_calls: bool, notes: list[str]
) -> tuple[dict[str, Any], int]:
    """The options under the names of Anthropic's protocol, and any limit that we set below the model's."""
    model = claude_quirks(target.name)
    fields = _profile(target.name, parallel_calls).fit(request, target, notes)
    own_limit = 0
    if "max_tokens" not in fields:
        most = target.capabilities.max_output_tokens or model.max_output
        limit = most or _CAUTIOUS_LIMIT
        if model.shared_window and limit > _CAUTIOUS_LIMIT:
            limit = min(limit, max(model.shared_window - request_size(request).at_most, _CAUTIOUS_LIMIT))
        fields["max_tokens"], own_limit = limit, 0 if limit == most else limit
        notes.append(f"set max_tokens to {limit}")

    asked = {name: fields.pop(name) for name in ("reasoning_effort", "reasoning_budget") if name in fields}
    effort, budget = asked.get("reasoning_effort"), asked.get("reasoning_budget")
    if effort == "none" or (budget == 0 and "none" in (model.efforts or ("none",))):
        return fields | ({"thinking": {"type": model.thinking_off}} if model.thinking_off else {}), own_limit
    if not asked:
        return fields, own_limit
    adaptive = model.reasoning_levels and not (budget and model.reasoning_budgets)
    if (
        target.capabilities.reasoning is False
        or (model.forced_tools and forces_tool(request))
        or not (adaptive or (fields["max_tokens"] > _SMALLEST_BUDGET and _turn_can_hold_thinking(messages)))
    ):
        notes += [f"dropped {name}" for name in asked]
        return fields, own_limit
    notes += [f"dropped {name}" for name in SAMPLING if fields.pop(name, None) is not None]
    thinking = _adaptive(effort, budget, notes) if adaptive else _budgeted(effort, budget, fields, notes)
    return fields | thinking, own_limit


def _adaptive(effort: str | None, budget: int | None, notes: list[str]) -> dict[str, Any]:
    if budget is not None and effort:
        notes.append("dropped reasoning_budget")
    elif budget is not None:
        effort = next((level for level in ("low", "medium") if budget <= _BUDGETS[level]), "high")
        notes.append(f"changed reasoning_budget to the effort {effort}")
    return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}


def _budgeted(
    effort: str | None, budget: int | None, fields: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    """Thinking with a token budget. That comes out of the token limit, which is never raised for it."""
    limit = fields["max_tokens"]
    wanted = budget or _BUDGETS.get(effort or "", _BUDGETS["high"])
    tokens = max(_SMALLEST_BUDGET, wanted if budget and budget < limit else min(wanted, limit // 2))
    if budget and tokens != budget:
        notes.append(f"changed reasoning_budget from {budget} to {tokens}")
    if budget and effort:
        notes.append("dropped reasoning_effort")
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def _turn_can_hold_thinking(messages: Sequence[Message]) -> bool:
    """False if a turn is under way that did not begin with Claude's own signed thinking."""
    opening = None
    for message in reversed(messages):
        if message.role == "user":
            break
        if message.role == "assistant":
            opening = message
    return opening is None or isinstance(opening.parts[0], Thought)


def claude_tool_choice(model: ModelQuirks, request: ChatRequest, notes: list[str]) -> str | None:
    if model.forced_tools or not forces_tool(request):
        return request.tool_choice
    notes.append("dropped tool_choice")
    return None


class BoundThinking:
    """Keeps the thinking blocks that still follow exactly what they followed when they were made.

    The newest Claude models refuse any other. So each block's `maker` ends in a digest of all that
    was sent before it, which is compared here with what is about to be sent.
    """

    def __init__(self, maker: str, tools: Sequence[dict[str, Any]]) -> None:
        from hashlib import sha256

        self._maker = maker
        self._before = sha256(encode_json(tools))
        self._unhashed: list[Message] = []

    def maker(self) -> str:
        """Names the maker of a block that comes after all the messages given so far."""
        for message in self._unhashed:
            # Cache markers may move from one request to the next.
            sent = [part for part in message.parts if not isinstance(part, CacheMarker)]
            self._before.update(encode_json([message.role, message.tool_call_id, sent]))
        self._unhashed.clear()
        return f"{self._maker}#{self._before.hexdigest()[:16]}"

    def kept(self, messages: Sequence[Message], notes: list[str]) -> list[Message]:
        fitted = []
        for message in messages:
            if message.thoughts:
                maker = self.maker()
                parts = [
                    each for each in message.parts if not isinstance(each, Thought) or each.maker == maker
                ]
                if len(parts) < len(message.parts):
                    notes.append("left out reasoning that was made before the prompt changed")
                message = message.with_parts(parts)
            fitted.append(message)
            self._unhashed.append(message)
        return fitted
