"""What the importer says. A note names keys and lines, and quotes nothing that could be secret."""

from __future__ import annotations

import re
from collections.abc import Iterator

_MAX_LINES_NAMED = 6
_LINES_OF_A_FILE = 10**9
"""More than any file has, so that one number gives both a file and a line."""
_REASONS = {
    "guardrails": "PROMPTS ARE NOT CHECKED until you set `identifiers` or add an advisor.",
    "drop_params": "not needed. A sampling option that a model can't take is left out and recorded.",
    "database_url|store_model_in_db": "the keys, budgets and models in LiteLLM's database stay there.",
    ".*callbacks?": "use observers, OpenTelemetry or the gateway's /metrics.",
    "routing_strategy.*": "a pool balances by load and conversation, and other deployments by `weights`.",
    "aws_.*": "Bedrock uses the AWS credential chain: variables, a profile or a role.",
    "vertex_credentials": "Vertex uses Application Default Credentials. Set GOOGLE_APPLICATION_CREDENTIALS.",
    "azure_ad_token|tenant_id|client_id|client_secret": "`auth: identity` uses DefaultAzureCredential.",
    "base_model": "not needed beside a price.",
    "(?!proxy_).*budget.*": "THIS BUDGET IS NOT ENFORCED. Set it on a model, a key, each user or the whole.",
    "enable_jwt_auth|litellm_jwtauth": "tokens are refused until you set `gateway.oidc` and `gateway.teams`.",
    "default_team_.*": "a team's limits go under `gateway.teams`.",
    "access_groups": "give each gateway key its `layers` or `models`.",
    "ssl_.*": "set `ca-file` on the runtime. Certificates are always checked.",
    ".*_pre_call_checks": "not needed. Limits and context windows are always checked.",
}


class Notes:
    """Each remark once, with all the lines that it is about."""

    def __init__(self) -> None:
        self._left: dict[str, set[int]] = {}
        self._changed: dict[str, set[int]] = {}
        self._to_do: dict[str, set[int]] = {}
        self._files: list[str] = []

    def add_file(self, name: str) -> int:
        """Registers a file, and returns the offset to add to its line numbers."""
        self._files.append(name)
        return (len(self._files) - 1) * _LINES_OF_A_FILE

    def not_moved(self, line: int, text: str) -> None:
        self._left.setdefault(text, set()).add(line)

    def changed(self, line: int, text: str) -> None:
        self._changed.setdefault(text, set()).add(line)

    def to_do(self, line: int, text: str) -> None:
        self._to_do.setdefault(text, set()).add(line)

    def sections(self) -> Iterator[tuple[str, list[str]]]:
        for title, remarks in (
            ("Not moved", self._left),
            ("Moved, with a difference", self._changed),
            ("Before you start", self._to_do),
        ):
            if remarks:
                in_order = sorted(remarks.items(), key=lambda remark: min(remark[1]))
                yield title, [self.where(sorted(lines - {0})) + text for text, lines in in_order]

    def where(self, lines: list[int]) -> str:
        """A prefix that names these lines, and the included file of each that has one."""
        places = (divmod(line, _LINES_OF_A_FILE) for line in lines[:_MAX_LINES_NAMED])
        named = ", ".join(f"{line} of {self._files[file]}" if file else str(line) for file, line in places)
        more = f" and {len(lines) - _MAX_LINES_NAMED} more" if len(lines) > _MAX_LINES_NAMED else ""
        return f"line{'s' if len(lines) > 1 else ''} {named}{more}: " if lines else ""


def why_not_moved(key: str) -> str:
    return next((why for keys, why in _REASONS.items() if re.fullmatch(keys, key)), "it has no counterpart.")
