"""The tasks that `--task` can name. A new task needs its own module and one entry here."""

from collections.abc import Callable
from typing import Any

from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.tasks.base import TaskOptions, WindowTask
from rasterbatch_workers.tasks.chips import ChipsTask
from rasterbatch_workers.tasks.function import function_task
from rasterbatch_workers.tasks.stacks import StacksTask
from rasterbatch_workers.tasks.stats import StatisticsTask

TASKS: dict[str, type[WindowTask[Any]]] = {
    task.name: task for task in (StatisticsTask, ChipsTask, StacksTask)
}
OUTPUT_FILES = [task.files for task in TASKS.values() if task.files]
"""The files that any task may have left in an output folder."""


def task_of(stated: str | Callable[..., Any], options: TaskOptions) -> WindowTask[Any]:
    """Return the task for a name, for `package.module:function`, or for a function itself."""
    if isinstance(stated, str) and stated in TASKS:
        return TASKS[stated].from_options(options)
    if callable(stated) or (isinstance(stated, str) and ":" in stated):
        return function_task(stated, options)
    raise InputError(
        f"--task must be {', '.join(TASKS)} or package.module:function, not {stated!r:.200}"
    )
