"""Keeps `use_context`'s rules for a call that is made inside the block, and awaited after it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

from registry.core.context import ExecutionContext, context_in_use, use_context

T = TypeVar("T")
AsyncMethod = TypeVar("AsyncMethod", bound=Callable[..., Awaitable[Any]])


def keeps_context(method: AsyncMethod) -> AsyncMethod:
    """For an async method. Python runs none of its body until it is awaited, as by a later `gather`."""
    return cast(AsyncMethod, update_wrapper(_KeepingMethod(method), method))


async def awaited_under(context: ExecutionContext, start: Callable[[], Awaitable[T]]) -> T:
    with use_context(context):
        return await start()


class _KeepingMethod(partial[Any]):
    """A `partial`, so that `inspect` and mocks still take it for a coroutine function."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (context := context_in_use.get()) is None:
            return self.func(*args, **kwargs)
        return awaited_under(context, partial(self.func, *args, **kwargs))
