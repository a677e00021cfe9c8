"""A user's function as a task: finding it, naming it, and noticing when it has been edited."""

import ast
import functools
import inspect
import pkgutil
import textwrap
from collections.abc import Callable
from typing import Any

from rasterbatch_workers.errors import InputError

Function = Callable[..., Any]


def resolve(task: str | Function) -> Function:
    """Return the task's function, importing it if it is named as `package.module:function`."""
    found: Any = task
    if isinstance(task, str) and ":" in task:
        try:
            found = pkgutil.resolve_name(task)
        except Exception as error:
            raise InputError(f"cannot import the task {task!r}: {error!r}") from error
    if not callable(found):
        raise InputError(f"--task must be stats, chips or package.module:function, not {task!r}")
    if inspect.iscoroutinefunction(found):
        raise InputError("a task runs on a thread of its own, so define it without async")
    return found  # type: ignore[no-any-return]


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


def _innermost(function: Function) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function) if hasattr(function, "__qualname__") else type(function)


def name_of(function: Function) -> str:
    inner = _innermost(function)
    return f"{inner.__module__}:{inner.__qualname__}"


def revision_of(function: Function) -> str:
    """Return text that changes with the function's own code and the plain values bound to it."""
    inner = _innermost(function)
    bound = [*(getattr(inner, "__defaults__", None) or ())]
    bound += (getattr(inner, "__kwdefaults__", None) or {}).values()
    if inspect.isfunction(inner):
        bound += inspect.getclosurevars(inner).nonlocals.values()
    if isinstance(function, functools.partial):
        bound += [*function.args, *function.keywords.values()]
    elif inner is type(function):
        bound += getattr(function, "__dict__", {}).values()
    plain = [value for value in bound if isinstance(value, int | float | str)]
    try:
        code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(inner))))
    except (OSError, TypeError, SyntaxError):
        compiled = getattr(inner, "__code__", None)
        constants = compiled and [c for c in compiled.co_consts if not inspect.iscode(c)]
        code = repr(compiled and (compiled.co_code, compiled.co_names, constants))
    return f"{code}{plain}"
