"""The revision of a function as output folders of version 1 recorded it.

Those folders hold a hash of this text, so nothing here may change.
"""

import ast
import contextlib
import functools
import inspect
import textwrap
from types import CodeType, FunctionType
from typing import Any

from rasterbatch_workers.tasks.introspection import Function, innermost


def first_revision(function: Function) -> str:
    """Return text that changes with a function's code and the plain values bound to it.

    The text also covers the helper functions and upper-case constants that the function uses from
    its own module. Other globals, and the lists and dicts of a closure, are left out, because they
    are assumed to be state that changes as the function runs.
    """
    return _revision(function, set())


def _revision(function: Function, seen: set[int]) -> str:
    inner = innermost(function)
    seen.add(id(inner))
    settings = [*(getattr(inner, "__defaults__", None) or ())]
    settings += (getattr(inner, "__kwdefaults__", None) or {}).values()
    others: list[object] = []
    if isinstance(function, functools.partial):
        settings += [*function.args, *sorted(function.keywords.items())]
    elif inspect.ismethod(function) or inner is type(function):
        others += getattr(getattr(function, "__self__", function), "__dict__", {}).values()
    if inspect.isfunction(inner):
        named = {name: inner.__globals__.get(name) for name in _names(inner.__code__)}
        settings += [value for name, value in named.items() if name.isupper()]
        others += _closure_values(inner)
        others += [value for value in named.values() if inspect.isfunction(value)]
    plain = [_stable_repr(value) for value in settings]
    plain += [
        _stable_repr(value) for value in others if isinstance(value, int | float | str | tuple)
    ]
    helpers = [
        _revision(value, seen)
        for value in others
        if inspect.isfunction(value)
        and value.__module__ == inner.__module__
        and id(innermost(value)) not in seen
    ]
    return f"{_code_of(inner)}{plain}{helpers}"


def _names(code: CodeType) -> list[str]:
    nested = (name for part in code.co_consts if inspect.iscode(part) for name in _names(part))
    return [*code.co_names, *nested]


def _closure_values(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            values.append(cell.cell_contents)
    return values


def _stable_repr(value: object) -> str:
    """Return a plain value as text that is the same in every process; "?" for any other."""
    match value:
        case None | int() | float() | str() | bytes():
            return repr(value)
        case list() | tuple():
            return f"[{','.join(map(_stable_repr, value))}]"
        case set() | frozenset():
            return f"{{{','.join(sorted(map(_stable_repr, value)))}}}"
        case dict():
            return _stable_repr(list(value.items()))
        case CodeType():
            return _stable_repr([value.co_code, value.co_names, value.co_consts])
    return "?"


def _code_of(definition: Any) -> str:
    # The source of a lambda is its whole line, which may hold other lambdas and options.
    if definition.__name__ != "<lambda>":
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(definition))))
    return _stable_repr(getattr(definition, "__code__", None))
