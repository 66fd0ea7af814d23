"""What each generation of Claude accepts, at Anthropic and on Bedrock alike."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from registry.core.messages import Message
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.providers.common.history import own_thoughts
from registry.providers.common.options import OptionProfile, same_names

_VERSION = re.compile(r"claude-(?:[a-z]+-)?v?(\d)(?:[-.](\d\d?)(?!\d))?")
_NAMES = same_names("temperature", "top_p", "top_k", "max_tokens", "reasoning_effort") | {
    "stop": "stop_sequences"
}
_SAMPLING = ("temperature", "top_p", "top_k")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_MAX_OUTPUT = (
    ((4, 6), None),
    ((4, 5), 64_000),
    ((4, 0), 32_000),
    ((3, 7), 64_000),
    ((3, 5), 8192),
    ((0, 0), 4096),
)
_DEFAULT_CAP = 16_384
_CAUTIOUS_CAP = 4096


class Claude(Struct, frozen=True):
    """Another maker's model behind Anthropic's protocol is one of these too, with no known version."""

    options: OptionProfile
    default_cap: int = _CAUTIOUS_CAP
    schemas: bool = False
    adaptive_thinking: bool = False
    forced_tools: bool = True
    prefill: bool = False

    def fit(self, target: Target, request: ChatRequest, maker: str, notes: list[str]) -> dict[str, Any]:
        """The options and the thinking, under the names of Anthropic's own protocol."""
        fields = self.options.fit(request.options, target, notes)
        if "max_tokens" not in fields:
            fields["max_tokens"] = target.capabilities.max_output_tokens or self.default_cap
            notes.append(f"set max_tokens to {fields['max_tokens']}")
        effort = fields.pop("reasoning_effort", "none")
        if effort == "none":
            return fields
        if not self._can_think(target, request, maker, fields["max_tokens"]):
            notes.append("dropped reasoning_effort")
            return fields
        notes += [f"dropped {name}" for name in _SAMPLING if fields.pop(name, None) is not None]
        if self.adaptive_thinking:
            return fields | {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": effort},
            }
        # The budget comes out of the cap, which is never raised for it.
        budget = max(_BUDGETS["minimal"], min(_BUDGETS.get(effort, _DEFAULT_CAP), fields["max_tokens"] // 2))
        return fields | {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def tool_choice(self, request: ChatRequest, notes: list[str]) -> str | None:
        if self.forced_tools or not forces_tool(request):
            return request.tool_choice
        notes.append("dropped tool_choice")
        return None

    def _can_think(self, target: Target, request: ChatRequest, maker: str, cap: int) -> bool:
        if target.capabilities.reasoning is False or (self.forced_tools and forces_tool(request)):
            return False
        return self.adaptive_thinking or (
            cap > _BUDGETS["minimal"] and _turn_can_hold_thinking(request.messages, maker)
        )


def forces_tool(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def _turn_can_hold_thinking(messages: Sequence[Message], maker: str) -> bool:
    """A turn that is under way must have begun with Claude's own signed thinking."""
    opening = None
    for message in reversed(messages):
        if message.role == "user":
            break
        if message.role == "assistant":
            opening = message
    return opening is None or bool(own_thoughts(opening, maker))


@lru_cache(maxsize=256)
def claude(model: str) -> Claude:
    name = model.lower()
    if "claude-" not in name:
        return Claude(OptionProfile(_NAMES, max_temperature=1.0))
    found = _VERSION.search(name)
    version = (int(found[1]), int(found[2] or 0)) if found else (5, 0)
    max_output = next(limit for since, limit in _MAX_OUTPUT if version >= since)
    efforts = {"minimal": "low"} if version >= (4, 6) else {}
    if version >= (5, 0):
        efforts["none"] = "low"
    options = OptionProfile(
        _NAMES,
        max_temperature=1.0,
        max_output=max_output,
        efforts=efforts,
        temperature_excludes_top_p=version >= (4, 1),
    )
    if version >= (4, 7):
        options = options.without(_SAMPLING)
    elif version < (3, 7):
        options = options.without(["reasoning_effort"])
    last_forced = (5, 0) if "fable" in name or "mythos" in name else (5, 4)
    return Claude(
        options,
        # Older models refuse a cap that does not fit beside the prompt.
        default_cap=_DEFAULT_CAP if version >= (4, 5) else _CAUTIOUS_CAP,
        schemas=version >= (4, 5),
        adaptive_thinking=version >= (4, 6),
        forced_tools=version <= last_forced or "haiku" in name,
        prefill=version < (4, 6),
    )
