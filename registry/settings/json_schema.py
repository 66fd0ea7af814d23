"""The JSON Schema for editors: `python -m registry.settings.json_schema > docs/modelreg.schema.json`."""

from __future__ import annotations

import ast
import inspect
import json
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, BeforeValidator

from registry.settings import schema
from registry.settings.shapes import kebab

_PLACEHOLDER = {"type": "string", "pattern": r"\$\{.+\}"}


def json_schema() -> dict[str, Any]:
    """The keys in kebab case, with the short forms and placeholders that the loader accepts."""
    strict = schema.Settings.model_json_schema()
    root = _section(strict)
    root["properties"] |= {name: {"description": "Spring's keys."} for name in ("spring", "contexa")}
    definitions = {name: _section(section) for name, section in strict["$defs"].items()}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "modelreg configuration",
        "type": root["type"],
        "properties": root["properties"],
        "if": {"anyOf": [{"required": ["spring"]}, {"required": ["contexa"]}]},
        "else": {"propertyNames": {"anyOf": [{"enum": list(root["properties"])}, {"pattern": r"^x-|\."}]}},
        "$defs": definitions,
    }


def _section(strict: dict[str, Any]) -> dict[str, Any]:
    model: type[BaseModel] = getattr(schema, strict["title"])
    properties, descriptions = {}, _descriptions(model)
    for name, field in strict["properties"].items():
        default = {"default": field["default"]} if field.get("default") not in (None, [], {}) else {}
        properties[kebab(name)] = {"description": descriptions[name], **default, **_loosened(field)}
        if any(isinstance(each, BeforeValidator) for each in model.model_fields[name].metadata):
            properties[kebab(name)]["anyOf"].append({"enum": ["off", False]})
    # Nothing is required, since a profile or a variable may supply the rest.
    types = ["object", "null", "string"] if "model" in properties else ["object", "null"]
    return {"type": types, "properties": properties, "additionalProperties": False}


def _loosened(field: dict[str, Any]) -> dict[str, Any]:
    if "anyOf" in field:
        return _loosened(field["anyOf"][0])
    if "$ref" in field:
        return {"$ref": field["$ref"]}
    if field["type"] == "object":
        values = field["additionalProperties"]
        return {"type": ["object", "null"], "additionalProperties": values is True or _loosened(values)}
    if field["type"] == "array":
        item = _loosened(field["items"])
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if "enum" in field:
        forms = [{"enum": list(dict.fromkeys([*map(kebab, field["enum"]), *field["enum"]]))}, _PLACEHOLDER]
    elif field["type"] == "string":
        return {"type": ["string", "number", "null"]}
    else:
        forms = [
            {key: value for key, value in field.items() if key not in ("title", "default")},
            _PLACEHOLDER,
        ]
    return {"anyOf": [*forms, {"type": "null"}]}


def _descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Fields' docstrings. Having pydantic read them would slow every start."""
    ours = (base for base in model.__mro__ if base.__module__.startswith(schema.__name__))
    return {
        ast.unparse(field.target): ast.literal_eval(docstring.value)
        for section in ast.parse("".join(map(inspect.getsource, ours))).body
        if isinstance(section, ast.ClassDef)
        for field, docstring in pairwise(section.body)
        if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
