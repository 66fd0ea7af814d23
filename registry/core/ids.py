"""IDs for requests and reservations. They must be unique but not secret, so they need no system call."""

from random import Random

from registry.core.forking import reset_after_fork


class _Source(Random):
    """Apart from the `random` module's, which an application may seed."""

    def after_fork(self) -> None:
        self.seed()


_source = _Source()
reset_after_fork(_source)


def new_id() -> str:
    return _source.getrandbits(128).to_bytes(16).hex()


def random_share() -> float:
    """From 0 up to 1."""
    return _source.random()
