"""What each server and model that speaks OpenAI's protocol accepts."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import Struct

from registry.providers.common.options import PENALTIES, OptionProfile, same_names

_STANDARD = same_names("temperature", "top_p", "max_tokens", "stop", "seed", "reasoning_effort", *PENALTIES)
_REASONING_MODEL = r"o\d(?:-|$)|gpt-([5-9])(?:\.(\d+))?(?!\d)"
_CLASSIC_MODEL = r"gpt-[34]|chatgpt-"
_BEFORE_SCHEMAS = r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05-13|chatgpt-"
_BEFORE_JSON_MODE = r"gpt-4(-0613|-32k.*)?$"
_FIXED_GROK = r"grok-(?:[4-9]|3-mini|code)(?!.*non-reasoning)"


class Quirks(Struct, frozen=True, forbid_unknown_fields=True):
    """How a server departs from OpenAI's own. A `Provider` gives these as its `quirks`."""

    option_names: Mapping[str, str] = {}
    """Options that it adds or spells differently."""
    unsupported: tuple[str, ...] = ()
    max_temperature: float = 2.0
    schema_models: str | None = ""
    """A pattern found in the names of the models that take a JSON Schema. `None` where none does."""
    json_mode: bool = True
    stream_usage: bool = True
    """Whether it takes `stream_options`."""
    short_tool_ids: bool = False
    returns_reasoning: bool = False
    """Whether `reasoning_content` must come back with a tool call."""
    returns_reasoning_details: bool = False
    embeddings: bool = True
    embedding_tokens: int | None = None
    """The most that one request may hold in all its texts."""
    dimensions_name: str = "dimensions"
    lists_every_model: bool = True
    openai_models: bool = False
    """Whether a name such as `gpt-5` means OpenAI's model, with its rules."""


class Profile(Struct, frozen=True):
    """What one model takes over OpenAI's protocol."""

    options: OptionProfile
    schemas: bool
    json_mode: bool
    formats_with_tools: bool
    """Elsewhere a response format is refused beside tools, or keeps the model from calling one."""


def reasons_without_cap(model: str) -> bool:
    """xAI applies the token limit to the visible answer alone."""
    return re.match(_FIXED_GROK, model.lower().rpartition("/")[2]) is not None


def profile_of(
    quirks: Quirks, self_hosted: bool, model: str, reasoning: bool | None, effort: str | None, renamed: bool
) -> Profile:
    """`renamed`: the server has refused our first name for the token limit."""
    name = model.lower().removeprefix("ft:")
    names = {**_STANDARD, **quirks.option_names}
    dropped = set(quirks.unsupported)
    efforts: dict[str, str] = {}
    schemas = quirks.schema_models is not None and re.search(quirks.schema_models, name) is not None
    json_mode = quirks.json_mode
    reasoner = re.match(_REASONING_MODEL, name) if quirks.openai_models else None
    classic = quirks.openai_models and re.match(_CLASSIC_MODEL, name) is not None
    if reasoner:
        version = (int(reasoner[1] or 0), int(reasoner[2] or 0))
        names["max_tokens"] = "max_completion_tokens"
        efforts = _nearest_efforts(version)
        dropped.add("stop")
        if not _is_reasoning_off(version, name, effort):
            dropped.update(("temperature", "top_p", *PENALTIES))
    elif classic:
        dropped.add("reasoning_effort")
        schemas = schemas and not re.match(_BEFORE_SCHEMAS, name)
        json_mode = not re.match(_BEFORE_JSON_MODE, name)
    elif quirks.openai_models and self_hosted:
        names |= same_names("top_k", "repetition_penalty")
    if reasoning is False:
        dropped.add("reasoning_effort")
    if reasons_without_cap(name):
        dropped.update(("stop", *PENALTIES))
    # An unknown model gets `max_tokens` first: servers refuse that name aloud, but ignore the newer one.
    if renamed:
        names["max_tokens"] = "max_completion_tokens" if names["max_tokens"] == "max_tokens" else "max_tokens"
    options = OptionProfile(
        names, quirks.max_temperature, None if self_hosted else 4, efforts=efforts, notes_renames=True
    )
    return Profile(options.without(dropped), schemas, json_mode, classic or reasoner is not None)


def _nearest_efforts(version: tuple[int, int]) -> dict[str, str]:
    if version == (5, 0):
        return {"none": "minimal"}
    return {"minimal": "low"} if version > (5, 0) else {"none": "low", "minimal": "low"}


def _is_reasoning_off(version: tuple[int, int], name: str, effort: str | None) -> bool:
    """Only then do these models take sampling options."""
    if version < (5, 1) or re.search("-(chat|codex|pro)", name):
        return False
    return effort == "none" or (effort is None and version <= (5, 4))
