"""LangChain's tools, without the parameters that dependency-injector fills."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from langchain_core.utils.function_calling import convert_to_openai_tool
from msgspec import structs

from registry.core.request import ToolSpec
from registry.tools.definitions import tool_spec
from registry.tools.functions import injected_parameters

_HIDDEN = "modelreg_hidden"


def describe(tool: Any, strict: bool | None) -> dict[str, Any]:
    """A dict in OpenAI's form, since LangGraph reads the tools that are bound."""
    schema = convert_to_openai_tool(tool, strict=strict)
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool
    if not (inspect.isroutine(function) and (hidden := injected_parameters(function))):
        return schema
    given = schema["function"]["parameters"]
    parameters = given | {
        "properties": {name: each for name, each in given["properties"].items() if name not in hidden},
        "required": [name for name in given.get("required", ()) if name not in hidden],
    }
    return schema | {"function": schema["function"] | {"parameters": parameters}, _HIDDEN: hidden}


def read_tools(tools: Sequence[Any]) -> list[ToolSpec]:
    return [
        structs.replace(tool_spec(tool), hidden=tuple(tool[_HIDDEN]))
        if isinstance(tool, dict) and _HIDDEN in tool
        else tool_spec(tool)
        for tool in tools
    ]
