"""Fits a conversation that any provider may have made to one model's rules, and records each change.

The caller's messages are never changed. A conversation that grows keeps the same fitted beginning,
which prompt caches need.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec import Struct, structs

from registry.core.messages import Message, Part, Thought
from registry.core.runtime import Target
from registry.models.families import ModelQuirks
from registry.providers.common.content import ContentRules, fit_content, has_content
from registry.providers.common.tool_history import with_paired_calls

SHORT_TOOL_ID = r"[a-zA-Z0-9]{9}"
"""The only IDs of tool calls that Mistral takes."""

_PLAIN_ORDER = re.compile("s?(?:ua)*u")
_OPENING, _BRIDGE, _CLOSING = Message("user", "."), Message("assistant", "OK."), Message("user", "Continue.")


class HistoryRules(Struct, frozen=True, kw_only=True):
    """What one model takes as a conversation, over one protocol."""

    content: ContentRules
    tool_id: str = r"[\w-]{1,64}"
    one_system_message: bool = False
    strict_turns: bool = False
    """A user speaks first and last, the two sides alternate, and none is silent."""
    prefill: bool = False
    """Despite `strict_turns`, a last turn by the assistant is continued."""
    user_after_result: bool = True
    text_beside_calls: bool = True

    def for_model(self, model: ModelQuirks) -> HistoryRules:
        """The protocol's rules, with those of the model's family."""
        return structs.replace(
            self,
            tool_id=SHORT_TOOL_ID if model.short_tool_ids else self.tool_id,
            one_system_message=self.one_system_message or model.one_system_message,
            strict_turns=self.strict_turns or model.strict_turns,
            prefill=self.prefill or model.prefill,
            user_after_result=self.user_after_result and model.user_after_result,
            text_beside_calls=self.text_beside_calls and model.text_beside_calls,
        )

    def fit(self, messages: Sequence[Message], target: Target, notes: list[str]) -> Sequence[Message]:
        if is_plain(messages):
            return messages
        changes: list[str] = []
        if "thoughts" in target.rejected_options:
            changes.append("left out reasoning whose signature was refused")
            messages = [
                each.with_parts(p for p in each.parts if not isinstance(p, Thought)) for each in messages
            ]
        messages = with_paired_calls(messages, self.tool_id, changes)
        if self.one_system_message:
            messages = _with_one_system_message(messages, changes)
        messages = fit_content(messages, self.content, changes)
        if self.strict_turns:
            messages = self._with_both_ends(_alternating(messages, changes), changes)
        if not self.text_beside_calls:
            messages = [_calls_alone(message, changes) for message in messages]
        if not self.user_after_result:
            messages = _with_answers_to_results(messages, changes)
        notes += dict.fromkeys(changes)
        return messages

    def _with_both_ends(self, messages: list[Message], notes: list[str]) -> list[Message]:
        start = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        if start == len(messages) or messages[start].role != "user":
            notes.append("added an opening user message")
            messages.insert(start, _OPENING)
        if (last := messages[-1]).role != "assistant":
            return messages
        if not self.prefill:
            notes.append("added a closing user message")
            return [*messages, _CLOSING]
        if not last.text[-1:].isspace():
            return messages
        # Claude refuses to continue an answer that ends in space.
        return [*messages[:-1], last.with_parts([*last.thoughts, last.text.rstrip()])]


def with_instruction(messages: Sequence[Message], instruction: str) -> Sequence[Message]:
    """Adds a system instruction, to an existing system message since many chat templates take only one."""
    added = Message("system", instruction)
    if messages and messages[0].role == "system":
        return (_joined([messages[0], added]), *messages[1:])
    return (added, *messages)


def is_plain(messages: Sequence[Message]) -> bool:
    """True for text in the usual order, which every model takes as it is."""
    roles = ""
    for message in messages:
        content = message.content
        if type(content) is not str or not content or content.isspace() or message.tool_calls or message.name:
            return False
        roles += message.role[0]
    return roles in ("u", "su", "") or _PLAIN_ORDER.fullmatch(roles) is not None


def _with_one_system_message(messages: Sequence[Message], notes: list[str]) -> Sequence[Message]:
    """Joins the system messages. One after an answer becomes user text, so that the start stays the same."""
    system, others, answered = [], [], False
    for message in messages:
        answered = answered or (message.role == "assistant" and has_content(message))
        if message.role != "system":
            others.append(message)
        elif answered:
            notes.append("sent a later system message as user text")
            others.append(Message("user", ("[System message]", *message.parts)))
        else:
            system.append(message)
    if len(system) > 1 or (system and messages[0] is not system[0]):
        notes.append("joined the system messages into one at the start")
    return [_joined(system), *others] if system else others


def _alternating(messages: Sequence[Message], notes: list[str]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if message.role != "tool" and not has_content(message):
            notes.append("left out an empty message")
        elif runs and message.role == runs[-1][0].role != "tool":
            notes.append(f"joined {message.role} messages that came in a row")
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def _joined(run: Sequence[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    if all(isinstance(message.content, str) for message in run):
        text = "\n\n".join([message.text for message in run if message.content])
        return structs.replace(run[-1], content=text)
    return run[-1].with_parts([part for message in run for part in message.parts])


def _calls_alone(message: Message, notes: list[str]) -> Message:
    if not (message.tool_calls and message.text):
        return message
    notes.append("left out text that stood beside tool calls")
    kept: list[Part] = [part for part in message.parts if isinstance(part, Thought)]
    return message.with_parts([*kept, *message.tool_calls])


def _with_answers_to_results(messages: Sequence[Message], notes: list[str]) -> list[Message]:
    fitted: list[Message] = []
    for message in messages:
        if message.role == "user" and fitted and fitted[-1].role == "tool":
            notes.append("added an assistant message between a tool's result and a user message")
            fitted.append(_BRIDGE)
        fitted.append(message)
    return fitted
