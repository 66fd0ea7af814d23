"""Measures modelreg beside its peers, against one loopback stub."""

import argparse
import pstats
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import aiohttp

from tests.benchmarks import pages
from tests.benchmarks.environments import HOME
from tests.benchmarks.peers import chart, report
from tests.benchmarks.peers.rows import NAMES, OURS, ROWS
from tests.benchmarks.processes import SCRIPTS, Bench, CouldNotRun

ROUND_SECONDS = 0.6


def read_arguments():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.peers", description=__doc__)
    subjects = [*NAMES, "python"]
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    parser.add_argument("--subjects", nargs="+", choices=subjects, default=subjects, help="who runs them")
    parser.add_argument("--rounds", type=int, help="default: 5")
    parser.add_argument("--quick", action="store_true", help="two short rounds")
    parser.add_argument("--profile", action="store_true", help="run modelreg alone, under cProfile")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    arguments = parser.parse_args()
    arguments.rounds = max(arguments.rounds or (2 if arguments.quick else 5), 1)
    partial = set(arguments.only) != set(ROWS) or set(arguments.subjects) != set(subjects)
    if arguments.write and (partial or arguments.profile):
        parser.error("--write needs a whole run")
    return arguments


def run(bench, row, subjects, rounds, seconds):
    @contextmanager
    def turn_of(name):
        try:
            yield
        except (CouldNotRun, OSError, aiohttp.ClientError) as error:
            print(f"{name} could not run: {getattr(error, 'output', error)}", file=sys.stderr)
            row.results[name] = str(error)
            ready.pop(name, None)

    ready = {}
    with ExitStack() as started:
        for name, entrant in row.entrants.items():
            if entrant.subject in subjects:
                with turn_of(name):
                    row.results[name] = []
                    ready[name] = started.enter_context(entrant.start(bench, ()))
                    ready[name](seconds / 2)
        for number in range(rounds):
            for name in list(ready)[:: -1 if number % 2 else 1]:
                with turn_of(name):
                    row.results[name].append(ready[name](seconds))


def profile(bench, name):
    path = HOME / f"{name}.prof"
    with ROWS[name].entrants[OURS].start(bench, (SCRIPTS / "profiled.py", path)) as measure:
        measure(5)
    pstats.Stats(str(path)).strip_dirs().sort_stats("tottime").print_stats(45)


def main():
    arguments = read_arguments()
    write = arguments.write and pages.section_writer(pages.PERFORMANCE, "peers")
    seconds = ROUND_SECONDS / (2 if arguments.quick else 1)
    with closing(Bench()) as bench:
        for name in arguments.only:
            start = time.monotonic()
            if arguments.profile:
                profile(bench, name)
            else:
                run(bench, ROWS[name], arguments.subjects, arguments.rounds, seconds * ROWS[name].effort)
            print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    if arguments.profile:
        return
    rows = [ROWS[name] for name in arguments.only]
    print(text := report.markdown(rows, arguments.rounds))
    if any(isinstance(row.results.get(OURS), str) for row in rows):
        sys.exit("modelreg failed a row.")
    if write:
        write(text)
        image = pages.PERFORMANCE.parent / "images" / "performance.svg"
        image.parent.mkdir(exist_ok=True)
        image.write_text(chart.draw(ROWS), "utf-8")


if __name__ == "__main__":
    main()
