"""What pipelines raise.

PipelineError, for a bad definition, input or run ID
├── RunChangedError
├── RunHeldError
└── RunStoppedError
ReceiptError, for a file that is no receipt or a key that cannot be used
└── ReceiptMismatchError
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from registry.core.errors import RegistryError

if TYPE_CHECKING:
    from registry.pipeline.receipt import Receipt


class PipelineError(RegistryError):
    """A pipeline is wrongly defined, or its run cannot go on."""

    error_kind = "pipeline"


class RunChangedError(PipelineError):
    """The run began under another definition or input."""

    error_kind = "run_changed"


class RunHeldError(PipelineError):
    """Someone else is running it."""

    error_kind = "run_held"


class RunStoppedError(PipelineError):
    """A step did not finish, and `error_kind` says why. The same run ID resumes there."""

    receipt: Receipt


class ReceiptError(RegistryError):
    """A receipt cannot be read."""

    error_kind = "receipt"


class ReceiptMismatchError(ReceiptError):
    """A receipt does not agree with its own hashes or signature."""

    error_kind = "receipt_mismatch"
