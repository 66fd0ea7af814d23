"""What the status calls each guard, `error_kind` and tier."""

CAUSES = {
    "authentication": "key refused",
    "bad_request": "request rejected",
    "breaker": "breaker open",
    "budget": "over budget",
    "cancelled": "the caller gave up",
    "capability": "not able to do this",
    "connection": "no connection",
    "content_filter": "filtered",
    "context_length": "prompt too long",
    "credentials": "no credentials",
    "cut": "cut in mid-answer",
    "health_check": "passed over after a health check",
    "hedged": "slower than another attempt",
    "local_only": "not local",
    "model_not_found": "model not found",
    "no_candidate": "no model could take it",
    "quota": "credit spent",
    "rate_limit": "rate limited",
    "server": "server error",
    "store": "the store does not answer",
    "timeout": "timed out",
    "unknown": "unknown model",
}


def in_words(cause: str) -> str:
    return CAUSES.get(cause, cause.replace("_", " "))


def tier_title(name: str) -> str:
    return f"Layer {name[-1]}" if name in ("layer1", "layer2") else f"Tier {name}"
