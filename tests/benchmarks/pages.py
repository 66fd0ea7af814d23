"""Markdown tables, and their places in a page."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from tests.benchmarks.processes import ROOT

PERFORMANCE = ROOT / "docs" / "performance.md"


def table(heads, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in (heads, ["---"] * len(heads), *lines))


def number(value):
    """To three digits, or to the unit above 100."""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}"


def machine():
    processor = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[1]
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{processor}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def section_writer(page, name):
    """Checks for the markers now, so that a long run is not lost for want of them."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    section = re.compile(f"{opening}.*?{closing}", re.DOTALL)
    if not (page.exists() and section.search(page.read_text("utf-8"))):
        raise SystemExit(f"{page} needs the lines {opening} and {closing}.")

    def write(text):
        filled = section.sub(lambda _: f"{opening}\n{text}\n{closing}", page.read_text("utf-8"))
        page.write_text(filled, "utf-8")

    return write
