"""Blocks of code with a context: `use_context`, and those that modelreg opens around tools and steps."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

from registry.core.context import ExecutionContext, check_context
from registry.core.errors import require_type
from registry.core.lost_blocks import LostBlocks

T = TypeVar("T")
AsyncMethod = TypeVar("AsyncMethod", bound=Callable[..., Awaitable[Any]])

_block: ContextVar[Callable[[], ExecutionContext] | None] = ContextVar("modelreg_context", default=None)
"""Gives the context of the innermost block."""
tool_callers: list[Callable[[], Iterable[ExecutionContext]]] = []
"""For each framework in use: gives the contexts of the calls whose tools this code runs in."""


class _OpenBlock:
    """A block of `use_context`. A call that is in it and in no block inside it has lost nothing."""

    def __init__(self, context: ExecutionContext) -> None:
        self.context = context
        self.thread = threading.get_ident()
        self.may_hide_a_lost_block = False

    def __call__(self) -> ExecutionContext:
        is_unsaid = self.context.local_only is None and not self.may_hide_a_lost_block
        return replace(self.context, local_only=False) if is_unsaid else self.context


@contextmanager
def use_context(context: ExecutionContext) -> Iterator[ExecutionContext]:
    """The context of each call inside that passes none. One that passes its own can't loosen this one."""
    require_type("use_context's argument", context, ExecutionContext, "an ExecutionContext")
    check_context(context)
    protects, outer = context.local_only or context.identifiers or context.allowance, _block.get()
    if isinstance(outer, _OpenBlock):
        # As under a web middleware's block: work that loses this one still sees that one.
        in_async_code = sys.get_asyncgen_hooks().firstiter is not None  # A running event loop sets them.
        outer.may_hide_a_lost_block |= bool(
            protects and (outer.thread != threading.get_ident() or in_async_code)
        )
        block = _OpenBlock(context.in_block(outer.context))
    else:
        block = _OpenBlock(context.in_block(current_context()))
    with LostBlocks.protecting() if protects else LostBlocks.watching(block.context), applied(block):
        yield block.context


@contextmanager
def applied(block: Callable[[], ExecutionContext]) -> Iterator[None]:
    """A block of modelreg's own. It takes the place of the one around it, and is never counted as lost."""
    token = _block.set(block)
    try:
        yield
    finally:
        # FastAPI ends a plain `def` dependency in another copy of the context, which never had the block.
        with suppress(ValueError):
            _block.reset(token)


def kept(context: ExecutionContext) -> AbstractContextManager[None]:
    """Brings back the block that some work began in. The one that it now runs in binds it too."""
    return applied(partial(context.in_block, current_context()))


in_a_block = _block.get
"""Gives something true inside any block."""


def current_context() -> ExecutionContext | None:
    """The context of the block that this code runs in."""
    context = block() if (block := _block.get()) else None
    for find in tool_callers:
        for caller in find():
            context = inside(caller, context)
    return context


def read_context(context: ExecutionContext | None) -> ExecutionContext:
    """The context that a call runs under: checked, and bound by its block."""
    block = current_context() if tool_callers or _block.get() else None
    if context is None:
        return block or ExecutionContext()
    check_context(context)
    return context.in_block(block) if block else context


def inside(call: ExecutionContext, around: ExecutionContext | None) -> ExecutionContext:
    """The block for the calls that a call's tools, advisors and `accept` make. `around` is its own block."""
    bound = (around or ExecutionContext()).within(call)
    bound.user_id = bound.user_id if call.user_id is None else call.user_id
    bound.request_id = around.request_id if around else None
    return bound


def keeps_context(method: AsyncMethod) -> AsyncMethod:
    """Runs an async method in the block where it was called, even if a later `gather` awaits it."""
    return cast(AsyncMethod, update_wrapper(_KeepingMethod(method), method))


async def awaited_under(context: ExecutionContext, start: Callable[[], Awaitable[T]]) -> T:
    with kept(context):
        return await start()


class _KeepingMethod(partial[Any]):
    """A `partial`, so that `inspect` and mocks still take it for a coroutine function."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (block := _block.get()) is None:
            return self.func(*args, **kwargs)
        return awaited_under(block(), partial(self.func, *args, **kwargs))
