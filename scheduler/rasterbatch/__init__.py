"""Async batch work-list scheduler for rasters on object storage."""

from typing import TYPE_CHECKING, Any

from rasterbatch.api import (
    aiter_windows,
    arun,
    build_manifest,
    iter_windows,
    list_units,
    plan,
    reconcile_manifest,
    run,
    tune,
)
from rasterbatch.jobfiles import load_job
from rasterbatch.options import Options
from rasterbatch.records.record import RunRecord
from rasterbatch_workers.errors import (
    BatchError,
    BudgetSpent,
    InputError,
    ObjectError,
    OutputError,
    RunFailed,
)

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.window import Frame, Window

__all__ = [
    "BatchError",
    "BudgetSpent",
    "Frame",
    "InputError",
    "ObjectError",
    "Options",
    "OutputError",
    "RunFailed",
    "RunRecord",
    "Window",
    "aiter_windows",
    "arun",
    "build_manifest",
    "iter_windows",
    "list_units",
    "load_job",
    "plan",
    "reconcile_manifest",
    "run",
    "tune",
]
# These load NumPy or GDAL, which `import rasterbatch` and `--help` should not wait for.
_LAZY = {
    "Frame": "rasterbatch_workers.tasks.window",
    "Window": "rasterbatch_workers.tasks.window",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)
