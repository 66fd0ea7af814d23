"""All that the catalog knows about one model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from registry.core.bindings import LlmRuntimeBinding
from registry.core.descriptors import ModelDescriptor, ModelStatus
from registry.core.limits import RateLimit
from registry.core.ports import ChatModel, EmbeddingModel
from registry.core.refusal import Refusal
from registry.core.runtime import Runtime
from registry.settings.schema import PriceSettings


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ModelEntry:
    """One model of a snapshot: where it runs, and its settings."""

    id: str
    descriptor: ModelDescriptor
    name: str
    """As sent to the server."""
    rule: str
    """Which rule gave its provider, in words."""
    runtime: Runtime | None = None
    bean: ChatModel | EmbeddingModel | None = None
    binding: LlmRuntimeBinding | None = None
    embedding: bool = False
    price: PriceSettings | None = None
    monthly_nanos: int | None = None
    daily_nanos: int | None = None
    rate_limit: RateLimit | None = None
    api: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    forwarded: bool = False
    """Its server only passes prompts on to a cloud, as Ollama does for `-cloud` models."""
    hint: str = ""

    @property
    def runtime_id(self) -> str:
        return self.runtime.id if self.runtime else "application"

    @property
    def local(self) -> bool:
        if self.runtime:
            return self.runtime.local and not self.forwarded
        return getattr(self.bean, "local", False) is True

    @property
    def free(self) -> bool:
        return (self.runtime.free and not self.forwarded) if self.runtime else self.local

    @property
    def refusal(self) -> Refusal | None:
        """Why no request at all can use it."""
        if self.runtime is None and self.bean is None:
            fix = self.hint or " Give it a `runtime:` under `models:`, or write it as runtime/model."
            return Refusal("unknown", f"unknown model.{fix}".rstrip("."))
        if self.descriptor.status is ModelStatus.UNAVAILABLE:
            return Refusal("unavailable", "marked UNAVAILABLE")
        if self.runtime and self.runtime.unusable:
            return Refusal("credentials", self.runtime.unusable)
        return None
