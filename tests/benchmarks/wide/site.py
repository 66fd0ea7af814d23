"""One configuration before the stub, with each way to use it and the clock that times that way."""

import asyncio
import json
import time
from contextlib import ExitStack
from functools import cached_property

import httpx

from registry import create_container
from tests.benchmarks import processes
from tests.benchmarks.environments import gateway_command, program
from tests.benchmarks.processes import check

SPAN_SECONDS = 0.3


def cpu_a_run(run, clock=time.process_time, span=SPAN_SECONDS):
    """The mean over at least `span` seconds of CPU, after a run to warm up unless one takes seconds."""
    start = clock()
    run()
    if (spent := clock() - start) > 1:
        return spent
    start, runs, batch = clock(), 0, 1
    while True:
        for _ in range(batch):
            run()
        runs += batch
        if (spent := clock() - start) >= span:
            return spent / runs
        batch = runs


class Site(ExitStack):
    def __init__(self, bench):
        super().__init__()
        self.bench = bench
        self._command_cpu = 0

    def open(self, route, advisors=(), **settings):
        self.upstream = self.bench.stub.add(route)
        self.config = self.bench.configure([self.upstream], **settings)
        self.container = create_container(self.config, advisors=advisors)
        self.client = self.enter_context(self.container.client())
        self.async_client = self.container.async_client()
        self._runner = self.enter_context(asyncio.Runner())

    def time(self, way, run):
        if way == "command":
            return cpu_a_run(run, lambda: self._command_cpu)
        if way == "gateway":
            process, _ = self._gateway
            return cpu_a_run(run, lambda: processes.cpu_seconds(process.pid))
        loop = self._runner.get_loop()
        return cpu_a_run((lambda: loop.run_until_complete(run())) if way == "async" else run, self._own_cpu)

    def command(self, *arguments):
        command = [program("modelreg", "modelreg"), "--config", self.config, *arguments]
        figures, printed = processes.run_timed(command, self.bench.folder())
        self._command_cpu += figures["cpu"]
        return printed

    def post(self, path, content, may_fail=False):
        response = self._gateway[1].post(path, content=content)
        check(may_fail or response.is_success, response.content[:300].decode(errors="replace"))
        return response

    def last_request(self):
        return json.loads(self.bench.stub.take(self.upstream)[1])

    def _own_cpu(self):
        self.container.flush()
        return time.process_time()

    @cached_property
    def _gateway(self):
        command = gateway_command(self.config)
        process, url = self.enter_context(processes.serving(command, self.bench.folder()))
        headers = {"content-type": "application/json"}
        client = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        return process, self.enter_context(client)
