"""Writes the new file, and loads it as modelreg would, so that its user hears of a problem now."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

import yaml

from registry.budget.prices import Prices
from registry.cli.figures import digits
from registry.cli.import_litellm.amounts import BUDGET_KEYS
from registry.cli.import_litellm.notes import Notes
from registry.cli.sandbox import isolated_source
from registry.core.clock import Clock
from registry.core.errors import ConfigError
from registry.models.runtime_catalog import BeanCatalog
from registry.models.snapshot import Snapshot
from registry.providers import presets

_PLACEHOLDER = re.compile(r"\$\{(\w+):?\}")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_number(dumper: _Dumper, number: Decimal) -> yaml.Node:
    text = digits(number)
    return dumper.represent_scalar(f"tag:yaml.org,2002:{'float' if '.' in text else 'int'}", text)


_Dumper.add_representer(Decimal, _represent_number)


def as_yaml(settings: dict[str, Any]) -> str:
    """The settings as YAML, with each section of single values on one line."""
    return yaml.dump(
        settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120
    )


def note_problems(text: str, settings: dict[str, Any], notes: Notes) -> None:
    """Notes the variables that the new file reads, and what would keep it from loading."""
    if variables := sorted({*_PLACEHOLDER.findall(text)}):
        notes.to_do(0, f"The new file reads these variables: {', '.join(variables)}.")
    stand_ins = {name: f"stand-in-for-variable-{number}" for number, name in enumerate(variables)}
    try:
        with isolated_source(text, stand_ins) as (source, _):
            snapshot = Snapshot(source.load(), presets, BeanCatalog({}, {}, ()))
    except ConfigError as error:
        notes.to_do(0, f"Correct the new file, which does not load yet. {error}")
        return
    prices, binds_all = Prices(Clock()), settings.keys() & {*BUDGET_KEYS, "per-user"}
    for model_id, model in settings.get("models", {}).items():
        if (binds_all or model.keys() & BUDGET_KEYS) and not prices.of(snapshot.entries[model_id]):
            notes.to_do(
                0,
                f"{model_id} is under a budget with no known price, so the new file does not load yet. "
                "Give it a `price`, or its runtime `local: true` if it is yours.",
            )
