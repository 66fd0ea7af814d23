"""Groups of `ModelOptions` fields that servers and models tend to take, or refuse, together."""

SAMPLING = ("temperature", "top_p", "top_k")
PENALTIES = ("presence_penalty", "frequency_penalty")
LOGPROBS = ("logprobs", "top_logprobs")
OPEN_MODEL_SAMPLING = ("top_k", "min_p", "repetition_penalty")
"""What servers of open models add to OpenAI's protocol."""


def same_names(*fields: str) -> dict[str, str]:
    """For options whose name on the wire is that of their field."""
    return {field: field for field in fields}
