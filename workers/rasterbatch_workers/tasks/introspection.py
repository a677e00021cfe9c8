"""Importing a user's task function and naming it."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from rasterbatch_workers.core.errors import InputError

Function = Callable[..., Any]


def resolve(task: str | Function) -> Function:
    """Return the task's function, importing it if it is named as `package.module:function`."""
    found: object = task
    if isinstance(task, str):
        try:
            found = pkgutil.resolve_name(task)
        except Exception as error:
            raise InputError(f"cannot import the task {task!r}: {error!r}") from error
    if not callable(found):
        raise InputError(f"--task must name a function, but {task!r} is not callable")
    if inspect.iscoroutinefunction(found):
        raise InputError("a task runs on a thread of its own, so define it without async")
    return found


def takes_dataset(function: Function) -> bool:
    """Return whether a function is of the form (dataset, windows) rather than (window)."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if len(required) > 2 or required != positional[: len(required)] or not parameters:
        raise InputError(f"the task {name_of(function)} must take (window) or (dataset, windows)")
    return len(required) == 2


def innermost(function: Function) -> Any:
    """Return the function inside partials and wrappers, or the class of a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function) if hasattr(function, "__qualname__") else type(function)


def name_of(function: Function) -> str:
    """Return a function's name as `module:qualified_name`, ignoring partials and wrappers."""
    inner = innermost(function)
    return f"{getattr(inner, '__module__', None)}:{inner.__qualname__}"
