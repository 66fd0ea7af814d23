"""What a policy keeps, saves and risks, measured on the rows that it did not train on."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from rich.console import RenderableType

from registry.cli import terminal
from registry.cli.figures import counted
from registry.cli.tune.outcomes import Outcomes
from registry.routing.curve import apgr, curve
from registry.routing.policy import Kind
from registry.routing.tuning import FORGIVEN_ROWS, Tuning


class Figures(Struct, frozen=True, kw_only=True):
    """Shares run from 0 to 1, and are of the held-out rows."""

    kind: Kind
    weak_model: str | None
    strong_model: str | None
    uses_confidence: bool
    trained_on: int
    held_out: int
    repeated: int
    model_labelled: int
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
    )


def _saving(tuning: Tuning) -> float | None:
    """A cascade pays the weak model for every prompt."""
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
        "",
        terminal.styled(bound),
        *(terminal.styled((remark, "yellow")) for remark in _remarks(found)),
        "",
        terminal.styled(f"Wrote {target}, and its curve to {picture}. To use it, add to the configuration:"),
        terminal.styled((f"  {setting}", "bold")),
    ]


def _saving_in_words(found: Figures) -> str:
    if found.saving is None:
        return f"{found.kept:.1%} of the calls to layer 2"
    if found.saving < 0:
        return f"none: it costs {-found.saving:.1%} more than sending all to layer 2"
    return f"{found.saving:.1%} of the cost of sending all to layer 2"


def _remarks(found: Figures) -> Iterator[str]:
    if found.model_labelled:
        yield f"{counted(found.model_labelled, 'row')} had model-labelled grades, and the bound trusts them."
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
