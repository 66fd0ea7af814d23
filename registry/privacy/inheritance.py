"""How protection passes from one call to the next: by its messages, and past a block that was lost."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType

from registry.core.context import ExecutionContext
from registry.core.errors import RegistryError
from registry.core.messages import marks_of
from registry.core.protection import CarriedProtection, CarriedRule
from registry.core.reply import Reply
from registry.models.snapshot import Snapshot
from registry.privacy.rule import Protection, is_stricter, merged

MESSAGES = "its messages"
TOOLS_CALLER = "the call whose tool makes it"
_LOST_BLOCK = "a block that it may have lost"
LOST_BLOCK_FIXES = (
    "Pass the block's context to the call, or pass ExecutionContext(local_only=False) if it belongs to none"
)
_FIXES = {
    MESSAGES: "To send their text on purpose, put it in new messages",
    _LOST_BLOCK: f"Threads, background tasks and generators lose `use_context`. {LOST_BLOCK_FIXES}",
}


def inherited_protection(inherited: Iterable[tuple[str, CarriedRule]]) -> Protection:
    return merged(
        Protection(
            f"the request is local-only by {source}" if rule.local_only else "",
            rule.identifiers,
            source,
            fix=_FIXES.get(source, "") if rule.local_only else "",
        )
        for source, rule in inherited
    )


def after_lost_blocks(
    snapshot: Snapshot,
    context: ExecutionContext,
    blocks: Iterable[ExecutionContext],
    of_tier: Callable[[ExecutionContext], Protection],
) -> ExecutionContext:
    """The context, bound by the rules that it would have in these blocks.

    It gets no block's identifiers, which may be another caller's. It stays local instead.
    """
    top, rules = snapshot.settings, []
    for block in blocks:
        found = inherited_protection(block.inherited)
        # A call that names its own tier or model would leave the block's.
        for outer in replace(context, outer=()).within(block).outer:
            with suppress(RegistryError):  # The block names no tier that this container has.
                found |= of_tier(outer)
        is_local = block.local_only or block.identifiers or (found.local_only and not top.local_only)
        identifiers = found.identifiers if is_stricter(found.identifiers, top.identifiers or "off") else "off"
        if (rule := CarriedRule(bool(is_local), identifiers)) != CarriedRule():
            rules.append(rule)
    return _with_rules(context, _LOST_BLOCK, rules) if rules else context


def is_local_by_lost_block(context: ExecutionContext) -> bool:
    return any(source == _LOST_BLOCK and rule.local_only for source, rule in context.inherited)


def inheriting(
    context: ExecutionContext, marks: Iterable[CarriedProtection], source: str, named: str | None = None
) -> ExecutionContext:
    """The context, bound also by these marks. `named` is the tier or model that the caller asked for."""
    for mark in dict.fromkeys(marks):
        rules = [rule for rule in mark.rules if named is None or rule.tier in (None, named)]
        context = _with_rules(context, source, rules)
        context.identifiers = tuple(dict.fromkeys((*context.identifiers, *mark.identifiers)))
    return context


def tools_caller(context: ExecutionContext, reply: Reply[Any]) -> ExecutionContext:
    """A call's context as it binds the tools that its reply asks for."""
    return inheriting(context, marks_of(reply.messages[-1:]), TOOLS_CALLER)


def context_mark(context: ExecutionContext) -> CarriedProtection | UnsetType:
    """The mark for a call that has given no reply, and so has met no tier's rules."""
    return _mark(context, _rules_of(context, is_masked=bool(context.identifiers)))


def to_carry(
    snapshot: Snapshot, context: ExecutionContext, met: Protection, named: str
) -> CarriedProtection | UnsetType:
    """The mark for a call's messages. It leaves out the top level's rules, which bind each call anyway."""
    rules = _rules_of(context, is_masked=bool(context.identifiers) and met.identifiers != "off")
    top = snapshot.settings
    known = inherited_protection(("", rule) for rule in rules) | Protection("", top.identifiers or "off")
    of_tier = CarriedRule(
        bool(met.local_only) and not (known.local_only or top.local_only),
        met.identifiers if is_stricter(met.identifiers, known.identifiers) else "off",
        named,
    )
    if of_tier.local_only or of_tier.identifiers != "off":
        rules.append(of_tier)
    return _mark(context, rules)


def _rules_of(context: ExecutionContext, is_masked: bool) -> list[CarriedRule]:
    rules = [rule for _, rule in context.inherited]
    if context.local_only or is_masked:
        rules.append(CarriedRule(bool(context.local_only), "mask" if is_masked else "off"))
    return rules


def _mark(context: ExecutionContext, rules: list[CarriedRule]) -> CarriedProtection | UnsetType:
    if not (rules or context.identifiers):
        return UNSET
    return CarriedProtection(1, tuple(dict.fromkeys(rules)), tuple(context.identifiers))


def _with_rules(context: ExecutionContext, source: str, rules: Iterable[CarriedRule]) -> ExecutionContext:
    inherited = (*context.inherited, *((source, rule) for rule in rules))
    return replace(context, inherited=tuple(dict.fromkeys(inherited)))
