"""Turns what one source wrote for a setting into the value that pydantic validates."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from registry.settings.binder import QUOTE_IT, Assignment
from registry.settings.configuration import KeyPath
from registry.settings.nodes import Node, Pairs
from registry.settings.placeholders import Placeholders
from registry.settings.problems import Problems, UnusableValueError
from registry.settings.protections import read_pattern, read_terms
from registry.settings.shapes import Shape

UNSET: Any = object()
"""An empty value, which sets nothing."""
_JSON_WORDS = {"true": True, "false": False, "null": None}
_JSON_NUMBER = r"-?(?:0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?"


class ValueReader:
    """Fills placeholders, splits lists and makes paths absolute."""

    def __init__(
        self, placeholders: Placeholders, problems: Problems, directory: Path, project: Path
    ) -> None:
        """A path in a file starts from `project`, and any other from the working `directory`."""
        self.placeholders = placeholders
        self._problems = problems
        self._directory = directory
        self._project = project

    def read(self, assignment: Assignment, path: KeyPath) -> Any:
        shape, node = assignment.shape, assignment.node
        if shape.kind == "json":
            return self._json(node)
        if path[0] == "identifier_rules":
            for each in (node, *(assignment.items or {}).values()):
                if each.altered:
                    raise UnusableValueError(each.altered)
        if shape.kind == "list":
            return self._list(assignment)
        if node.value is None and node.style == "code":
            return UNSET
        text = self.placeholders.expand(node)
        if not text.strip():
            keeps_empty = shape.name == "api_key" or (
                path[-2:-1] == ("replacements",) and node.style != "plain"
            )
            return _typed(shape, "") if keeps_empty else UNSET
        if path[:2] == ("identifier_rules", "patterns"):
            text = read_pattern(text)
        elif shape.name == "state" and text.strip().lower() in ("memory", ":memory:"):
            text = "memory"
        elif shape.name in ("state", "ca_file", "policy", "model_folder") and "://" not in text:
            # A file must name one budget, from whichever folder each process is started.
            start = self._directory if node.style in ("variable", "code") else self._project
            text = str(start / os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user
        elif shape.target == ("application_name",) and re.fullmatch("@.+@", text):
            return UNSET
        return _typed(shape, text)

    def _list(self, assignment: Assignment) -> Any:
        shape, node = assignment.shape, assignment.node
        is_verbatim = shape.name == "stop"
        if assignment.items is not None:
            missing = set(range(len(assignment.items))) - set(assignment.items)
            if missing and not self._problems.any_under(()):
                raise UnusableValueError(
                    f"has no item [{min(missing)}]. Items replace the whole list: start at [0]."
                )
            texts = [self.placeholders.expand(item) for _, item in sorted(assignment.items.items())]
        elif not (text := self.placeholders.expand(node)) or not (is_verbatim or text.strip()):
            return UNSET
        elif shape.name == "terms":
            texts = [text]
        elif is_verbatim:
            texts = text.split(",") if node.style == "variable" or text != node.value else [text]
        else:
            is_bracketed = text.startswith("[") and text.endswith("]")
            parts = re.split(r"[,\n]", text[1:-1] if is_bracketed else text)
            texts = [part.strip(" \"'") for part in parts] if is_bracketed else parts
        if shape.name == "terms":
            return [term for text in texts for term in read_terms(text, is_item=assignment.items is not None)]
        texts = texts if is_verbatim else [text.strip() for text in texts]
        return [_typed(shape.item, text) for text in texts if text]

    def _json(self, node: Node) -> Any:
        if isinstance(node.value, Pairs):
            if len(dict(node.value)) < len(node.value):
                raise UnusableValueError("holds a repeated key.")
            return {key: self._json(child) for key, child in node.value}
        if isinstance(node.value, tuple):
            return [self._json(child) for child in node.value]
        if node.style == "tagged":
            raise UnusableValueError(QUOTE_IT)
        if node.value is None or node.style == "code":
            if not isinstance(node.value, str | int | float | None):
                raise UnusableValueError("takes only what JSON can hold.")
            return node.value
        text = self.placeholders.expand(node)
        if node.style == "quoted":
            return text
        if (number := re.fullmatch(_JSON_NUMBER, text)) and math.isfinite(float(text)):
            return float(text) if number[1] or number[2] else int(text)
        return _JSON_WORDS.get(text.lower(), text)


def _typed(shape: Shape, text: str) -> Any:
    """The text as its shape's kind of value. Numbers and booleans stay text for pydantic to parse."""
    match shape.kind:
        case "text":
            return text
        case "secret":
            return SecretStr(text)
        case "section":
            return {"model": text}
        case "choice":
            return text.strip().lower().replace("-", "_")
    return text.strip()
