"""Checks a call's arguments, and makes a `ChatRequest` of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite
from typing import Any, TypedDict

import msgspec

from registry.core.descriptors import NO_OPTIONS, ModelOptions
from registry.core.errors import InvalidRequestError, did_you_mean
from registry.core.messages import Message
from registry.core.prompts import Prompt, read_messages
from registry.core.reply import Accept
from registry.core.request import ChatRequest, EmbeddingRequest, ToolSpec

ToolLike = Callable[..., Any] | Mapping[str, Any] | ToolSpec

_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "max_tokens": (1, 10**7),
    "top_k": (0, 10**7),
    "min_p": (0, 1),
    "top_logprobs": (0, 20),
    "reasoning_budget": (0, 10**7),
}


class ChatOptions(TypedDict, total=False):
    """The keyword arguments that a chat takes."""

    system: str | None
    tools: Sequence[ToolLike] | None
    tool_choice: str | None
    accept: Accept | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    min_p: float | None
    parallel_tool_calls: bool | None
    prompt_cache_key: str | None
    logprobs: bool | None
    top_logprobs: int | None
    chat_template_kwargs: dict[str, Any] | None
    store: bool | None


def read_request(prompt: Prompt, output: Any, arguments: Mapping[str, Any]) -> ChatRequest:
    """Makes a chat's request. It checks `accept` too, though that is no part of what a model is asked."""
    messages = read_messages(prompt)
    if not arguments and output is None:
        return ChatRequest(messages)
    options = dict(arguments)
    if system := options.pop("system", None):
        messages = _with_system(system, messages)
    tools, choice = _tools(options.pop("tools", None), options.pop("tool_choice", None))
    if (accept := options.pop("accept", None)) is not None and not callable(accept):
        raise InvalidRequestError("accept is a function that takes a Reply, and returns true to keep it.")
    spec = None
    if output is not None:
        from registry.output.extraction import output_spec

        spec = output_spec(output)
    return ChatRequest(messages, _options(options), tools, choice, spec)


def read_texts(texts: str | Iterable[str], dimensions: int | None) -> EmbeddingRequest:
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise InvalidRequestError("texts is a string, or a list of strings.")
    listed = (texts,) if isinstance(texts, str) else tuple(texts)
    for position, text in enumerate(listed):
        if not isinstance(text, str) or not text:
            raise InvalidRequestError(f"texts[{position}] must be a string that is not empty.")
    if dimensions is not None and not (isinstance(dimensions, int) and dimensions > 0):
        raise InvalidRequestError("dimensions must be a whole number above 0.")
    return EmbeddingRequest(listed, dimensions)


def _tools(tools: Sequence[ToolLike] | None, choice: str | None) -> tuple[tuple[ToolSpec, ...], str | None]:
    specs: tuple[ToolSpec, ...] = ()
    choices = [None, "auto", "none"]
    if tools:
        from registry.tools.definitions import tool_specs

        specs = tool_specs(tools)
        choices += ["required", *(spec.name for spec in specs)]
    if choice not in choices:
        raise InvalidRequestError(
            "tool_choice must be 'auto', 'none', 'required', or the name of a given tool."
        )
    return specs, choice if specs else None


def _with_system(system: str, messages: Sequence[Message]) -> tuple[Message, ...]:
    """Puts `system=` first, and drops an earlier one, which is known by its mark or else by its text."""
    [new] = read_messages([{"role": "system", "content": system}])
    kept = [each for each in messages if not (each.replaceable or each == new)]
    return (msgspec.structs.replace(new, replaceable=True), *kept)


def _options(given: dict[str, Any]) -> ModelOptions:
    if not given:
        return NO_OPTIONS
    if unknown := given.keys() - ModelOptions.__struct_fields__:
        name = min(unknown)
        hint = " Use ExecutionContext(preferred_model=…)." if name == "model" else ""
        raise InvalidRequestError(
            f"Unknown option '{name}'.{hint or did_you_mean(name, ChatOptions.__annotations__)}"
        )
    if isinstance(given.get("stop"), str):
        given["stop"] = (given["stop"],)
    try:
        options = msgspec.convert(given, ModelOptions)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"An option has the wrong type: {error}") from None
    for name, value in given.items():
        if isinstance(value, float) and not isfinite(value):
            raise InvalidRequestError(f"{name} must be a finite number.")
        if value is not None and name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
            raise InvalidRequestError(f"{name} must be from {_RANGES[name][0]} to {_RANGES[name][1]}.")
    return options
