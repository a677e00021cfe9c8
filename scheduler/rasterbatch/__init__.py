"""Async batch work-list scheduler for rasters on object storage."""

from typing import TYPE_CHECKING, Any

from rasterbatch.api import (
    aiter_windows,
    arun,
    build_manifest,
    export,
    iter_stacks,
    iter_windows,
    list_units,
    open_results,
    plan,
    plot,
    reconcile_manifest,
    run,
    tune,
)
from rasterbatch.jobfiles import load_job
from rasterbatch.options import Options
from rasterbatch.records.record import RunRecord
from rasterbatch_workers.core.errors import (
    BatchError,
    BudgetSpent,
    InputError,
    ObjectError,
    OutputError,
    RunFailed,
)

if TYPE_CHECKING:
    from rasterbatch.environment.doctor import check_environment
    from rasterbatch.environment.settings import platform_settings
    from rasterbatch.records.history import (
        compare_runs,
        list_runs,
        run_metrics,
        run_report,
        show_run,
    )
    from rasterbatch.results.opened import Results
    from rasterbatch_workers.storage.s3.access import S3Options
    from rasterbatch_workers.tasks.window import Frame, Window

__all__ = [
    "BatchError",
    "BudgetSpent",
    "Frame",
    "InputError",
    "ObjectError",
    "Options",
    "OutputError",
    "Results",
    "RunFailed",
    "RunRecord",
    "S3Options",
    "Window",
    "aiter_windows",
    "arun",
    "build_manifest",
    "check_environment",
    "compare_runs",
    "export",
    "iter_stacks",
    "iter_windows",
    "list_runs",
    "list_units",
    "load_job",
    "open_results",
    "plan",
    "platform_settings",
    "plot",
    "reconcile_manifest",
    "run",
    "run_metrics",
    "run_report",
    "show_run",
    "tune",
]
# These load asyncio, NumPy or GDAL, which `import rasterbatch` and `--help` should not wait for.
_LAZY = {
    "Frame": "rasterbatch_workers.tasks.window",
    "Results": "rasterbatch.results.opened",
    "Window": "rasterbatch_workers.tasks.window",
    "S3Options": "rasterbatch_workers.storage.s3.access",
    "check_environment": "rasterbatch.environment.doctor",
    "compare_runs": "rasterbatch.records.history",
    "list_runs": "rasterbatch.records.history",
    "platform_settings": "rasterbatch.environment.settings",
    "run_metrics": "rasterbatch.records.history",
    "run_report": "rasterbatch.records.history",
    "show_run": "rasterbatch.records.history",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)
