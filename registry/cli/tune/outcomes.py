"""Reads a file of outcomes. Leaving out a bad row could hide harm, so any bad row refuses the file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from registry.cli.batch.formats import naming_the_file, read_rows
from registry.cli.batch.rows import Row, RowReader, field_name, text_field
from registry.cli.figures import counted
from registry.core.errors import InvalidRequestError
from registry.routing.policy import Kind
from registry.routing.tuning import Outcome

_MAX_NAMED_ROWS = 20
_GRADES = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_NAMES = {field_name(name): name for name in (*Outcome.__struct_fields__, "model_labelled")}


class Outcomes(NamedTuple):
    """The rows of one file, and the two models that they are about, where they say."""

    rows: list[Outcome]
    weak_model: str | None
    strong_model: str | None
    model_labelled: int


class _OutcomeRow(Row, frozen=True):
    outcome: Outcome | None = None
    model_labelled: bool = False


class _OutcomeReader(RowReader):
    def read(self, line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
        fields = {
            name: value
            for key, value in pairs
            if (name := _NAMES.get(field_name(key))) and value is not None and str(value).strip()
        }
        try:
            if missing := [name for name in ("prompt", "weak_ok", "strong_ok") if name not in fields]:
                raise InvalidRequestError(f"The row has no `{'` and no `'.join(missing)}`.")
            outcome = Outcome(
                prompt=text_field(fields, "prompt") or "",
                weak_ok=_grade(fields, "weak_ok"),
                strong_ok=_grade(fields, "strong_ok"),
                weak_answer=text_field(fields, "weak_answer"),
                weak_confidence=_number(fields, "weak_confidence", 1),
                weak_model=text_field(fields, "weak_model"),
                strong_model=text_field(fields, "strong_model"),
                weak_cost=_number(fields, "weak_cost"),
                strong_cost=_number(fields, "strong_cost"),
            )
            return _OutcomeRow(line, outcome=outcome, model_labelled=_grade(fields, "model_labelled"))
        except InvalidRequestError as error:
            return Row(line, problem=str(error))


def read_outcomes(path: Path, kind: Kind) -> Outcomes:
    with naming_the_file(path):
        read = list(read_rows(path, _OutcomeReader(None)))
        if bad := [f"line {row.line}: {row.problem}" for row in read if row.problem]:
            heading = f"{counted(len(bad), 'bad row')} to correct or remove. No policy was written."
            raise InvalidRequestError("\n  ".join([heading, *bad[:_MAX_NAMED_ROWS]]))
        rows = {row.line: row.outcome for row in read if isinstance(row, _OutcomeRow) and row.outcome}
        has_answers = any(row.weak_answer or row.weak_confidence is not None for row in rows.values())
        if kind == "cascade" and rows and not has_answers:
            raise InvalidRequestError(
                "--cascade needs `weak_answer` or `weak_confidence`, and no row has one."
            )
        labelled = sum(isinstance(row, _OutcomeRow) and row.model_labelled for row in read)
        return Outcomes(
            list(rows.values()), _model(rows, "weak_model"), _model(rows, "strong_model"), labelled
        )


def _model(rows: Mapping[int, Outcome], name: str) -> str | None:
    found = None
    for line, row in rows.items():
        if model := (getattr(row, name) or "").strip():
            if found and model != found:
                raise InvalidRequestError(
                    f"line {line}: `{name}` is {model}, and above it {found}. "
                    "A policy is for one pair of models."
                )
            found = model
    return found


def _grade(fields: Mapping[str, Any], name: str) -> bool:
    if (grade := _GRADES.get(str(fields.get(name, False)).strip().lower())) is None:
        raise InvalidRequestError(f"`{name}` must be true or false.")
    return grade


def _number(fields: Mapping[str, Any], name: str, most: float = inf) -> float | None:
    if name not in fields:
        return None
    try:
        number = float(str(fields[name]).replace(",", "."))
    except ValueError:
        number = inf
    if not 0 <= number <= most or number == inf:
        raise InvalidRequestError(f"`{name}` must be a number from 0{'' if most == inf else f' to {most}'}.")
    return number
