"""What to check after each kind of error."""

from registry.models.entry import ModelEntry

_ADVICE = {
    "connection": "Check that the server is running and that runtimes.{runtime}.base-url is right.",
    "timeout": "If the model is only slow, raise timeout-ms.",
    "authentication": "Check the key of runtime '{runtime}'.",
    "quota": "Check the credit and spending limits of the account behind runtime '{runtime}'.",
    "model_not_found": "Check the name '{name}': `modelreg check` compares it with the server's list.",
    "context_length": "Shorten the prompt, or use a model with a larger context window.",
    "content_filter": "To let another model answer such calls, list content_filter under fail-over-on.",
}
_OLLAMA_ADVICE = {
    "connection": "Check that `ollama serve` is running, and OLLAMA_HOST or runtimes.{runtime}.base-url.",
    "model_not_found": "Run `ollama pull {name}`.",
    "context_length": "Shorten the prompt, or raise the model's capabilities.context-window.",
}


def advice(entry: ModelEntry, kind: str) -> str:
    if entry.runtime is None:
        return ""
    template = _OLLAMA_ADVICE.get(kind) if entry.runtime.provider.name == "ollama" else None
    return (template or _ADVICE.get(kind, "")).format(runtime=entry.runtime.id, name=entry.name)
