"""One row of a batch: what its fields mean, and what is wrong with it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import msgspec

from registry.cli import terminal
from registry.cli.batch.openai_rows import read_request_row
from registry.cli.records import (
    Record,
    decode_json,
    decoded_cell,
    field_name,
    read_records,
    switch_field,
    text_field,
)
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError
from registry.core.messages import Message
from registry.core.prompts import read_messages
from registry.settings.problems import near_miss
from registry.settings.protections import read_terms
from registry.settings.schema import TIER_NAME

_FIELDS = ("messages", "id", "system", "tier", "model", "local_only", "identifiers")
_MAX_IGNORED_KEYS = 12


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
    extras: dict[str, Any] = {}
    """Its `identifiers`, and from OpenAI's batch format its `model` and `options`."""

    def stored(self) -> tuple[Any, ...]:
        """Its fields, for a job's digest. Empty `extras` are left out, as the format requires."""
        fields = msgspec.structs.astuple(self)
        return fields if self.extras else fields[:-1]

    def options(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """The row's own options, less those that the command sets."""
        return {key: value for key, value in self.extras.get("options", {}).items() if job.get(key) is None}

    def messages(self, system: str | None) -> tuple[Message, ...]:
        """The messages to send. The row's own system prompt follows the job's."""
        instructions = "\n\n".join(filter(None, (system, self.system)))
        messages = read_messages(self.prompt)
        return (Message("system", instructions), *messages) if instructions else messages

    def context(self, job: ExecutionContext) -> ExecutionContext:
        """The row's context: its own tier or model, if any, under the rules of the job's."""
        # OpenAI's format makes each row name a model, so there the command's choice wins.
        model = self.model or (job.preferred_model if job.chooses else self.extras.get("model"))
        known = self.extras.get("identifiers", ())
        own = replace(job, preferred_model=model, local_only=self.local_only, identifiers=known)
        if self.tier:
            own = replace(own, tier=self.tier, analysis_level=None, security_task_type=None)
        return own.within(job, keep_tier_rules=bool(self.tier or self.model))


@lru_cache(1024)
def _protection_like(key: str) -> str | None:
    """The protection that this key misspells. Were it ignored like other keys, the row could leave."""
    # A column named Identifier is more likely the row's ID.
    return (
        None if field_name(key) == "identifier" else near_miss(field_name(key), ["local_only", "identifiers"])
    )


class RowReader:
    """Turns the records of one file into rows."""

    def __init__(self, column: str | None) -> None:
        """A file with its own `column` is somebody's export, where Tier or System mean other things."""
        self._column = column or "prompt"
        self._prompt_columns = (column,) if column else ("prompt", "messages")
        fields = ("id", "local_only", "identifiers") if column else _FIELDS
        self._meanings = {field_name(name): name for name in fields} | {field_name(self._column): "prompt"}
        self._ignored: dict[str, None] = {}

    def records(self, path: Path) -> Iterator[Record]:
        return read_records(path, self._prompt_columns, " Choose the prompt's with --column.")

    def read(self, record: Record) -> Row:
        if record.problem:
            return Row(record.line, problem=record.problem)
        fields: dict[str, Any] = {}
        extras: dict[str, Any] = {}
        try:
            pairs = record.fields
            if isinstance((given := dict(pairs)).get("body"), dict) and "custom_id" in given:
                fields["id"] = given["custom_id"]
                pairs, extras = read_request_row(given)
            for key, value in pairs:
                if (name := self._meanings.get(field_name(key))) in fields:
                    raise InvalidRequestError(f"`{key}` is given twice.")
                if name:
                    fields[name] = value
                elif meant := _protection_like(key):
                    raise InvalidRequestError(f"`{key}` is unknown. Did you mean `{meant}`?")
                elif len(self._ignored) < _MAX_IGNORED_KEYS:
                    self._ignored[key[:40] or "(unnamed)"] = None
            if "identifiers" in fields:
                extras["identifiers"] = _identifiers(fields["identifiers"])
            return Row(
                record.line,
                fields.get("id"),
                prompt=self._prompt(fields),
                system=text_field(fields, "system"),
                tier=_tier(fields.get("tier")),
                model=text_field(fields, "model"),
                local_only=switch_field(fields, "local_only"),
                extras=extras,
            )
        except InvalidRequestError as error:
            return Row(record.line, fields.get("id"), str(error))

    def note_ignored_keys(self) -> None:
        if self._ignored:
            terminal.note(f"Not sent to the model: {', '.join(self._ignored)}")

    def _prompt(self, fields: dict[str, Any]) -> str | list[Any]:
        if "prompt" in fields and "messages" in fields:
            raise InvalidRequestError(f"The row has both `{self._column}` and `messages`.")
        if "prompt" not in fields and "messages" not in fields:
            raise InvalidRequestError(f"The row has no `{self._column}` and no `messages`.")
        if prompt := text_field(fields, "prompt"):
            return prompt
        messages = fields["messages"]
        if isinstance(messages, str):
            messages = decode_json(messages, "`messages`")
        if not isinstance(messages, list):
            raise InvalidRequestError("`messages` must be a list.")
        read_messages(messages)
        return messages


def _identifiers(value: Any) -> list[str]:
    value = decoded_cell(value)
    texts = read_terms(value, is_item=False) if isinstance(value, str) else value
    if not isinstance(texts, list) or texts in (["mask"], ["keep-local"], ["keep_local"]):
        raise InvalidRequestError("`identifiers` must be a list of the texts to hide.")
    return [str(text) for text in texts]


def _tier(value: object) -> int | str | None:
    if value is None:
        return None
    if isinstance(value, str) and TIER_NAME.fullmatch(value.strip()):
        return value.strip()
    # Spreadsheets and data frames write a column with gaps as 1.0 or 1,0.
    if not (found := re.fullmatch(r"0*([1-9][0-9]{0,5})(?:[.,]0+)?", str(value).strip())):
        raise InvalidRequestError("`tier` must be a tier's name, or a whole number from 1.")
    return int(found[1])


class Spool:
    """A checked copy of the input on disk, so that memory does not grow with its size."""

    def __init__(self, file: IO[bytes], rows: Iterable[Row]) -> None:
        self._file = file
        self.count, digest = 0, sha256()
        for row in rows:
            encoded = msgspec.json.encode(row.stored()) + b"\n"
            file.write(encoded)
            digest.update(encoded)
            self.count += 1
        if not self.count:
            raise InvalidRequestError("it has no rows.")
        self.digest = digest.hexdigest()

    def rows(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Row]]:
        """Yields the wanted rows with their numbers from 1. Only one reading may run at a time."""
        self._file.seek(0)
        for number, encoded in enumerate(self._file, 1):
            if wanted(number):
                yield number, msgspec.json.decode(encoded, type=Row)
