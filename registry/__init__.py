"""modelreg: a dependency-injected registry of language models.

Names are imported at first use, so that `modelreg --help` pays for none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from registry.advisors.attempt import ModelAttempt
    from registry.advisors.trim import TrimHistory
    from registry.client.batch import BatchResult
    from registry.client.clients import AsyncClient, Client
    from registry.container import RegistryContainer, create_container
    from registry.core.bindings import BindingType, LlmRuntimeBinding
    from registry.core.context import (
        Allowance,
        AnalysisLevel,
        ExecutionContext,
        SecurityTaskType,
        use_context,
    )
    from registry.core.descriptors import ModelCapabilities, ModelDescriptor, ModelOptions, ModelStatus
    from registry.core.errors import (
        AuthenticationError,
        BadRequestError,
        BudgetExceededError,
        ConfigError,
        ConnectionFailedError,
        ContentFilterError,
        ContextLengthError,
        InvalidOutputError,
        InvalidRequestError,
        MissingExtraError,
        ModelNotFoundError,
        ModelSelectionError,
        ProviderError,
        QuotaError,
        RateLimitError,
        RegistryError,
        RequestTimeoutError,
        ServerError,
        StoreError,
        StreamInterruptedError,
        ToolLoopError,
        TruncatedAnswerError,
    )
    from registry.core.ledger import CallRecord
    from registry.core.messages import CacheMarker, Document, Image, Message, Thought, ToolCall
    from registry.core.observers import (
        AttemptFinished,
        BreakerChanged,
        BudgetReached,
        CallFinished,
        ModelSwitched,
        StepFinished,
    )
    from registry.core.ports import ChatModel, EmbeddingModel
    from registry.core.refusal import Refusal
    from registry.core.reply import (
        Attempt,
        Completion,
        Embeddings,
        ReasoningDelta,
        Reply,
        Restart,
        TextDelta,
        ToolCallDelta,
        ToolResult,
        Usage,
    )
    from registry.core.request import ChatRequest, EmbeddingRequest
    from registry.models.inference import infer_provider
    from registry.models.model_registry import DynamicModelRegistry
    from registry.models.runtime_catalog import LlmRuntimeCatalog
    from registry.output.extraction import extract_json
    from registry.routing.intent import Intent
    from registry.selection.strategy import DynamicModelSelectionStrategy, ModelSelectionStrategy
    from registry.usage.report import UsageReport

__all__ = [
    "Allowance",
    "AnalysisLevel",
    "AsyncClient",
    "Attempt",
    "AttemptFinished",
    "AuthenticationError",
    "BadRequestError",
    "BatchResult",
    "BindingType",
    "BreakerChanged",
    "BudgetExceededError",
    "BudgetReached",
    "CacheMarker",
    "CallFinished",
    "CallRecord",
    "ChatModel",
    "ChatRequest",
    "Client",
    "Completion",
    "ConfigError",
    "ConnectionFailedError",
    "ContentFilterError",
    "ContextLengthError",
    "Document",
    "DynamicModelRegistry",
    "DynamicModelSelectionStrategy",
    "EmbeddingModel",
    "EmbeddingRequest",
    "Embeddings",
    "ExecutionContext",
    "Image",
    "Intent",
    "InvalidOutputError",
    "InvalidRequestError",
    "LlmRuntimeBinding",
    "LlmRuntimeCatalog",
    "Message",
    "MissingExtraError",
    "ModelAttempt",
    "ModelCapabilities",
    "ModelDescriptor",
    "ModelNotFoundError",
    "ModelOptions",
    "ModelSelectionError",
    "ModelSelectionStrategy",
    "ModelStatus",
    "ModelSwitched",
    "ProviderError",
    "QuotaError",
    "RateLimitError",
    "ReasoningDelta",
    "Refusal",
    "RegistryContainer",
    "RegistryError",
    "Reply",
    "RequestTimeoutError",
    "Restart",
    "SecurityTaskType",
    "ServerError",
    "StepFinished",
    "StoreError",
    "StreamInterruptedError",
    "TextDelta",
    "Thought",
    "ToolCall",
    "ToolCallDelta",
    "ToolLoopError",
    "ToolResult",
    "TrimHistory",
    "TruncatedAnswerError",
    "Usage",
    "UsageReport",
    "create_container",
    "extract_json",
    "infer_provider",
    "use_context",
]

# Light modules first: a name is looked for in each in turn, so one from `core` imports nothing heavy.
_HOMES = (
    "core.context",
    "core.bindings",
    "core.descriptors",
    "core.messages",
    "core.request",
    "core.reply",
    "core.ports",
    "core.observers",
    "core.errors",
    "core.refusal",
    "models.inference",
    "routing.intent",
    "models.model_registry",
    "models.runtime_catalog",
    "selection.strategy",
    "usage.report",
    "client.clients",
    "advisors.attempt",
    "advisors.trim",
    "container",
    "output.extraction",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'registry' has no attribute {name!r}")
        modules = (import_module(f"registry.{home}") for home in _HOMES)
        globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
        return globals()[name]

    def __dir__():
        return __all__
