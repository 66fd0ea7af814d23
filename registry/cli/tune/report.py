"""What a policy keeps, saves and risks, measured on the rows that it did not train on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from rich.console import RenderableType

from registry.cli import terminal
from registry.cli.figures import counted
from registry.cli.tune.outcomes import Outcomes
from registry.routing.curve import apgr, curve
from registry.routing.policy import Kind
from registry.routing.tuning import FORGIVEN_ROWS, LabelHarm, Tuning

AXIS_TITLE = "Share kept on layer 1"
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 616, 64, 344
_MOST_POINTS = 200
_MOST_LABELS = 12
_STEPS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_BLUE, _RED, _GREY = "#0b62d6", "#c4320a", "#667085"


class Figures(Struct, frozen=True, kw_only=True):
    """What `tune` reports. Shares run from 0 to 1, and are of the held-out rows."""

    kind: Kind
    weak_model: str | None
    strong_model: str | None
    uses_confidence: bool
    trained_on: int
    held_out: int
    repeated: int
    model_labelled: int
    unsure: int
    threshold: float
    max_harm: float
    kept: float
    harmed: float
    allowed_harmed_rows: int
    accuracy: float
    weak_accuracy: float
    strong_accuracy: float
    saving: float | None
    """Of the cost of sending all to the strong model. `None` where a cost is unknown, or that one is 0."""
    apgr: float | None
    labels: Sequence[LabelHarm]


def figures(tuning: Tuning, outcomes: Outcomes) -> Figures:
    policy, points = tuning.policy, curve(tuning.held_out)
    chosen = points[tuning.kept]
    return Figures(
        kind=policy.kind,
        weak_model=policy.weak_model,
        strong_model=policy.strong_model,
        uses_confidence=policy.uses_confidence,
        trained_on=tuning.trained_on,
        held_out=len(tuning.held_out),
        repeated=len(outcomes.rows) - tuning.trained_on - len(tuning.held_out),
        model_labelled=outcomes.model_labelled,
        unsure=outcomes.unsure,
        threshold=policy.threshold,
        max_harm=tuning.max_harm,
        kept=chosen.kept,
        harmed=chosen.harmed,
        allowed_harmed_rows=tuning.allowed,
        accuracy=chosen.right,
        weak_accuracy=points[-1].right,
        strong_accuracy=points[0].right,
        saving=_saving(tuning),
        apgr=apgr(points),
        labels=tuning.labels,
    )


def _saving(tuning: Tuning) -> float | None:
    """The share of the strong model's cost that is saved. A cascade pays the weak one for every prompt."""
    rows, kept = [row for _, row in tuning.held_out], tuning.kept
    asked = rows if tuning.policy.kind == "cascade" else rows[:kept]
    before = [row.strong_cost for row in rows]
    after = [*(row.weak_cost for row in asked), *before[kept:]]
    if None in before or None in after or not any(before):
        return None
    return 1 - sum(filter(None, after)) / sum(filter(None, before))


def in_words(found: Figures, target: Path, picture: Path) -> list[RenderableType]:
    reads = "answer and confidence" if found.uses_confidence else "answer"
    what = "a router" if found.kind == "router" else f"a cascade that reads layer 1's {reads}"
    setting = (
        f"routing: {{policy: {target}}}"
        if found.kind == "router"
        else f"layer1: {{escalate: {{to: layer2, policy: {target}}}}}"
    )
    accuracy = (
        f"{found.accuracy:.1%}, against {found.weak_accuracy:.1%} for layer 1 alone "
        f"and {found.strong_accuracy:.1%} for layer 2 alone"
    )
    ranking = [("Ranking", f"APGR {found.apgr:.2f}, where 0.50 is random")] if found.apgr is not None else []
    rows = [
        ("Kept", f"{found.kept:.1%} of prompts stay on layer 1"),
        ("Saving", _saving_in_words(found)),
        ("Harm", f"{found.harmed:.1%} stay, wrong, where layer 2 was right"),
        ("Accuracy", accuracy),
        *ranking,
    ]
    opening = f"Trained {what} on {counted(found.trained_on, 'prompt')}. On {found.held_out:,} others:"
    bound = (
        f"With 95% confidence, at most {found.max_harm * 100:g}% of prompts will be harmed in that way.\n"
        "This bound holds for prompts like those given, and for these two models."
    )
    return [
        *terminal.section(opening, terminal.pairs(rows))[1:],
        *_labels_table(found.labels),
        "",
        terminal.styled(bound),
        *(terminal.styled((remark, "yellow")) for remark in _remarks(found)),
        "",
        terminal.styled(f"Wrote {target}, and its curve to {picture}. To use it, add to the configuration:"),
        terminal.styled((f"  {setting}", "bold")),
    ]


def _labels_table(labels: Sequence[LabelHarm]) -> list[RenderableType]:
    rows = [
        (each.label[:40], f"{each.rows:,}", f"{each.kept:.1%}", f"{each.harmed:.1%}")
        for each in labels[:_MOST_LABELS]
    ]
    worst = f"; the worst {_MOST_LABELS} of {len(labels):,}" if len(labels) > _MOST_LABELS else ""
    table = terminal.table(("Label", ">Rows", ">Kept", ">Harm"), rows)
    return terminal.section(f"By recurring label, over all prompts{worst}", table) if rows else []


def _saving_in_words(found: Figures) -> str:
    if found.saving is None:
        return f"{found.kept:.1%} of the calls to layer 2"
    if found.saving < 0:
        return f"none: it costs {-found.saving:.1%} more than sending all to layer 2"
    return f"{found.saving:.1%} of the cost of sending all to layer 2"


def _remarks(found: Figures) -> Iterator[str]:
    if found.model_labelled:
        yield f"{counted(found.model_labelled, 'row')} had model-labelled grades, and the bound trusts them."
    if found.unsure:
        yield (
            f"{counted(found.unsure, 'row')} had an unsure grade, or no whole answer from layer 2, "
            "and the bound takes the worse case."
        )
    if over := [each.label[:40] for each in found.labels[:_MOST_LABELS] if each.lowered_threshold]:
        yield f"Fewer prompts stay, since the harm would be clearly over the bound for: {', '.join(over)}."
    if found.repeated:
        yield f"Left out {counted(found.repeated, 'row')} that repeated a prompt."
    if not found.kept:
        yield "No prompt can stay on layer 1 under this bound. Add rows, or raise --max-harm."
    if found.allowed_harmed_rows < FORGIVEN_ROWS:
        yield (
            f"The test allows {counted(found.allowed_harmed_rows, 'harmed prompt')} among so few, "
            "so one odd row can decide how many stay. More rows give a steadier result."
        )
    if not (found.weak_model and found.strong_model):
        yield "The rows do not name both models, so nothing will refuse this policy for others."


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
