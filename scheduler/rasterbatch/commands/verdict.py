"""Whether a run that went through its whole work list has succeeded."""

from rasterbatch.records.record import RunRecord
from rasterbatch.records.recorder import Recorder, in_one_line
from rasterbatch_workers.errors import RunFailed


def _considered(record: RunRecord) -> int:
    objects = record["objects"]
    return objects["ok"] + objects["skipped"] + objects["missing"] + objects["failed"]


def _example(record: RunRecord, *, missing: bool) -> str:
    failure = next(each for each in record["failures"] if (each["reason"] == "missing") == missing)
    return in_one_line(failure)


def allowed_missing(max_missing: float, objects: int) -> float:
    """Return how many objects may be gone; `max_missing` is a share up to 1 and a count above."""
    return max_missing * objects if max_missing <= 1 else max_missing


def has_failed(record: RunRecord, max_missing: float) -> bool:
    objects = record["objects"]
    too_many = objects["missing"] > allowed_missing(max_missing, _considered(record))
    return too_many or objects["failed"] > 0


def judge(recorder: Recorder, max_missing: float, failures_uri: str) -> None:
    """Raise RunFailed if the run has failed, and warn of the missing objects that it tolerates."""
    record = recorder.record
    failed, missing = record["objects"]["failed"], record["objects"]["missing"]
    of_all, see = f"of {_considered(record)} object(s)", f"see {failures_uri}"
    if missing:
        message = f"{missing} {of_all} are missing, such as {_example(record, missing=True)}; {see}"
        if not failed and has_failed(record, max_missing):
            raise RunFailed(f"{message}. That is more than --max-missing allows")
        recorder.warn("objects_missing", message)
    if failed:
        raise RunFailed(
            f"{failed} {of_all} failed, such as {_example(record, missing=False)}; {see}"
        )
