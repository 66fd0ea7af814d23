"""How each server that speaks OpenAI's protocol departs from it."""

from collections.abc import Mapping

from msgspec import Struct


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
