"""`modelreg tune`"""

from __future__ import annotations

from pathlib import Path

import click
from msgspec import structs

from registry.cli import terminal
from registry.cli.batch.output_lock import USE_ANOTHER_FILE, beside
from registry.cli.tune.chart import chart
from registry.cli.tune.outcomes import read_outcomes
from registry.cli.tune.report import figures, in_words
from registry.core.errors import InvalidRequestError
from registry.routing.policy import Kind
from registry.routing.tuning import tune


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if str(text).endswith("%") else float(text)
    except ValueError:
        share = 0
    if not 1e-6 <= share < 1:
        raise ValueError("it is a share above 0 and below 1, such as 0.05 or 5%.")
    return share


@click.command("tune")
@click.argument("source", metavar="OUTCOMES", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    "target",
    metavar="POLICY",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSON file for the policy. Its curve goes beside it, as an SVG.",
)
@click.option(
    "--max-harm",
    type=_share,
    default="0.05",
    metavar="SHARE",
    help="The share of prompts that may stay on layer 1, wrong, where layer 2 is right. Default: 0.05.",
)
@click.option("--cascade", is_flag=True, help="Judge layer 1's answer and confidence, not only the prompt.")
@terminal.json_option
def command(source: Path, target: Path, max_harm: float, cascade: bool, as_json: bool) -> None:
    """Learn which prompts layer 1 can take, from the outcomes of `modelreg compare`.

    A row has `prompt`, `weak_ok` and `strong_ok`, and for a cascade `weak_answer` or `weak_confidence`.
    """
    kind: Kind = "cascade" if cascade else "router"
    picture = target.with_name(f"{target.name.removesuffix('.json')}.svg")
    _check_target(target)
    outcomes = read_outcomes(source, kind)
    tuning = tune(outcomes.rows, kind, max_harm)
    policy = structs.replace(
        tuning.policy, weak_model=outcomes.weak_model, strong_model=outcomes.strong_model
    )
    _replace(picture, chart(tuning).encode())
    _replace(target, policy.encoded())
    found = figures(tuning._replace(policy=policy), outcomes)
    if as_json:
        terminal.print_json(found)
    else:
        terminal.show(*in_words(found, target, picture))


def _check_target(target: Path) -> None:
    if not target.parent.is_dir():
        raise InvalidRequestError(f"The folder {target.parent} does not exist.")
    if target.is_file():
        with target.open("rb") as file:
            opening = file.read(2**16)
        if not opening or b'"modelreg_policy"' in opening:
            return
    if target.exists():
        raise InvalidRequestError(f"{target} holds something other than a policy. {USE_ANOTHER_FILE}")


def _replace(path: Path, content: bytes) -> None:
    """In one step, since a running service reloads its policy."""
    draft = beside(path := path.resolve(), "tmp")
    draft.write_bytes(content)
    draft.replace(path)
