"""Child processes, for library calls that keep the interpreter's lock so long that a thread would not do."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from subprocess import PIPE, Popen
from threading import Lock, Semaphore
from typing import Any, TypeVar

from registry.core.forking import building, reset_after_fork

T = TypeVar("T")

# Not `multiprocessing`, which runs the application's main module again, and is closed to daemon workers.
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Processes:
    """Starts each process when it is first needed, and keeps it for later calls."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._all: set[Any] = set()
        self.after_fork()
        reset_after_fork(self)
        atexit.register(self.close)

    def after_fork(self) -> None:
        for process in self._all:
            process.stdin.raw.close()  # Unflushed, and without the buffer's lock.
            process.returncode = 0
        self._all, self._idle, self._room = set(), list[Any](), Semaphore(self._most)
        self._next_in_line = Lock()

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Blocks until the result is there. All that goes either way is pickled."""
        if not os.path.basename(sys.executable or "").lower().startswith(("python", "pypy")):  # noqa: PTH119
            return function(*args)  # A frozen or embedded application has no interpreter to start.
        with self._turn():
            process = self._take()
            try:
                pickle.dump((function, args), process.stdin)
                process.stdin.flush()
                result, error = pickle.load(process.stdout)
            except BaseException as failure:
                self._end(process)  # Its late answer must never be taken for the next call's.
                if isinstance(failure, EOFError | OSError | pickle.UnpicklingError):
                    raise ChildProcessError(f"a child process ended with {process.returncode}") from None
                raise
            self._idle.append(process)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        for process in list(self._all):
            self._end(process)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A semaphore alone would let the caller that has just had a turn overtake one that waits."""
        with self._next_in_line:
            (room := self._room).acquire()
        try:
            yield
        finally:
            room.release()

    def _take(self) -> Any:
        with building:
            while self._idle:
                if (process := self._idle.pop()).poll() is None:
                    return process
                self._end(process)
            # In a session of its own, so that Ctrl-C lets the calls in flight finish.
            command = [sys.executable, "-c", _MAIN, *map(str, sys.path)]
            self._all.add(process := Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True))
            return process

    def _end(self, process: Any) -> None:
        self._all.discard(process)
        with suppress(OSError), process:
            process.kill()


def serve() -> None:
    """A child's main loop. It ends when its parent does."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A library may print.
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump((function(*args), None), answers)
            except Exception as error:
                pickle.dump((None, error), answers)
            answers.flush()
