"""The exceptions of both packages."""

from enum import StrEnum
from typing import Any, TypedDict

from rasterbatch_workers.core.redaction import redact


class Reason(StrEnum):
    """Why an object failed; the `reason` column of `failures/`."""

    MISSING = "missing"
    DENIED = "denied"
    ARCHIVED = "archived"
    CORRUPT = "corrupt"
    CHANGED = "changed"
    EXPIRED_CREDENTIALS = "expired_credentials"
    THROTTLED = "throttled"
    UNAVAILABLE = "unavailable"
    UNREACHABLE = "unreachable"
    UNSUITABLE = "unsuitable"
    TOO_LARGE = "too_large"
    TASK_ERROR = "task_error"
    CRASHED = "crashed"


class BatchError(Exception):
    """The base of every error that rasterbatch raises on purpose."""

    record: Any = None
    """The run record, where the error ended a run."""


class InputError(BatchError):
    """An option or an input file is wrong; running again unchanged will not help."""


class OutputError(BatchError):
    """Output could not be written; what was written before is intact."""


class RunFailed(BatchError):
    """Some objects of a run failed. `failures/` lists them, and the other results are kept."""


class BudgetSpent(BatchError):
    """One more request would exceed `max_requests` or `max_cost`."""

    def __str__(self) -> str:
        return "stopped before passing the budget; run again to continue, or raise the limit"


class ObjectError(BatchError):
    """One stored object could not be read or computed."""

    region: str = ""
    """The region of the object's bucket, where the store's answer named it."""

    def __init__(self, uri: str, reason: Reason, detail: str) -> None:
        super().__init__(uri, reason, detail)  # Pickle rebuilds an exception from its args.
        self.uri, self.reason, self.detail = uri, reason, detail

    @property
    def means_absent(self) -> bool:
        """Whether this is what a store answers for an object that does not exist."""
        # Without s3:ListBucket, S3 answers 403 for a key that does not exist.
        return self.reason in (Reason.MISSING, Reason.DENIED)

    def __str__(self) -> str:
        return redact(f"{self.uri}: {self.reason}: {self.detail}")


def overwritten(uri: str) -> ObjectError:
    """Return the error for an object that changed while it was being read."""
    return ObjectError(uri, Reason.CHANGED, "it was overwritten while being read")


class Failure(TypedDict):
    """An ObjectError as it is stored in the output, with secrets redacted."""

    uri: str
    reason: str
    message: str


def failure_of(error: ObjectError) -> Failure:
    return Failure(uri=redact(error.uri), reason=error.reason.value, message=redact(error.detail))


def in_one_line(failure: Failure) -> str:
    return "{uri}: {reason}: {message}".format_map(failure).partition("\n")[0]
