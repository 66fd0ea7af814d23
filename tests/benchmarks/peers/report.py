"""The table of ratios."""

from statistics import median

from tests.benchmarks import pages
from tests.benchmarks.environments import versions
from tests.benchmarks.peers.rows import OURS

_SCALES = {"µs": 1e6, "ms": 1e3, "MB": 1e-6}


def samples(row, line):
    """By entrant, in the line's unit, for those that ran."""
    return {
        name: [figures[line.figure] * _SCALES[line.unit] for figures in rounds]
        for name, rounds in row.results.items()
        if isinstance(rounds, list)
    }


def markdown(rows, rounds):
    heads = ["CPU time of", "modelreg", "the others, as multiples of modelreg's"]
    lines = [_cells(row, line) for row in rows for line in row.lines]
    packages = ", ".join(f"{name} {version}" for name, version in versions.items())
    return (
        f"{pages.table(heads, lines)}\n\n"
        f"Each figure is the median of {rounds} interleaved rounds, ± half their range. "
        f"Measured on {pages.machine()}, with {packages}."
    )


def _cells(row, line):
    measured = samples(row, line)
    if not (rounds := measured.pop(OURS, None)):
        return [line.title, "could not run" if OURS in row.results else "not run", ""]
    ours = median(rounds)
    ratios = sorted(((median(values) / ours, name) for name, values in measured.items()), reverse=True)
    others = [f"{name} {ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x" for ratio, name in ratios]
    others += [f"{name} could not run" for name, result in row.results.items() if isinstance(result, str)]
    spread = (max(rounds) - min(rounds)) / 2 / ours
    return [line.title, f"{pages.number(ours)} {line.unit} ±{spread:.0%}", ", ".join(others)]
