"""Describes a typed Python function as a tool, and checks a model's arguments for it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

import msgspec
from dependency_injector import providers, wiring
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from registry.concurrency.collector import collector_paused
from registry.core.errors import InvalidRequestError
from registry.core.request import ToolSpec

_MARKERS: Any = (wiring.Provide, wiring.Provider, wiring.Closing, providers.Provider)


class FunctionTool:
    """A Python function as a tool: its schema, and the check of its arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        plain, bound = _unwrapped(function)
        name = getattr(plain, "__name__", type(plain).__name__)
        try:
            parameters = inspect.signature(function).parameters
            shown = _models_parameters(
                plain, [each for each in parameters.values() if each.name not in bound]
            )
            # Numbered fields, since a parameter may be called `json`, `schema` or `_id`.
            self._names = {f"p{n}": each for n, each in enumerate(shown)}
            fields: dict[str, Any] = {
                field: (shown[each], Field(_default(parameters[each]), alias=each))
                for field, each in self._names.items()
            }
            self._model: type[BaseModel] = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._model.model_json_schema()
        except (NameError, AttributeError, TypeError, ValueError, PydanticUserError) as error:
            raise InvalidRequestError(f"'{name}' cannot be a tool: {str(error).splitlines()[0]}") from None
        schema.pop("title", None)
        hidden = tuple([each for each in parameters if each not in shown])
        self.spec = ToolSpec(name, inspect.getdoc(plain) or "", schema, hidden=hidden)
        self.function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, plain, type(plain).__call__)))

    def read_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `ValueError` with words that the model can act on."""
        if named := [name for name in self.spec.hidden if name in arguments]:
            raise ValueError(f"{named[0]}: the application sets this argument; call again without it")
        try:
            with collector_paused():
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


def injected_parameters(function: Callable[..., Any]) -> list[str]:
    """The names that dependency-injector fills. The other parameters may be of any type."""
    names = []
    for each in inspect.signature(function).parameters.values():
        with suppress(NameError):
            if is_marker(each.default) or holds_marker(_hint(_unwrapped(function)[0], each)):
                names.append(each.name)
    return names


def _unwrapped(function: Callable[..., Any]) -> tuple[Any, set[str]]:
    """The function inside any partials, and the names that they bind."""
    bound: set[str] = set()
    while isinstance(function, partial):
        bound.update(function.keywords)
        function = function.func
    return function, bound


def _models_parameters(plain: Any, parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """The type of each parameter that a model may set."""
    shown = {}
    for each in parameters:
        # The default is looked at first: an injected type is often imported for type checkers alone.
        if is_marker(each.default) or holds_marker(hint := _hint(plain, each)):
            continue
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError("each parameter must be one that can be passed by name")
        shown[each.name] = hint
    return shown


def _hint(plain: Any, parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    home = inspect.unwrap(plain if inspect.isroutine(plain) or inspect.isclass(plain) else plain.__call__)
    names = getattr(home, "__globals__", None) or vars(sys.modules[home.__module__])
    alone = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return get_type_hints(alone, names, include_extras=True)["hint"]


def _default(parameter: inspect.Parameter) -> Any:
    return ... if parameter.default is parameter.empty else parameter.default


def is_marker(value: object) -> bool:
    """True for a marker of dependency-injector, also inside FastAPI's `Depends(Provide[...])`."""
    return isinstance(value, _MARKERS) or isinstance(getattr(value, "dependency", None), _MARKERS)


def holds_marker(annotation: object) -> bool:
    """True for `Annotated[str, Provide[...]]`, however deep in a union or behind a `type` alias."""
    return is_marker(annotation) or any(map(_nested, get_args(getattr(annotation, "__value__", annotation))))


def _nested(annotation: object) -> bool:
    # An alias is opened once only, since it may refer to itself.
    return is_marker(annotation) or any(map(_nested, get_args(annotation)))
