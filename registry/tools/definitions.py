"""Describes typed Python functions and OpenAI-style schemas as tools, and checks a model's arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, get_type_hints

import msgspec
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from registry.core.errors import InvalidRequestError
from registry.core.request import ToolSpec

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}


class FunctionTool:
    """A Python function as a tool: its schema, and the check of its arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # A partial's own arguments are the application's: the model may neither see nor replace them.
        bound = function.keywords if isinstance(function, partial) else {}
        plain = function.func if isinstance(function, partial) else function
        name = getattr(plain, "__name__", type(plain).__name__)
        try:
            hints = get_type_hints(
                plain if inspect.isroutine(plain) else type(plain).__call__, include_extras=True
            )
            parameters = [
                each for each in inspect.signature(function).parameters.values() if each.name not in bound
            ]
            if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
                raise TypeError("each parameter must be one that can be passed by name")
            # Numbered fields, since a parameter may be called `json`, `schema` or `_id`.
            fields: dict[str, Any] = {
                f"p{n}": (hints.get(each.name, Any), Field(_default(each), alias=each.name))
                for n, each in enumerate(parameters)
            }
            self._model: type[BaseModel] = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._model.model_json_schema()
        except (NameError, TypeError, ValueError, PydanticUserError) as error:
            raise InvalidRequestError(f"'{name}' cannot be a tool: {str(error).splitlines()[0]}") from None
        schema.pop("title", None)
        self._names = {f"p{n}": each.name for n, each in enumerate(parameters)}
        self.spec = ToolSpec(name, inspect.getdoc(plain) or "", schema)

    def read_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `ValueError` with words that the model can act on."""
        try:
            valid = self._model.model_validate_json(msgspec.json.encode(arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ValueError("; ".join(problems)) from None
        return {self._names[field]: getattr(valid, field) for field in valid.model_fields_set}


def function_tool(function: Callable[..., Any]) -> FunctionTool:
    try:
        return _cached_tool(function)
    except TypeError:  # A method of an unhashable object.
        return FunctionTool(function)


_cached_tool = lru_cache(1024)(FunctionTool)


def tool_specs(tools: Sequence[Any]) -> tuple[ToolSpec, ...]:
    if not isinstance(tools, list | tuple):
        raise InvalidRequestError("tools is a list of functions or schemas.")
    specs = tuple(map(_spec, tools))
    names: set[str] = set()
    for spec in specs:
        if spec.name in names or not _NAME.fullmatch(spec.name):
            rule = "must be unique, and 1 to 64 letters, digits, '_' or '-'"
            raise InvalidRequestError(f"The tool name {spec.name[:80]!r} {rule}.")
        names.add(spec.name)
    return specs


def _spec(tool: Any) -> ToolSpec:
    if isinstance(tool, ToolSpec):
        return tool
    if callable(tool):
        return function_tool(tool).spec
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    function: Any = tool.get("function", tool) if is_function else None
    match function:
        case {"name": str(name)}:
            description, parameters = (
                function.get("description") or "",
                function.get("parameters") or _NO_PARAMETERS,
            )
            if (
                isinstance(description, str)
                and isinstance(parameters, dict)
                and "input_schema" not in function
            ):
                return ToolSpec(name, description, parameters, function.get("strict"))
    raise InvalidRequestError(
        "A tool is a function, or {'type': 'function', 'function': {'name', 'parameters'}}."
    )


def _default(parameter: inspect.Parameter) -> Any:
    return ... if parameter.default is parameter.empty else parameter.default
