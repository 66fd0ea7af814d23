"""Draws some rows as bars. The card has a background of its own, so it reads the same on any page."""

from html import escape
from statistics import median

from tests.benchmarks.pages import number
from tests.benchmarks.peers.report import samples
from tests.benchmarks.peers.rows import OURS

PANELS = {
    "async": "A call, async",
    "sync": "A call, sync",
    "packets": "A streamed chunk",
    "failover": "A call with one failover",
    "cold": "Import and first call",
    "gateway": "A gateway request",
}
_WIDTH, _COLUMN, _PANEL, _BAR = 780, 372, 150, 168
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #57606a }
.card { fill: #fff; stroke: #d0d7de } rect.peer { fill: #b6bfc9 }
.title { font-weight: 600; fill: #1f2328; font-size: 14px } .ours { fill: #0b7a6b; font-weight: 600 }
@media (prefers-color-scheme: dark) {
  text { fill: #9da7b3 } .card { fill: #0d1117; stroke: #30363d } rect.peer { fill: #46505c }
  .title { fill: #e6edf3 } .ours { fill: #3fd0b8 }
}"""


def draw(rows):
    panels = []
    for n, (name, title) in enumerate(PANELS.items()):
        x, y = 24 + n % 2 * _COLUMN, 68 + n // 2 * _PANEL
        panels.append(f'<g transform="translate({x} {y})">{_panel(title, rows[name])}</g>')
    height = 52 + (len(PANELS) + 1) // 2 * _PANEL
    heading = "CPU time beside the peers. Shorter is better; each panel has its own scale."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}">',
            f"<title>{heading}</title><style>{_STYLE}</style>",
            f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="10"/>',
            f'<text x="24" y="32">{heading}</text>',
            *panels,
            "</svg>\n",
        ]
    )


def _panel(title, row):
    line = row.lines[0]
    medians = {name: median(values) for name, values in samples(row, line).items()}
    peers = sorted((value, name) for name, value in medians.items() if not name.startswith("bare"))
    parts = [f'<text class="title">{title}</text>']
    for n, (value, name) in enumerate(peers):
        y, length = 24 + n * 22, max(_BAR * value / peers[-1][0], 1)
        kind = "ours" if name == OURS else "peer"
        parts += [
            f'<text class="{kind}" y="{y}">{escape(name)}</text>',
            f'<rect class="{kind}" x="92" y="{y - 11}" width="{length:.1f}" height="13" rx="2"/>',
            f'<text class="{kind}" x="{99 + length:.1f}" y="{y}">{number(value)} {line.unit}</text>',
        ]
    return "".join(parts)
