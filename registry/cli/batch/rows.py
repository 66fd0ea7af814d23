"""One row of a batch: what its fields mean, and what is wrong with it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec

from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError
from registry.core.messages import Message
from registry.core.prompts import read_messages
from registry.settings.problems import near_miss
from registry.settings.schema import TIER_NAME

FIELDS = ("prompt", "messages", "id", "system", "tier", "model", "localonly")
_SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Row(msgspec.Struct, frozen=True, array_like=True):
    """One row of a batch's input, or what is wrong with it."""

    line: int
    id: Any = None
    problem: str | None = None
    prompt: str | list[Any] = ""
    system: str | None = None
    tier: int | str | None = None
    model: str | None = None
    local_only: bool = False

    def messages(self, system: str | None) -> tuple[Message, ...]:
        """The row's own system prompt follows the job's."""
        instructions = "\n\n".join(filter(None, (system, self.system)))
        messages = read_messages(self.prompt)
        return (Message("system", instructions), *messages) if instructions else messages

    def context(self, job: ExecutionContext) -> ExecutionContext:
        """It may choose its own tier or model, and stays under the rules of the job's."""
        own = replace(job, preferred_model=self.model or job.preferred_model, local_only=self.local_only)
        if self.tier:
            own = replace(own, tier=self.tier, analysis_level=None, security_task_type=None)
        return own.within(job, keep_tier_rules=bool(self.tier or self.model))


@lru_cache(1024)
def field_name(key: str) -> str:
    """`Local-Only`, `local_only` and `localOnly` are one name."""
    return re.sub(r"[\s_-]", "", key.casefold())


@lru_cache(1024)
def _looks_like_local_only(key: str) -> bool:
    """Were such a slip ignored like other fields, the row could leave the premises."""
    return near_miss(field_name(key), ["localonly"]) is not None


class RowReader:
    """Turns the named fields of one record into a `Row`."""

    def __init__(self, column: str | None) -> None:
        """A file with its own `column` is somebody's export, where Tier or System mean other things."""
        self.column = column or "prompt"
        fields = FIELDS if column is None else ("id", "localonly")
        self.ignored: dict[str, None] = {}
        """The first few keys that mean nothing here."""
        self._meanings = {name: name for name in fields if name != "prompt"} | {
            field_name(self.column): "prompt"
        }

    def has_prompt(self, keys: Iterable[str]) -> bool:
        return any(self._meanings.get(field_name(key)) in ("prompt", "messages") for key in keys)

    def read(self, line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
        fields: dict[str, Any] = {}
        try:
            for key, value in pairs:
                if value is None or (isinstance(value, str) and not value.strip()):
                    continue
                if (name := self._meanings.get(field_name(key))) in fields:
                    raise InvalidRequestError(f"`{key}` is given twice.")
                if name:
                    fields[name] = value
                elif _looks_like_local_only(key):
                    raise InvalidRequestError(f"`{key}` is unknown. Did you mean `local_only`?")
                elif len(self.ignored) < 12:
                    self.ignored[key[:40] or "(unnamed)"] = None
            return Row(
                line,
                fields.get("id"),
                prompt=self._prompt(fields),
                system=text_field(fields, "system"),
                tier=_tier(fields.get("tier")),
                model=text_field(fields, "model"),
                local_only=_switch(fields.get("localonly", False)),
            )
        except InvalidRequestError as error:
            return Row(line, fields.get("id"), str(error))

    def _prompt(self, fields: dict[str, Any]) -> str | list[Any]:
        if ("prompt" in fields) == ("messages" in fields):
            wrong = "both `{}` and `messages`" if "prompt" in fields else "no `{}` and no `messages`"
            raise InvalidRequestError(f"The row has {wrong.format(self.column)}.")
        if prompt := text_field(fields, "prompt"):
            return prompt
        messages = fields["messages"]
        if isinstance(messages, str):
            messages = decode_json(messages, "`messages`")
        if not isinstance(messages, list):
            raise InvalidRequestError("`messages` must be a list.")
        read_messages(messages)
        return messages


def decode_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequestError(
            f"{what} is not JSON: {str(error).removeprefix('JSON is malformed: ')}."
        ) from None


def text_field(fields: Mapping[str, Any], name: str) -> str | None:
    if not isinstance(value := fields.get(name), str | None):
        raise InvalidRequestError(f"`{name}` must be a string.")
    return value


def _tier(value: object) -> int | str | None:
    if value is None:
        return None
    if isinstance(value, str) and TIER_NAME.fullmatch(value.strip()):
        return value.strip()
    # Spreadsheets and data frames write a column with gaps as 1.0 or 1,0.
    if not (found := re.fullmatch(r"0*([1-9][0-9]{0,5})(?:[.,]0+)?", str(value).strip())):
        raise InvalidRequestError("`tier` must be a tier's name, or a whole number from 1.")
    return int(found[1])


def _switch(value: object) -> bool:
    if (switch := _SWITCH.get(str(value).strip().lower())) is None:
        raise InvalidRequestError("`local_only` must be true or false.")
    return switch
