"""What the status calls each guard and `error_kind`."""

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
    "deadline": "timed out",
    "health_check": "passed over after a health check",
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
