"""What each server that speaks OpenAI's protocol accepts, and what that means for one model there."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import Struct

from registry.providers.common.options import OptionProfile, same_names
from registry.providers.model_quirks import LOGPROBS, PENALTIES, USUAL, ModelQuirks, quirks_of

SMALLEST_RESPONSES_LIMIT = 16
_STANDARD = same_names(
    *("temperature", "top_p", "max_tokens", "stop", "seed", "reasoning_effort", "parallel_tool_calls"),
    *PENALTIES,
    *LOGPROBS,
)
_SELF_HOSTED = same_names("top_k", "repetition_penalty", "min_p", "chat_template_kwargs")
_RESPONSES = same_names("temperature", "top_p", "parallel_tool_calls", "prompt_cache_key", *LOGPROBS) | {
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}


class Quirks(Struct, frozen=True, forbid_unknown_fields=True):
    """How a server departs from OpenAI's own. A `Provider` gives these as its `quirks`."""

    option_names: Mapping[str, str] = {}
    """Options that it adds or spells differently. `a.b` is the key `b` of the object `a`."""
    unsupported: tuple[str, ...] = ()
    max_temperature: float = 2.0
    schema_models: str | None = ""
    """A pattern found in the names of the models that take a JSON Schema. `None` where none does."""
    json_mode: bool = True
    stream_usage: bool = True
    """Whether it takes `stream_options`."""
    named_tool_choice: bool = True
    llama_grammars: bool = False
    """Whether it compiles schemas as llama.cpp does."""
    short_tool_ids: bool = False
    message_names: bool = True
    strict_turns: bool = False
    """Whether the two sides must alternate for every model. A last turn by the assistant is continued."""
    turns_of: str = ""
    """A model whose rules of turn order the server applies to all of its models."""
    returns_reasoning: bool | None = None
    """Whether `reasoning_content` must come back in a conversation with tools. `None`: as the model needs."""
    returns_reasoning_details: bool = False
    pdf_part: str = ""
    """The type of the part that carries a PDF: `file` or `document_url`."""
    cache_control: bool = False
    """Whether it takes Anthropic's cache markers."""
    thinking_switch: bool = False
    """Whether reasoning is turned off by `thinking.type`, and not by an effort."""
    embeddings: bool = True
    embedding_tokens: int | None = None
    """The most that one request may hold in all its texts."""
    dimensions_name: str = "dimensions"
    lists_every_model: bool = True
    openai_models: bool = False
    """Whether a name such as `gpt-5` means OpenAI's model, with its rules."""


class Profile(Struct, frozen=True):
    """What one model takes over OpenAI's protocol."""

    model: ModelQuirks
    options: OptionProfile
    schemas: bool
    json_mode: bool
    formats_with_tools: bool
    named_tool_choice: bool
    grammars: bool
    """The server compiles any schema to a grammar, and the model reads only what its chat template shows."""
    llama_grammars: bool
    thinking_off: str


def model_at(quirks: Quirks, name: str) -> ModelQuirks:
    model = quirks_of(name)
    return USUAL if model.family == "gpt" and not quirks.openai_models else model


def profile_of(
    quirks: Quirks,
    self_hosted: bool,
    grammars: bool,
    name: str,
    reasoning: bool | None,
    effort: str | None,
    renamed: bool,
    responses: bool,
) -> Profile:
    """`renamed`: the server has refused our first name for the token limit."""
    model = model_at(quirks, name)
    is_gpt = model.family == "gpt"
    names = {**_STANDARD, **quirks.option_names}
    if is_gpt and model.reasoning_levels:
        names["max_tokens"] = "max_completion_tokens"
    elif quirks.openai_models and self_hosted and not is_gpt:
        names |= _SELF_HOSTED
    # An unknown model gets `max_tokens` first: servers refuse that name aloud, but ignore the newer one.
    if renamed:
        names["max_tokens"] = "max_completion_tokens" if names["max_tokens"] == "max_tokens" else "max_tokens"

    can_stop = "none" in model.efforts or not model.efforts
    reasons = model.reasons_by_default if effort is None else not (effort == "none" and can_stop)
    dropped = {
        *quirks.unsupported,
        *model.unsupported,
        *(model.unsupported_while_reasoning if reasons else ()),
    }
    if reasoning is False:
        dropped.update(("reasoning_effort", "reasoning_budget"))
    options = OptionProfile(
        _RESPONSES if responses else names,
        quirks.max_temperature,
        None if self_hosted else 4,
        efforts=model.efforts if is_gpt else (),
        notes_renames=not responses,
    )
    schemas = quirks.schema_models is not None and re.search(quirks.schema_models, name.lower()) is not None
    return Profile(
        model,
        options.without(dropped),
        schemas and (model.schemas or not is_gpt),
        quirks.json_mode and model.json_mode,
        (is_gpt and model.formats_with_tools) or responses,
        quirks.named_tool_choice,
        grammars,
        # An unknown server on the premises may well be Ollama or llama.cpp.
        quirks.llama_grammars or (quirks.openai_models and self_hosted and not model.family),
        model.thinking_off if quirks.thinking_switch else "",
    )
