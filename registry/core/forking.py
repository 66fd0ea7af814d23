"""A forked child inherits locks that may be held, threads that are gone and sockets that are shared."""

import os
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    """A part that must start afresh in a forked child."""

    def after_fork(self) -> None: ...


_members: WeakSet[ForkAware] = WeakSet()


def reset_after_fork(member: ForkAware) -> None:
    _members.add(member)


def _reset_members() -> None:
    for member in list(_members):
        member.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_members)
