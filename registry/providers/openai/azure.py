"""Azure OpenAI: OpenAI's protocol, where a model's name is that of its deployment."""

from msgspec.structs import replace

from registry.providers.common.wire import segment
from registry.providers.openai.codec import OpenAICodec
from registry.providers.openai.profiles import Quirks


class AzureCodec(OpenAICodec):
    """Writes OpenAI's requests for an Azure deployment."""

    key_header = "api-key"

    def quirks(self) -> Quirks:
        """Older API versions refuse the fields that came after them."""
        version = self.runtime.api_version or "v1"
        return replace(
            super().quirks(),
            schema_models=None if version < "2024-08" else "",
            stream_usage=version >= "2024-09",
        )

    def path(self, operation: str, model: str | None) -> str:
        version = self.runtime.api_version
        if not version or version == "v1":
            return f"/openai/v1{operation}"
        if version == "preview":
            return f"/openai/v1{operation}?api-version=preview"
        deployment = "" if model is None else f"/deployments/{segment(model)}"
        return f"/openai{deployment}{operation}?api-version={segment(version)}"
