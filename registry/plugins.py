"""What a provider plug-in imports. These names stay where they are when the modules behind them move."""

from registry.core.runtime import Provider, Runtime, Target
from registry.providers.codec import Codec, ListedModel, ModelPage, WireRequest
from registry.providers.common.base import JsonCodec
from registry.providers.common.reader import Reader
from registry.providers.openai.codec import OpenAICodec
from registry.providers.openai.quirks import Quirks

__all__ = [
    "Codec",
    "JsonCodec",
    "ListedModel",
    "ModelPage",
    "OpenAICodec",
    "Provider",
    "Quirks",
    "Reader",
    "Runtime",
    "Target",
    "WireRequest",
]
