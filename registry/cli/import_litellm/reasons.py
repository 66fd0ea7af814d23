"""What to tell a user about a key that has no counterpart."""

from __future__ import annotations

import re

_REASONS = {
    "guardrails": "PROMPTS ARE NOT CHECKED until you set `identifiers` or add an advisor.",
    "drop_params": "not needed. A sampling option that a model can't take is left out and recorded.",
    "database_url|store_model_in_db": "the keys, budgets and models in LiteLLM's database stay there.",
    ".*callbacks?": "use observers, OpenTelemetry or the gateway's /metrics.",
    "routing_strategy.*": "a pool balances by load and conversation, and other deployments by `weights`.",
    "aws_.*": "Bedrock uses the AWS credential chain: variables, a profile or a role.",
    "vertex_credentials": "Vertex uses Application Default Credentials. Set GOOGLE_APPLICATION_CREDENTIALS.",
    "azure_ad_token|tenant_id|client_id|client_secret": "`auth: identity` uses DefaultAzureCredential.",
    "base_model": "the price is looked up by the deployment's name. Set `price` if that differs.",
    "(?!proxy_).*budget.*": "THIS BUDGET IS NOT ENFORCED. Set it on a model, a key, each user or the whole.",
    "access_groups": "give each gateway key its `layers` or `models`.",
    "ssl_.*": "set `ca-file` on the runtime. Certificates are always checked.",
    ".*_pre_call_checks": "not needed. Limits and context windows are always checked.",
}


def why_not_moved(key: str) -> str:
    return next((why for keys, why in _REASONS.items() if re.fullmatch(keys, key)), "it has no counterpart.")
