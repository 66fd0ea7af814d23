"""Guesses a provider from a model's name alone."""

import re

UNBOUND = "spring"
"""The provider of a name that only a binding or a `runtime:` can make callable."""

_REGION = r"(?:us|us-gov|eu|apac|au|ca|jp|global)\."
_OPEN_VENDOR = r"(?:meta|mistral|deepseek|qwen|openai|google|nvidia|moonshot|moonshotai|minimax|zai)\."
_CLOSED_VENDOR = r"(?:anthropic|amazon|cohere|ai21|stability|writer|twelvelabs)\."
_BEDROCK = re.compile(
    rf"arn:aws[\w-]*:bedrock:.+"
    rf"|(?:{_REGION})?{_CLOSED_VENDOR}[a-z][\w.-]*(?::\d+(?::\d+k)?)?"
    rf"|{_REGION}{_OPEN_VENDOR}[\w.-]+(?::\d+)?"
    rf"|{_OPEN_VENDOR}[a-z][\w.-]*:\d+"
)
_OPEN_FAMILY = re.compile("llama|qwen|gemma|mistral|phi|exaone|deepseek|gpt-oss")
_CLOUD_FAMILIES = (
    ("anthropic", re.compile("claude")),
    ("openai", re.compile(r"(?<![a-z])(?:chat)?gpt(?![a-z])|^(?:openai[-_.])?o[134](?![a-z\d])|davinci")),
    ("gemini", re.compile("gemini|vertex")),
    ("bedrock", re.compile("bedrock")),
)
# A hub's `owner/name`, a parameter count, a quantisation or an open GPT: weights that someone downloaded.
_DOWNLOADED = re.compile(
    r"(?<!^models)/|\d[bm](?![a-z])|gguf|gptq|awq|distill|gpt-?(?:2|j|neo|sw3|4all|4-x)|o1-(?:open|coder)"
)


def infer_provider(model_id: str) -> str:
    return guess_provider(model_id)[0]


def guess_provider(model_id: str) -> tuple[str, str]:
    """The provider, and the rule that gave it, in words."""
    name = model_id.strip().lower()
    if _BEDROCK.fullmatch(name):
        return "bedrock", "rule 3: shaped like a Bedrock ID"
    if name.startswith(("ft:gpt-", "ft:davinci", "ft:babbage", "ft:o4")):
        return "openai", "rule 3: shaped like an OpenAI fine-tune"
    if ":" in name:
        return "ollama", "rule 3: shaped like Ollama's name:tag"
    if family := _OPEN_FAMILY.search(name):
        return "ollama", f"rule 4: the name holds '{family[0]}'"
    for provider, pattern in _CLOUD_FAMILIES:
        if family := pattern.search(name):
            if _DOWNLOADED.search(name.removesuffix("flash-8b")):
                return UNBOUND, "rule 4: named like open weights, so no cloud is guessed"
            return provider, f"rule 4: the name holds '{family[0]}'"
    return UNBOUND, "rule 4: no known family in the name"
