"""The link between a model's names and the place where it runs."""

from dataclasses import dataclass
from enum import StrEnum


class BindingType(StrEnum):
    """Whether a model chats or embeds."""

    CHAT = "chat"
    EMBEDDING = "embedding"


@dataclass(frozen=True, slots=True)
class LlmRuntimeBinding:
    """Ties a model's names to the bean or runtime that serves it."""

    runtime_id: str | None = None
    bean_name: str | None = None
    provider: str | None = None
    model_id: str | None = None
    aliases: tuple[str, ...] = ()
    type: BindingType = BindingType.CHAT
    primary: bool = False
    source: str | None = None

    def __post_init__(self) -> None:
        aliases = (self.aliases,) if isinstance(self.aliases, str) else tuple(self.aliases)
        object.__setattr__(self, "aliases", aliases)
        object.__setattr__(self, "type", BindingType(self.type.lower()))

    def canonical_id(self) -> str:
        return self.model_id or self.runtime_id or self.bean_name or ""

    def matches(self, selector: str) -> bool:
        return bool(selector) and selector in (self.model_id, self.runtime_id, self.bean_name, *self.aliases)
