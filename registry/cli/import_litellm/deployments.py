"""Reads each entry of `model_list` as a runtime and a model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from registry.cli.import_litellm.amounts import budget, call_keys, limit, present
from registry.cli.import_litellm.runtimes import NotMovableError, Target, read_target
from registry.cli.import_litellm.source import Section, Source, placeholder
from registry.models.entry import published_model
from registry.providers.presets import find_provider
from registry.settings.nodes import Node, Pairs

_OTHER_KINDS = re.compile(r"dall-e|gpt-image|imagen|whisper|\btts\b|transcribe|rerank|moderation")
_NUMERIC_OPTIONS = (
    *("temperature", "top_p", "top_k", "repetition_penalty"),
    *("seed", "presence_penalty", "frequency_penalty", "max_tokens"),
)
_LIMITS = {
    "requests-per-minute": "rpm",
    "tokens-per-minute": "tpm",
    "concurrent-calls": "max_parallel_requests",
}
_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached-input": "cache_read_input_token_cost",
    "cache-write": "cache_creation_input_token_cost",
}
_CAPABILITIES = {
    "tool-calling": "supports_function_calling",
    "multimodal": "supports_vision",
    "reasoning": "supports_reasoning",
    "documents": "supports_pdf_input",
}
_SECRET_NAME = re.compile("key|token|secret|pass|auth|credential|signature", re.IGNORECASE)
_PLAIN_WORDS = re.compile(r"(?!sk-)[\w ./-]{0,19}")


class Deployment(NamedTuple):
    """One entry of `model_list`."""

    group: str
    line: int
    target: Target
    model: dict[str, Any]
    """The keys of its `models:` entry, other than `runtime` and `name`."""
    order: Decimal
    """LiteLLM tries the lowest first. Infinite where it is not set."""
    weight: Decimal

    @property
    def rank(self) -> tuple[Decimal, Decimal]:
        return self.order, -self.weight

    def share(self, by: str) -> Decimal | int:
        """`by` is `weight`, or a key of `rate-limit`."""
        return self.weight if by == "weight" else int(self.model.get("rate-limit", {}).get(by, 0))


def read_deployments(source: Source) -> Iterator[Deployment]:
    credentials = {}
    for each in source.root.each("credential_list"):
        credentials[each.text("credential_name")] = values = each.section("credential_values")
        values.discard()
        each.discard()
    for entry in source.root.each("model_list"):
        params, info = entry.section("litellm_params"), entry.section("model_info")
        group = entry.text("model_name")
        try:
            if not group or placeholder(group):
                raise NotMovableError("`model_name` is missing or in a variable.")
            if name := params.text("litellm_credential_name"):
                if name not in credentials:
                    raise NotMovableError("its credential is not in `credential_list`.")
                params.inherit(credentials[name])
            yield _deployment(group, entry, params, info)
        except NotMovableError as reason:
            source.notes.not_moved(entry.line, f"the model {group or 'here'}: {reason}")
            for section in (entry, params, info):
                section.discard()


def _deployment(group: str, entry: Section, params: Section, info: Section) -> Deployment:
    mode, written = info.text("mode"), (params.known_text("model") or "").lower()
    if mode not in (None, "chat", "responses", "embedding") or (not mode and _OTHER_KINDS.search(written)):
        raise NotMovableError("only chat and embedding models are served.")
    target = read_target(params)
    is_embedding = mode == "embedding" or (not mode and "embed" in f"{target.name} {group}".lower())
    limits = {
        ours: limit(params, key) or limit(entry, key) or limit(info, key) for ours, key in _LIMITS.items()
    }
    limits["concurrent-calls"] = limits["concurrent-calls"] or limit(
        entry.source.router, "default_max_parallel_requests"
    )
    model = {
        "type": "embedding" if is_embedding else None,
        "api": "responses" if target.responses_api or mode == "responses" else None,
        "options": _options(params),
        "capabilities": _capabilities(info),
        "price": _price(params, info, is_embedding) or _base_price(params, info, target.provider),
        **call_keys(params),
        "rate-limit": present(limits),
        **budget(params, "max_budget", "budget_duration"),
        "extra-body": _extra_body(params, target.provider),
    }
    order = params.number("order")
    order, weight = Decimal("Infinity") if order is None else order, params.number("weight") or Decimal(0)
    return Deployment(group, entry.line, target, present(model), order, weight)


def _options(params: Section) -> dict[str, Any]:
    options: dict[str, Any] = {key.replace("_", "-"): params.number(key) for key in _NUMERIC_OPTIONS}
    options["max-tokens"] = params.number("max_completion_tokens") or options["max-tokens"]
    return present(
        options | {"stop": params.texts("stop"), "reasoning-effort": params.setting("reasoning_effort")}
    )


def _capabilities(info: Section) -> dict[str, Any]:
    sizes = {
        "context-window": limit(info, "max_input_tokens"),
        "max-output-tokens": limit(info, "max_output_tokens"),
    }
    return present({ours: info.switch(key) for ours, key in _CAPABILITIES.items()} | sizes)


def _price(params: Section, info: Section, is_embedding: bool) -> dict[str, Decimal] | None:
    price = {
        ours: usd * 1_000_000
        for section in (info, params)
        for ours, key in _PRICES.items()
        if (usd := section.number(key)) is not None
    }
    if price and not ("input" in price and ("output" in price or is_embedding)):
        params.source.notes.not_moved(params.line, "a price needs both the input's and the output's.")
        return None
    return price


def _base_price(params: Section, info: Section, provider: str) -> dict[str, Decimal] | None:
    """Today's price of `base_model`, which says what a deployment with a name of its own runs."""
    stated = [(name, section) for section in (info, params) if (name := section.known_text("base_model"))]
    if not stated:
        return None
    (name, section), preset = stated[0], find_provider(provider)
    source = preset and preset.price_source
    model = published_model(source, name.rpartition("/")[2]) if source else None
    if model is None or (row := model.get_prices(datetime.now(UTC))).input_mtok is None:
        section.refuse("base_model", "its price is unknown. Give the model a `price`.")
        return None
    columns = (row.input_mtok, row.output_mtok, row.cache_read_mtok, row.cache_write_mtok)
    section.source.notes.changed(
        section.line_of("base_model"),
        "base_model became a fixed `price`: today's, with no surcharge for a region or a long prompt.",
    )
    return present({ours: getattr(usd, "base", usd) for ours, usd in zip(_PRICES, columns, strict=True)})


def _extra_body(params: Section, provider: str) -> dict[str, Any]:
    node = params.take("extra_body")
    body: dict[str, Any] = _plain(node, "", params.source) if isinstance(node.value, Pairs) else {}
    if node.value is not None and not isinstance(node.value, Pairs):
        params.refuse("extra_body", "it should hold keys and values.")
    if provider == "ollama":
        own = {"keep_alive": _plain(params.take("keep_alive"), "", params.source)}
        body |= present(own | {"options": present({"num_ctx": limit(params, "num_ctx")})})
    return body


def _plain(node: Node, key: str, source: Source) -> Any:
    """The node as JSON. A vendor's field may hold a secret, so only short, harmless texts stay."""
    if isinstance(node.value, Pairs):
        return {name: _plain(child, name, source) for name, child in node.value}
    if isinstance(node.value, tuple):
        return [_plain(child, key, source) for child in node.value]
    if (text := node.value) is None:
        return None
    if node.style == "plain" and re.fullmatch(r"true|false|-?(0|[1-9]\d{0,6})(\.\d+)?", text.lower()):
        return msgspec.json.decode(text.lower())
    if _PLAIN_WORDS.fullmatch(text) and not _SECRET_NAME.search(key) and not placeholder(text):
        return text
    return placeholder(text) or source.hidden(text, f"BODY_{key}", node.line)
