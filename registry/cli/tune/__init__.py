"""`modelreg tune`"""

from __future__ import annotations

from pathlib import Path

import click
from msgspec import structs

from registry.cli import terminal
from registry.cli.options import INPUT_FILE, json_option, output_option
from registry.cli.output_files import AS_USUAL, USE_ANOTHER_FILE, replacing, require_folder_of
from registry.cli.tune.outcomes import read_outcomes
from registry.cli.tune.report import AXIS_TITLE, chart, figures, in_words
from registry.core.errors import InvalidRequestError
from registry.routing.policy import Kind
from registry.routing.tuning import tune


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = 0
    if not 1e-6 <= share < 1:
        raise click.BadParameter("it is a share above 0 and below 1, such as 0.05 or 5%.")
    return share


@click.command("tune")
@click.argument("source", metavar="OUTCOMES", type=INPUT_FILE)
@output_option("POLICY", "The JSON file for the policy. Its curve goes beside it, as an SVG.")
@click.option(
    "--max-harm",
    type=_share,
    default="0.05",
    metavar="SHARE",
    help="The share of prompts that may stay on layer 1, wrong, where layer 2 is right. Default: 0.05.",
)
@click.option("--cascade", is_flag=True, help="Judge layer 1's answer and confidence, not only the prompt.")
@json_option
def command(source: Path, target: Path, max_harm: float, cascade: bool, as_json: bool) -> None:
    """Learn which prompts layer 1 can take, from the outcomes of `modelreg compare`.

    OUTCOMES is JSONL, CSV or TSV. A row has `prompt`, `weak_ok` and `strong_ok`, and for --cascade
    `weak_answer` or `weak_confidence`. It may have `weak_model` and `strong_model`, which tie the policy
    to those models, and `weak_cost` and `strong_cost` in US dollars. With `expected` or `label`, harm is
    also checked for each label that recurs. One bad row refuses the file.

    The threshold keeps as many prompts on layer 1 as --max-harm allows, with 95% confidence. It is
    chosen on rows that the policy did not learn from. No model is called.

    \b
      modelreg tune outcomes.jsonl --max-harm 5% -o routing.json
    """
    kind: Kind = "cascade" if cascade else "router"
    picture = target.parent / f"{target.name.removesuffix('.json')}.svg"
    require_folder_of(target)
    _require_replaceable(target, "a policy", '"modelreg_policy"')
    _require_replaceable(picture, "a policy's curve", AXIS_TITLE)
    outcomes = read_outcomes(source, kind)
    tuning = tune(outcomes.rows, kind, max_harm)
    policy = structs.replace(
        tuning.policy, weak_model=outcomes.weak_model, strong_model=outcomes.strong_model
    )
    for path, content in ((picture, chart(tuning).encode()), (target, policy.encoded())):
        with replacing(path, AS_USUAL) as file:
            file.write(content)
    found = figures(tuning._replace(policy=policy), outcomes)
    if as_json:
        terminal.print_json(found)
    else:
        terminal.show(*in_words(found, target, picture))


def _require_replaceable(path: Path, what: str, mark: str) -> None:
    """Refuses to overwrite a file that is not ours, which would have `mark` near its start."""
    if path.is_file():
        with path.open("rb") as file:
            opening = file.read(2**16)
        if not opening or mark.encode() in opening:
            return
    if path.exists():
        raise InvalidRequestError(f"{path} holds something other than {what}. {USE_ANOTHER_FILE}")
