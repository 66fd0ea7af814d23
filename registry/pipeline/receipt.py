"""What a run did, in a form that can be checked. It holds no prompt, answer or result."""

from __future__ import annotations

import hmac
import json
import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from registry.core.errors import RegistryError
from registry.pipeline.values import canonical, digest, tagged
from registry.settings.variables import visible_variables

VERSION = 1
KEY_VARIABLE = "MODELREG_RECEIPT_KEY"
MIN_KEY_LENGTH = 16
MAX_KEY_BYTES = 2**16
MAX_RECEIPT_BYTES = 64 * 2**20


class ReceiptError(RegistryError):
    """A file is no receipt, or a key cannot be used."""

    error_kind = "receipt"


class ReceiptMismatchError(ReceiptError):
    """A receipt does not agree with its own hashes or signature."""

    error_kind = "receipt_mismatch"


class _Record(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a receipt. No field has a default or may be added, so all that a file says is checked."""


class Step(_Record, frozen=True):
    """One step, as a receipt lists it."""

    name: str
    model: str | None
    """Who answered its last call."""
    output_hash: str
    attempts: int
    started_at: str
    ended_at: str


class Switch(_Record, frozen=True):
    """A change of model, as a receipt lists it."""

    position: int
    """How many steps had finished before it."""
    step: str
    from_model: str
    to_model: str
    cause: str


class RejectedTransition(_Record, frozen=True):
    """A move between steps that the pipeline did not allow."""

    position: int
    from_step: str
    to_step: str | None
    """`None` unless it names a step: anything else may be a model's words."""


class Stop(_Record, frozen=True):
    """Why a run ended before its last step."""

    position: int
    step: str
    error_kind: str


class Receipt(_Record, frozen=True):
    """The record of a run, which can be checked and signed."""

    version: int
    pipeline: str
    run_id: str
    status: Literal["completed", "stopped"]
    final_model: str | None
    steps: tuple[Step, ...]
    switches: tuple[Switch, ...]
    rejected_transitions: tuple[RejectedTransition, ...]
    stops: tuple[Stop, ...]
    trace_hash: str
    receipt_hash: str
    signature: str | None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Receipt:
        return cls.from_json(_read(path, MAX_RECEIPT_BYTES))

    @classmethod
    def from_json(cls, text: str | bytes) -> Receipt:
        """Checks the form alone. `verify` checks the content."""
        try:
            fields = json.loads(text, object_pairs_hook=_without_repeats)
            version = fields.get("version") if isinstance(fields, dict) else None
            if isinstance(version, int) and version != VERSION:
                raise ReceiptError(f"This modelreg reads receipts of version {VERSION}, not {version!s:.20}.")
            canonical(fields)  # What cannot be hashed is refused here.
            return msgspec.convert(fields, cls)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ReceiptError(f"This is not a receipt: {error!s:.200}") from None

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=2)

    def sealed(self) -> Receipt:
        traced = structs.replace(self, trace_hash=trace_hash(self.steps))
        return structs.replace(traced, receipt_hash=digest("receipt", traced._content()))

    def signed(self, key: str) -> Receipt:
        self.verify()
        return structs.replace(self, signature=self._signature(key))

    def verify(self, key: str | None = None) -> None:
        """Raises `ReceiptMismatchError`. With a key, only a receipt signed by that key passes."""
        sealed, signature = self.sealed(), None if key is None else self._signature(key)
        if sealed.trace_hash != self.trace_hash:
            raise ReceiptMismatchError(
                f"trace_hash does not match the steps, which give {sealed.trace_hash}."
            )
        if sealed.receipt_hash != self.receipt_hash:
            raise ReceiptMismatchError("receipt_hash does not match: a field was changed after the run.")
        if signature is None:
            return
        if self.signature is None:
            raise ReceiptMismatchError("A key was given, but the receipt is not signed.")
        if not hmac.compare_digest(signature.encode(), self.signature.encode()):
            raise ReceiptMismatchError("The signature does not match: another key, or a changed receipt.")

    def _content(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        del fields["receipt_hash"], fields["signature"]
        return fields

    def _signature(self, key: str) -> str:
        return signature("signature", self._content(), key)


def signature(purpose: str, value: object, key: str) -> str:
    """Signs a JSON value: a receipt, or the head of the audit chain. Neither can pass for the other."""
    secret = _checked_key(key, "The receipt key").encode(errors="surrogateescape")
    return "hmac-sha256:" + hmac.new(secret, tagged(purpose, value), sha256).hexdigest()


def configured_key(environ: Mapping[str, str] | None = None) -> str | None:
    """The signing key, if it is set. An empty one is an error, so a lost secret turns off no check."""
    if environ is None:
        environ = visible_variables()
    return _checked_key(environ[KEY_VARIABLE], KEY_VARIABLE) if KEY_VARIABLE in environ else None


def read_key(path: Path) -> str:
    try:
        return _checked_key(_read(path, MAX_KEY_BYTES).decode("utf-8-sig"), f"The key in {path}")
    except UnicodeDecodeError:
        raise ReceiptError(f"{path} is not UTF-8 text. `openssl rand -hex 32` makes a key.") from None


def trace_hash(steps: Sequence[Step]) -> str:
    return _root([canonical([step.name, step.output_hash]) for step in steps]).hex()


def _root(leaves: Sequence[bytes]) -> bytes:
    """The Merkle tree of RFC 6962, in which no leaf can pass for a branch."""
    if len(leaves) < 2:
        return sha256(b"\x00" + leaves[0] if leaves else b"").digest()
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return sha256(b"\x01" + _root(leaves[:split]) + _root(leaves[split:])).digest()


def _read(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ReceiptError(f"{path} can't be read: {error.strerror}.") from None
    if len(data) > limit:
        raise ReceiptError(f"{path} is over the limit of {limit:,} bytes.")
    return data


def _checked_key(key: str, name: str) -> str:
    if len(key := key.strip()) < MIN_KEY_LENGTH:
        raise ReceiptError(f"{name} must have at least {MIN_KEY_LENGTH} characters.")
    return key


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, of which one value could be shown and the other checked."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {name!r} is repeated")
        fields[name] = value
    return fields
