"""Writes the new file in the style of modelreg's examples."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import yaml

from registry.cli.figures import digits


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_number(dumper: _Dumper, number: Decimal) -> yaml.Node:
    text = digits(number)
    return dumper.represent_scalar(f"tag:yaml.org,2002:{'float' if '.' in text else 'int'}", text)


_Dumper.add_representer(Decimal, _represent_number)


def as_yaml(settings: dict[str, Any]) -> str:
    """Sections of single values go on one line."""
    return yaml.dump(
        settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120
    )
