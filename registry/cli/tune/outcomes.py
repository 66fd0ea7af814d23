"""Reads a file of outcomes. Leaving out a bad row could hide harm, so any bad row refuses the file."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from registry.cli.compare.matching import plain_text
from registry.cli.figures import counted
from registry.cli.records import (
    Record,
    decoded_cell,
    field_name,
    naming_the_file,
    read_records,
    switch_field,
    text_field,
)
from registry.core.errors import InvalidRequestError
from registry.routing.policy import Kind
from registry.routing.tuning import Outcome

_MAX_NAMED_ROWS = 20
_FURTHER = (
    *("model_labelled", "expected", "label"),
    *("strong_answer", "strong_whole", "weak_unsure", "strong_unsure"),
)
_NAMES = {field_name(name): name for name in (*Outcome.__struct_fields__, *_FURTHER)}


class Outcomes(NamedTuple):
    """The rows of one file, and the two models that they are about, where they say."""

    rows: list[Outcome]
    weak_model: str | None
    strong_model: str | None
    model_labelled: int
    unsure: int


def read_outcomes(path: Path, kind: Kind) -> Outcomes:
    rows: dict[int, Outcome] = {}
    bad, labelled, unsure = [], 0, 0
    with naming_the_file(path):
        for record in read_records(path, ["prompt"]):
            try:
                fields = _fields(record)
                rows[record.line] = _outcome(fields)
                labelled += switch_field(fields, "model_labelled")
                unsure += switch_field(fields, "weak_unsure") or _strong_is_unsure(fields)
            except InvalidRequestError as error:
                bad.append(f"line {record.line}: {error}")
        if bad:
            heading = f"{counted(len(bad), 'bad row')} to correct or remove. No policy was written."
            raise InvalidRequestError("\n  ".join([heading, *bad[:_MAX_NAMED_ROWS]]))
        has_answers = any(row.weak_answer or row.weak_confidence is not None for row in rows.values())
        if kind == "cascade" and rows and not has_answers:
            raise InvalidRequestError(
                "--cascade needs `weak_answer` or `weak_confidence`, and no row has one."
            )
        return Outcomes(
            list(rows.values()), _model(rows, "weak_model"), _model(rows, "strong_model"), labelled, unsure
        )


def _fields(record: Record) -> dict[str, Any]:
    if record.problem:
        raise InvalidRequestError(record.problem)
    fields: dict[str, Any] = {}
    for key, value in record.fields:
        if (name := _NAMES.get(field_name(key))) in fields:
            raise InvalidRequestError(f"`{key}` is given twice.")
        if name:
            fields[name] = value
    if missing := [name for name in ("prompt", "weak_ok", "strong_ok") if name not in fields]:
        raise InvalidRequestError(f"The row has no `{'` and no `'.join(missing)}`.")
    return fields


def _outcome(fields: Mapping[str, Any]) -> Outcome:
    return Outcome(
        prompt=text_field(fields, "prompt") or "",
        weak_ok=switch_field(fields, "weak_ok"),
        strong_ok=switch_field(fields, "strong_ok") or _strong_is_unsure(fields),
        weak_answer=text_field(fields, "weak_answer"),
        weak_confidence=_number(fields, "weak_confidence", 1),
        weak_model=text_field(fields, "weak_model"),
        strong_model=text_field(fields, "strong_model"),
        weak_cost=_number(fields, "weak_cost"),
        strong_cost=_number(fields, "strong_cost"),
        labels=_labels(fields),
    )


def _strong_is_unsure(fields: Mapping[str, Any]) -> bool:
    """True also for a cut-off answer: with more room it might have been right, and the row harmed."""
    is_cut = "strong_whole" in fields and not switch_field(fields, "strong_whole")
    return is_cut or switch_field(fields, "strong_unsure")


def _labels(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """The row's right answer. An object gives a label for each field, and a list one for each item."""
    keys = ("label", "labels", "expected", *(["strong_answer"] if switch_field(fields, "strong_ok") else []))
    expected = next((fields[key] for key in keys if key in fields), None)
    if isinstance(expected := decoded_cell(expected), dict):
        expected = [f"{name}: {plain_text(value)}" for name, value in expected.items()]
    labels = expected if isinstance(expected, list) else [] if expected is None else [expected]
    return tuple(dict.fromkeys(map(plain_text, labels)))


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
