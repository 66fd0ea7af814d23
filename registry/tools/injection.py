"""Finds the parameters that dependency-injector fills. They are the application's, and never a model's."""

from __future__ import annotations

from typing import Any, get_args

from dependency_injector import providers, wiring

_MARKERS: Any = (wiring.Provide, wiring.Provider, wiring.Closing, providers.Provider)


def is_marker(value: object) -> bool:
    """Also inside FastAPI's `Depends(Provide[...])`."""
    return isinstance(value, _MARKERS) or isinstance(getattr(value, "dependency", None), _MARKERS)


def holds_marker(annotation: object) -> bool:
    """For `Annotated[str, Provide[...]]`, however deep in a union or behind a `type` alias."""
    return is_marker(annotation) or any(map(_nested, get_args(getattr(annotation, "__value__", annotation))))


def _nested(annotation: object) -> bool:
    # An alias is opened once only, since it may refer to itself.
    return is_marker(annotation) or any(map(_nested, get_args(annotation)))
