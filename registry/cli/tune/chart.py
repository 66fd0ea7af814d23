"""Draws harm against the share of prompts that is kept on layer 1, as an SVG."""

from __future__ import annotations

from registry.routing.curve import curve
from registry.routing.tuning import Tuning

AXIS_TITLE = "Share kept on layer 1"
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 616, 64, 344
_MOST_POINTS = 200
_STEPS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_BLUE, _RED, _GREY = "#0b62d6", "#c4320a", "#667085"


def chart(tuning: Tuning) -> str:
    points = curve(tuning.held_out)
    chosen, everything = points[tuning.kept], points[-1]
    highest = max(everything.harmed, tuning.max_harm)
    step = next(step for step in _STEPS if 5 * step >= highest)

    def x(kept: float) -> float:
        return round(_LEFT + kept * (_RIGHT - _LEFT), 1)

    def y(harmed: float) -> float:
        return round(_BOTTOM - harmed / (5 * step) * (_BOTTOM - _TOP), 1)

    def line(start: float, end: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y(start)}L{_RIGHT} {y(end)}" {style}/>'

    drawn = sorted({*points[:: len(points) // _MOST_POINTS + 1], chosen, everything})
    path = " ".join(f"{x(point.kept)},{y(point.harmed)}" for point in drawn)
    title = f"{chosen.kept:.0%} of prompts stay on layer 1, and {chosen.harmed:.1%} are harmed"
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 400" '
        'font-family="sans-serif" font-size="12">',
        f"<title>{title}</title>",
        '<rect width="640" height="400" fill="white"/>',
        f'<text x="{_LEFT}" y="26" font-size="16" font-weight="bold">{title}</text>',
        _text(_LEFT, 46, f"Harm on {len(tuning.held_out):,} held-out prompts, as more are kept", "start"),
        *(line(n * step, n * step, 'stroke="#e4e7ec"') for n in range(6)),
        *(_text(_LEFT - 8, y(n * step) + 4, f"{n * step * 100:g}%", "end") for n in range(6)),
        *(_text(x(n / 5), _BOTTOM + 18, f"{n / 5:.0%}") for n in range(6)),
        _text(x(0.5), _BOTTOM + 40, AXIS_TITLE),
        line(0, everything.harmed, f'stroke="{_GREY}" stroke-dasharray="2 4"'),
        line(tuning.max_harm, tuning.max_harm, f'stroke="{_RED}" stroke-dasharray="6 4"'),
        f'<polyline points="{path}" fill="none" stroke="{_BLUE}" stroke-width="2"/>',
        f'<circle cx="{x(chosen.kept)}" cy="{y(chosen.harmed)}" r="5" fill="{_BLUE}"/>',
        _text(_LEFT + 8, _TOP + 16, "— this policy, ● at its threshold", "start", _BLUE),
        _text(_LEFT + 8, _TOP + 32, "··· keeping prompts at random", "start"),
        _text(_LEFT + 8, _TOP + 48, f"- - the bound, {tuning.max_harm * 100:g}%", "start", _RED),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = _GREY) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
