"""One blocking face over the sync client and over the async one."""

import asyncio
from contextlib import contextmanager


class SyncFace:
    mode = "sync"

    def __init__(self, container):
        self.container = container

    def __getattr__(self, name):
        return getattr(self.container.client(), name)


class AsyncFace:
    mode = "async"

    def __init__(self, container):
        self.container = container
        self._runner = asyncio.Runner()

    def __getattr__(self, name):
        method = getattr(self.container.async_client(), name)
        return lambda *args, **options: self.run(method(*args, **options))

    def run(self, awaitable):
        return self._runner.get_loop().run_until_complete(awaitable)

    @contextmanager
    def stream(self, *args, **options):
        stream = self.run(self.container.async_client().stream(*args, **options).__aenter__())
        try:
            yield _BlockingStream(stream, self.run)
        finally:
            self.run(stream.__aexit__(None, None, None))

    def close(self):
        self.run(self.container.async_client().aclose())
        self._runner.close()
        self._runner = asyncio.Runner()


class _BlockingStream:
    def __init__(self, stream, run):
        self._stream = stream
        self._run = run

    def __getattr__(self, name):
        return getattr(self._stream, name)

    def __iter__(self):
        return self._items(aiter(self._stream))

    def events(self, **options):
        return self._items(self._stream.events(**options))

    def partials(self):
        return self._items(self._stream.partials())

    def _items(self, iterator):
        while (item := self._run(anext(iterator, None))) is not None:
            yield item
