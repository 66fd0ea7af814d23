"""Files as other programs export them, and rows that the token limit cut."""

import json
from pathlib import Path

import pytest

from registry.testing import faults


def results():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "top", ["", "Open tickets, March\n\n", "sep=;\r\n", "\ufeffReport;;\nPrinted today;;\n"]
)
def test_an_exports_own_columns_are_data_and_its_header_may_stand_lower(site, modelreg, top):
    Path("in.csv").write_text(
        f"{top}Description;Tier;System;Model\nIt is down;2;SAP-PRD;big\n", encoding="utf-8"
    )
    assert (
        modelreg("batch", "in.csv", "-o", "out.jsonl", "--column", "description", "--tier", 1).exit_code == 0
    )
    assert [request.body["messages"] for request in site.small.requests] == [
        [{"role": "user", "content": "It is down"}]
    ]


def test_no_row_loosens_the_rules_of_the_jobs_tier(site, modelreg):
    site.configure("layer1.local-only: true")
    Path("in.jsonl").write_text('{"prompt": "a", "tier": 2}\n{"prompt": "b", "model": "big"}')
    modelreg("batch", "in.jsonl", "-o", "out.jsonl", "--tier", 1)
    assert [row["model_id"] for row in results()] == ["small", "small"] and site.cloud.requests == []


def test_a_higher_limit_redoes_the_cut_rows_alone(site, modelreg):
    def answer(request):
        is_cut = (
            request.body["messages"][0]["content"] == "long" and request.body["options"]["num_predict"] < 50
        )
        return faults.answer("The dose is", finish_reason="length") if is_cut else faults.answer("Whole.")

    site.small.always(answer)
    Path("in.jsonl").write_text('{"prompt": "long"}\n{"prompt": "short"}')
    for limit, asked in ((5, 2), (5, 2), (50, 3), (60, 3)):
        assert modelreg("batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", limit).exit_code == 0
        assert len(site.small.requests) == asked
    assert [row["text"] for row in results()] == ["Whole.", "Whole."]
