"""What to check after each kind of error."""

from registry.models.entry import ModelEntry
from registry.settings.schema import Settings

_ADVICE = {
    "connection": "Check that the server is running and that {address} is right.",
    "timeout": "If the model is only slow, raise timeout-ms.",
    "authentication": "Check the key of runtime '{runtime}'.",
    "quota": "Check the credit and spending limits of the account behind runtime '{runtime}'.",
    "model_not_found": "Check the name '{name}': `modelreg check` compares it with the server's list.",
    "context_length": "Shorten the prompt, or use a model with a larger context window.",
}
_OLLAMA_ADVICE = {
    "connection": "Check that `ollama serve` is running, and {address}.",
    "model_not_found": "Run `ollama pull {name}`.",
    "context_length": "Shorten the prompt, or raise the model's capabilities.context-window.",
}
_CLOUD_ADVICE = {
    "connection": "Check this machine's network and proxy, and {address}.",
    "model_not_found": "Check the name '{name}', and that the account behind runtime '{runtime}' may use it.",
}


def advice(entry: ModelEntry, kind: str, settings: Settings | None = None) -> str:
    """With `settings`, it names a variable only where that could have given the address."""
    if (runtime := entry.runtime) is None:
        return ""
    provider = runtime.provider
    own = (
        _OLLAMA_ADVICE
        if provider.name == "ollama"
        else {}
        if runtime.free or provider.self_hosted
        else _CLOUD_ADVICE
    )
    written = settings and (stated := settings.runtimes.get(runtime.id)) and stated.base_url
    sources = [*(() if written else provider.url_variables[:1]), f"runtimes.{runtime.id}.base-url"]
    template = own.get(kind) or _ADVICE.get(kind, "")
    return template.format(runtime=runtime.id, name=entry.name, address=" or ".join(sources))
