"""Whether a run that went through its whole work list has succeeded."""

from dataclasses import dataclass, field

from rasterbatch_workers.core.errors import (
    Failure,
    ObjectError,
    Reason,
    RunFailed,
    failure_of,
    in_one_line,
)


def allowed_missing(max_missing: float, objects: int) -> float:
    """Return how many objects may be missing; `max_missing` is a fraction up to 1, else a count."""
    return max_missing * objects if max_missing <= 1 else max_missing


@dataclass(slots=True)
class RunStatus:
    """Counts of objects, and the failures among them."""

    max_missing: float
    done: int
    """Finished by this run or by an earlier one."""
    missing: int = 0
    failed: int = 0
    failures: list[Failure] = field(default_factory=list)

    def add_failure(self, error: ObjectError, objects: int) -> None:
        self.failures.append(failure_of(error))
        if error.reason is Reason.MISSING:
            self.missing += objects
        else:
            self.failed += objects

    @property
    def has_failed(self) -> bool:
        return self.failed > 0 or self.missing > allowed_missing(self.max_missing, self.total)

    def describe(self, failures_uri: str, *, missing: bool) -> str:
        """Return a sentence about the objects that are missing, or about those that failed."""
        example = next(each for each in self.failures if (each["reason"] == "missing") == missing)
        count, verb = (self.missing, "are missing") if missing else (self.failed, "failed")
        return (
            f"{count} of {self.total} object(s) {verb}, such as {in_one_line(example)}; "
            f"see {failures_uri}"
        )

    def raise_if_failed(self, failures_uri: str) -> None:
        if self.failed:
            raise RunFailed(self.describe(failures_uri, missing=False))
        if self.has_failed:
            message = self.describe(failures_uri, missing=True)
            raise RunFailed(f"{message}. That is more than --max-missing allows")

    @property
    def total(self) -> int:
        return self.done + self.missing + self.failed
