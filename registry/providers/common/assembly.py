"""Builds one `Completion` from the pieces of a reply, for every protocol, streamed or whole."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from msgspec import structs

from registry.core.errors import (
    ContentFilterError,
    InvalidOutputError,
    ProviderError,
    ServerError,
    TruncatedAnswerError,
)
from registry.core.ledger import Usage
from registry.core.messages import Part, Thought, ToolCall
from registry.core.reply import Completion, FinishReason, TokenLogprob, ToolCallDelta
from registry.providers.common.thinking import Deltas, ThinkTags
from registry.providers.common.tool_calls import Draft, ToolCalls
from registry.providers.common.wire import fix_surrogates

Ending = FinishReason | type[ProviderError]

_CHARACTERS_PER_TOKEN = 3
_Position = tuple[int, int]
"""Where a part began: after how many pieces of text, and after how much content."""


class Assembly:
    """Gathers the pieces of one reply. State that most replies never need is a class default until then."""

    endings: ClassVar[Mapping[str, Ending]]
    """What each of the vendor's finish reasons means. Any other is a `ServerError`."""
    keeps_reasoning = False
    """The model wants the reasoning that led to a tool call back in the next turn."""
    keeps_all_reasoning = False
    """It wants that of an answer without calls too."""

    shows_tool_deltas = False
    progress = 0
    finished = False
    _reason: FinishReason = "stop"
    _rejection: ProviderError | None = None
    """Unlike a failure, it lets the reading go on, since the usage to be charged comes later."""
    _surrogates = False
    """The server has sent half of a UTF-16 pair, so each later piece of text is checked for them."""
    _half_pair = ""
    _usage: Usage | None = None
    _progress_at_usage = 0
    _tokens_read = 0
    """The most of the prompt that the usage can stand for, since some servers count cached tokens apart."""
    _calls: ToolCalls | None = None
    _refusal: list[str] | None = None
    _blocks: dict[int, tuple[_Position, dict[str, list[str]]]] | None = None
    """Blocks of reasoning by their index: where each began, and the pieces of each `Thought` field."""
    _thoughts_shown = 0
    _annotations: list[dict[str, Any]] | None = None
    _logprobs: list[TokenLogprob] | None = None
    _extra_bytes = 0
    """About how many bytes the annotations and log probabilities hold."""

    def __init__(self, maker: str, turn: int, thinking_expected: bool, think_tag: str = "think") -> None:
        """`maker` is written on the reply's thoughts. `turn` is its place in the conversation."""
        self._maker = maker
        self._turn = turn
        self._tags = ThinkTags(thinking_expected, think_tag)
        self._out: Deltas = []

    def add_text(self, text: str) -> None:
        self.progress += len(text)
        if self._surrogates:
            text = self._with_whole_pairs(text)
        if text:
            self._tags.add_text(text, self._out)

    def add_reasoning(self, text: str) -> None:
        self.progress += len(text)
        if self._surrogates:
            text = self._with_whole_pairs(text)
        if text:
            self._tags.add_reasoning(text, self._out)

    def add_thought(self, block: int, text: str = "", signature: str = "", redacted: str = "") -> None:
        """A piece of a reasoning block, which goes back to its maker if it turns out to be signed."""
        self.add_reasoning(text)
        self.progress += len(signature) + len(redacted)
        self._blocks = self._blocks or {}
        for field, piece in (("text", text), ("signature", signature), ("redacted", redacted)):
            if piece:
                self._blocks.setdefault(block, (self._position(), {}))[1].setdefault(field, []).append(piece)

    def add_refusal(self, text: str) -> None:
        self.progress += len(text)
        self._refusal = self._refusal or []
        self._refusal.append(text)

    def add_annotations(self, annotations: Iterable[dict[str, Any]]) -> None:
        for annotation in annotations:
            self._annotations = self._annotations or []
            self._annotations.append(annotation)
            self._extra_bytes += len(str(annotation))

    def add_logprobs(self, tokens: Sequence[TokenLogprob]) -> None:
        self._logprobs = self._logprobs or []
        self._logprobs += tokens
        self._extra_bytes += sum([len(each.token) + 16 * (1 + len(each.top)) for each in tokens])

    def add_call(self, call_id: str, name: str, arguments: Any, signature: str = "") -> None:
        self._calls = self._calls or ToolCalls()
        draft = self._calls.open(call_id, name)
        draft.add(text := _as_text(arguments))
        draft.signature = signature
        self.progress += 1 + len(call_id) + len(name) + len(text) + len(signature)
        self._added_to(self._calls, draft)

    def add_call_fragment(
        self, index: int | None, call_id: str, name: str, arguments: Any, signature: str = ""
    ) -> None:
        self._calls = self._calls or ToolCalls()
        draft = self._calls.add_fragment(index, call_id, name, text := _as_text(arguments))
        draft.signature = signature or draft.signature
        self.progress += len(text) + len(name) + len(signature)
        self._added_to(self._calls, draft)

    def set_call_arguments(self, index: int, arguments: Any) -> None:
        """The finished call's arguments, which win over its fragments."""
        if self._calls and (draft := self._calls.at(index)) and (text := _as_text(arguments)):
            draft.replace(text)
            self._added_to(self._calls, draft)

    def set_usage(
        self,
        sent: int,
        made: int,
        cached: int = 0,
        written: int = 0,
        reasoning: int = 0,
        long_lived: int = 0,
        service_tier: str | None = None,
        billed_nanos: int | None = None,
    ) -> None:
        """The totals so far, after the content of the same event. Impossible figures count as none."""
        if 0 <= sent | made | cached | written | reasoning | long_lived < 2**40:
            self._tokens_read = sent + cached + written
            cached = cached if cached < sent else sent
            written = written and min(written, sent - cached)
            long_lived = long_lived and min(long_lived, written)
            self._usage = Usage(
                sent, made, cached, written, reasoning, False, long_lived, service_tier, billed_nanos
            )
            self._progress_at_usage = self.progress

    def end(self, reason: str, detail: str = "") -> None:
        """Called before the content of the same event, so that none of a filtered piece is passed on."""
        self.finished = True
        ending = self.endings.get(reason, ServerError)
        if not isinstance(ending, str):
            self.reject(ending, f"{reason}: {detail}" if detail else reason)
        elif self._reason != "length":
            self._reason = ending

    def reject(self, kind: type[ProviderError], reason: str) -> None:
        action = "refused or filtered" if kind is ContentFilterError else "broke off"
        self._rejection = self._rejection or kind(
            f"The provider {action} the answer ({fix_surrogates(reason)})."
        )
        self._out = []

    def partial(self) -> Completion:
        """Text that was held back counts as reasoning: it is charged, but no caller has seen it."""
        tags = self._tags
        unseen = [*tags.reasoning, tags.undecided, *(self._refusal or ())]
        for draft in self._calls.drafts if self._calls else ():
            unseen += draft.fragments
        text, thoughts = "".join(tags.text), tuple([thought for _, thought in self._signed_blocks()])
        return Completion(text, fix_surrogates("".join(unseen)), (), "length", self._usage_so_far(), thoughts)

    def _release_text(self) -> None:
        if self._half_pair:
            self._half_pair = ""
            self._tags.add_text("\ufffd", self._out)
        self._tags.close(self._out, self._reason == "length")
        if self._reason == "stop" and not self._calls:
            self._tags.take_unclosed_block(self._out)

    def _completion(self) -> Completion:
        if self._refusal:
            raise ContentFilterError.refused(fix_surrogates("".join(self._refusal)))
        if self._rejection:
            raise self._rejection
        text, reasoning = "".join(self._tags.text), "".join(self._tags.reasoning)
        reason: FinishReason = "length" if self._reason == "length" else "stop"
        if self._calls:
            if reason == "length":
                raise TruncatedAnswerError(
                    "The token limit cut the model's tool calls. Set a higher max_tokens."
                )
            reason = "tool_calls"
        elif self._reason == "tool_calls" and not text:
            raise InvalidOutputError("The model stopped to call a tool, but the reply holds no call.")
        parts = (
            self._ordered_parts(reasoning) if self._calls or self._blocks or self.keeps_all_reasoning else ()
        )
        calls = tuple([part for part in parts if isinstance(part, ToolCall)]) if parts else ()
        annotations, logprobs = tuple(self._annotations or ()), tuple(self._logprobs or ())
        return Completion(text, reasoning, calls, reason, self._usage_so_far(), parts, annotations, logprobs)

    def _leading_thoughts(self, reasoning: str) -> tuple[Thought, ...]:
        """What a model wants back with its tool calls, and gave outside any block."""
        return (Thought(self._maker, reasoning),) if self.keeps_reasoning and reasoning else ()

    def _maker_of_blocks(self) -> str:
        return self._maker

    def _for_caller(self, call: ToolCall) -> ToolCall:
        """Undoes what the request changed in a tool."""
        return call

    def _streams_arguments(self, name: str) -> bool:
        """False where `_for_caller` changes them, so that they can only be shown whole."""
        return True

    def _signed_blocks(self) -> list[tuple[_Position, Thought]]:
        signed = []
        for position, block in (self._blocks or {}).values():
            if block.keys() != {"text"}:
                fields = {field: fix_surrogates("".join(pieces)) for field, pieces in block.items()}
                signed.append((position, Thought(self._maker_of_blocks(), **fields)))
        return signed

    def _ordered_parts(self, reasoning: str) -> tuple[Part, ...]:
        placed: list[tuple[_Position, Part]] = [*self._signed_blocks()]
        parts: list[Part] = []
        if self._calls or self.keeps_all_reasoning:
            parts += self._leading_thoughts(reasoning)
        if calls := self._calls:
            for draft in calls.made():
                call = self._for_caller(calls.finish(draft, self._turn))
                position = draft.position or self._position()
                if draft.signature:
                    placed.append((position, Thought(self._maker, "", draft.signature, "", call.id)))
                placed.append((position, call))
        pieces, taken = self._tags.text, 0
        for (before, _), part in sorted(placed, key=lambda each: each[0][1]):
            parts += "".join(pieces[taken:before]), part
            taken = max(taken, before)
        return tuple([part for part in (*parts, "".join(pieces[taken:])) if part != ""])

    def _position(self) -> _Position:
        return len(self._tags.text), self.progress

    def _added_to(self, calls: ToolCalls, draft: Draft) -> None:
        if not (draft.name or draft.fragments):
            return
        if opens := draft.position is None:
            self._show_held_arguments(calls)
            draft.position = self._position()
        if self.shows_tool_deltas:
            self._show(calls, draft, "" if draft.is_empty else draft.take_unshown(), opens)

    def _show_held_arguments(self, calls: ToolCalls) -> None:
        """Shows each `{}` that proved to be no placeholder, since the next call or the end has come."""
        for draft in calls.drafts if self.shows_tool_deltas else ():
            if draft.position and draft.is_empty:
                self._show(calls, draft, draft.take_unshown(), False)

    def _show(self, calls: ToolCalls, draft: Draft, arguments: str, opens: bool) -> None:
        if (opens or arguments) and self._streams_arguments(draft.name):
            call_id = calls.id_of(draft, self._turn)
            thoughts = self._thoughts_before(draft, call_id) if opens else ()
            self._out.append(
                ToolCallDelta(
                    draft.place,
                    call_id,
                    fix_surrogates(draft.name),
                    self._with_whole_pairs(arguments),
                    thoughts,
                )
            )

    def _thoughts_before(self, draft: Draft, call_id: str) -> tuple[Thought, ...]:
        leading = () if draft.place else self._leading_thoughts("".join(self._tags.reasoning))
        signed = [thought for _, thought in self._signed_blocks()[self._thoughts_shown :]]
        self._thoughts_shown += len(signed)
        own = [Thought(self._maker, "", draft.signature, "", call_id)] if draft.signature else []
        return (*leading, *signed, *own)

    def _usage_so_far(self) -> Usage | None:
        uncounted = self.progress - self._progress_at_usage
        if self._usage is None or not uncounted:
            return self._usage
        output = self._usage.output_tokens + uncounted // _CHARACTERS_PER_TOKEN + 1
        return structs.replace(self._usage, output_tokens=output, estimated=True)

    def _with_whole_pairs(self, text: str) -> str:
        if not text:
            return text
        text, self._half_pair = self._half_pair + text, ""
        if "\ud800" <= text[-1] <= "\udbff":
            text, self._half_pair = text[:-1], text[-1]
        return fix_surrogates(text)


def _as_text(arguments: Any) -> str:
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
