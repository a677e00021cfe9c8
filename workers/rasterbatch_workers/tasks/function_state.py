"""Telling the variables that a function changes as it runs from those that configure it.

A cache or a list of calls has another value after each run. Such a variable is described by the
statements that give it its first value. Wherever that is in doubt, its present value counts: work
that is redone needlessly costs less than rows that are kept wrongly.
"""

import ast
import functools
from collections import deque
from collections.abc import Callable, Collection
from types import CodeType, FunctionType

from rasterbatch_workers.tasks.source_code import SourceFile, Usage, name_in, text_of, written_by

_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__", "__init_subclass__")
_CONTAINERS = (list, dict, set, deque)
_CONTAINER_NAMES = {"collections", "Counter", "OrderedDict", "defaultdict", "deque"}
_CONTAINER_NAMES |= {"dict", "list", "set", "int", "float"}


class FunctionState:
    """The state of a task, given all the functions that it can reach."""

    def __init__(
        self,
        task_name: str,
        functions: Collection[FunctionType],
        source: Callable[[str], SourceFile],
        usage: Callable[[CodeType], Usage],
    ) -> None:
        self._task_name, self._source, self._functions = task_name, source, functions
        self._running = _running(task_name, functions, usage)
        self._usages = [usage(function.__code__) for function in self._running]
        self._written = {name for each in self._usages for name in each.assigned | each.changed}

    def origin(self, name: str, value: object) -> list[str] | None:
        """Return the text that stands for a variable's value if it is state, and else None."""
        if name not in self._written:
            return None
        if not any(name in usage.assigned for usage in self._usages):
            if not isinstance(value, _CONTAINERS):
                return None
            if all(usage.loads[name] == usage.additions[name] for usage in self._usages):
                return []  # Nothing reads it.
        statements = self.assignments(name)
        if not statements or self._is_set_by_a_call(name):
            return None
        fixed = all(self._is_fixed(statement, name) for statement in statements)
        return [text_of(statement) for statement in statements] if fixed else None

    def assignments(self, name: str) -> list[ast.stmt]:
        """Return the statements that write to a name, outside the code that the task runs."""
        return self._assignments.get(name, [])

    @functools.cached_property
    def _assignments(self) -> dict[str, list[ast.stmt]]:
        found: dict[str, list[ast.stmt]] = {}
        for statement in self._statements:
            for name in written_by(statement):
                found.setdefault(name, []).append(statement)
        return found

    @functools.cached_property
    def _statements(self) -> list[ast.stmt]:
        codes = [function.__code__ for function in self._running]
        running = {self._source(code.co_filename).definition(code) for code in codes}
        files = map(self._source, dict.fromkeys(f.__code__.co_filename for f in self._functions))
        return [each for file in files for each in file.statements(running)]

    def _is_fixed(self, statement: ast.stmt, name: str) -> bool:
        """Return whether a statement's text alone decides the value that it writes."""
        value = getattr(statement, "value", None) or statement
        used = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
        return used <= _CONTAINER_NAMES | ({name} if isinstance(statement, ast.Expr) else set())

    def _is_set_by_a_call(self, name: str) -> bool:
        """Return whether other code passes arguments to a function that writes to the name."""
        writers = {
            function.__name__
            for function, usage in zip(self._running, self._usages, strict=True)
            if name in usage.assigned | usage.changed
        } - {self._task_name}
        return any(
            (node.args or node.keywords) and name_in(node.func).lstrip(".") in writers
            for statement in self._statements
            for node in ast.walk(statement)
            if isinstance(node, ast.Call)
        )


def _running(
    task_name: str, functions: Collection[FunctionType], usage: Callable[[CodeType], Usage]
) -> list[FunctionType]:
    """Return the functions without the constructors, and without methods that nothing calls."""
    called = {f".{task_name}"}
    running: dict[FunctionType, None] = {}

    def runs(function: FunctionType) -> bool:
        owner, _, name = function.__code__.co_qualname.rpartition(".")
        if name.startswith("__") and name.endswith("__"):
            return name not in _CONSTRUCTORS
        return not owner or owner.endswith(">") or f".{name}" in called

    while added := [each for each in functions if each not in running and runs(each)]:
        running |= dict.fromkeys(added)
        called.update(*(usage(function.__code__).loads for function in added))
    return list(running)
