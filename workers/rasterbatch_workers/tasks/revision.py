"""Detecting that a user's function, or anything in its module that it can reach, was edited."""

import ast
import contextlib
import copyreg
import functools
import hashlib
import inspect
import os
import pkgutil
import random
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from rasterbatch_workers.tasks.function_state import FunctionState
from rasterbatch_workers.tasks.introspection import Function, innermost
from rasterbatch_workers.tasks.source_code import SourceFile, Usage, instructions, text_of

_PLAIN = (type(None), bool, float, complex, str, type(...))
_RANDOM = (random.Random, np.random.RandomState)
_CLASS_CACHES = ("_abc_impl", "_value2member_map_")
_PICKLE_PROTOCOL = 4
_ARRAY_ITEMS = 2**20


class _Opaque(Exception):
    """An object, such as a lock or a connection, has no value that lasts beyond its process."""


def revision_of(function: Function) -> str:
    """Return a hash of the code and the values that a function can reach in its own module.

    It is the same in every process. Functions and classes of other modules count by name alone.
    """
    try:
        # The first walk finds the code, which shows the second walk which variables are state.
        survey = _Walk(function, None)
        survey.digest()
        return _Walk(function, survey).digest()
    except RecursionError:
        return uuid.uuid4().hex  # A value is nested too deeply to compare, so it counts as edited.


class _Walk:
    """One visit to everything that a task can reach."""

    def __init__(self, task: Function, survey: "_Walk | None") -> None:
        self._task, inner = task, innermost(task)
        self._modules: set[str | None] = {"__main__", getattr(inner, "__module__", None)}
        self._source, self._usage = functools.cache(SourceFile), functools.cache(Usage.of)
        self._state: FunctionState | None = None
        if survey:
            self._modules, self._source = survey._modules, survey._source
            name = getattr(inner, "__name__", "")
            self._state = FunctionState(name, survey._functions, self._source, self._usage)
        self._functions: dict[FunctionType, None] = {}
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._seen: dict[int, tuple[object, str]] = {}
        self._library_depth = 0
        self._in_task = True
        self._statements_known = False

    def digest(self) -> str:
        task = self._value(self._task)
        self._in_task = False
        found: dict[tuple[int, str], str] = {}
        while self._globals:
            scope, name = self._globals.pop()
            if name in scope and (id(scope), name) not in found:
                found[id(scope), name] = self._global(scope, name)
        return _hash(task, *sorted(found.values()))

    def _global(self, scope: dict[str, Any], name: str) -> str:
        if name == "__file__":  # A project is the same wherever it is checked out.
            return name
        statements = self._state.assignments(name) if self._state else []
        self._statements_known = bool(statements)
        self._library_depth += 1
        try:
            return self._variable(name, scope[name])
        except _Opaque:
            pass
        finally:
            self._library_depth -= 1
        # The statements that made an object stand in for the parts that cannot be seen.
        nodes = (node for statement in statements for node in ast.walk(statement))
        self._globals += [(scope, node.id) for node in nodes if isinstance(node, ast.Name)]
        return _hash(self._variable(name, scope[name]), *map(text_of, statements))

    def _variable(self, name: str, value: object) -> str:
        origin = self._state.origin(name, value) if self._state else None
        return _hash(name, self._value(value)) if origin is None else _hash(name, "state", *origin)

    def _attributes(self, attributes: Mapping[str, object]) -> list[str]:
        return sorted(self._variable(f".{name}", value) for name, value in attributes.items())

    def _value(self, value: object) -> str:
        if type(value) in _PLAIN:
            return ascii(value)
        if type(value) is int:
            return hex(value)  # Python refuses to write a very large number in decimal.
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        # The object is kept, so that no other object gets its id.
        self._seen[id(value)] = value, f"cycle to {_name(type(value))}"
        try:
            digest = _hash(
                self._value(type(value)) if type(value) is not type else "", *self._parts(value)
            )
        except _Opaque:
            if self._library_depth:
                del self._seen[id(value)]
                raise
            digest = _name(type(value))
        self._seen[id(value)] = value, digest
        return digest

    def _parts(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if kind in (list, tuple):
            return map(self._value, value)
        if kind in (dict, MappingProxyType):
            return [self._value(each) for pair in list(value.items()) for each in pair]
        if isinstance(value, set | frozenset):
            return sorted(map(self._value, value))
        if kind in (bytes, bytearray):
            return [hashlib.blake2b(value).hexdigest()]
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value) if kind.__module__ in self._modules else self._foreign(value)

    def _array(self, value: Any) -> list[str]:
        if isinstance(value, np.ma.MaskedArray):
            return [*self._array(value.data), *self._array(np.ma.getmaskarray(value))]
        array, digest = np.asarray(value), hashlib.blake2b()
        layout = [str(array.dtype), str(array.shape)]
        if array.dtype.kind not in "biufcmMSU":
            return [*layout, self._value(array.tolist())]
        for start in range(0, array.size if self._state else 0, _ARRAY_ITEMS):
            digest.update(array.flat[start : start + _ARRAY_ITEMS].tobytes())
        return [*layout, digest.hexdigest()]

    def _is_own(self, definition: FunctionType | type) -> bool:
        """Return whether a function or class is the user's, and if so follow its module too."""
        module = definition.__module__
        is_new = module not in self._modules and not _is_library(module)
        # A callback or a decorated function shows which module the task was put together in.
        if is_new and (self._in_task or not _is_importable(definition)):
            self._modules.add(module)
        return module in self._modules

    def _function(self, function: FunctionType) -> list[str]:
        code, scope, cells = function.__code__, function.__globals__, _closure(function)
        # `functools.wraps` gives a library's wrapper the module of the function that it wraps.
        home = scope.get("__name__")
        if not self._is_own(function) or (home not in self._modules and _is_library(home)):
            settings = (*_PLAIN, int, tuple, FunctionType, functools.partial)
            held = [value for value in cells.values() if isinstance(value, settings)]
            held += [vars(function).get(name) for name in ("__wrapped__", "registry")]
            return [_name(function), *map(self._value, held)]
        self._functions[function] = None
        usage, definition = self._usage(code), self._source(code.co_filename).definition(code)
        names = set(usage.globals)
        # A module that imports itself reads its variables as attributes.
        if home in code.co_names or any(
            scope.get(n, 0) is sys.modules.get(home or "") for n in names
        ):
            names |= {name.lstrip(".") for name in (*usage.loads, *code.co_names)}
        if names & {"globals", "eval"} or ".modules" in usage.loads:
            names |= {name for name in scope if not name.startswith("__")}
        self._globals += [(scope, name) for name in sorted(names)]
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        if definition and not any(isinstance(n, ast.Name) for n in ast.walk(definition.args)):
            # The source spells out these defaults, so one that serves as a cache can be left out.
            defaults = {
                name: value for name, value in defaults.items() if name not in usage.changed
            }
        if code.co_qualname.startswith("__create_fn__."):  # Python wrote it for a dataclass.
            text = str(code.co_varnames[: code.co_argcount])
        else:
            text = text_of(definition) if definition else self._value(code)
        return [
            text,
            self._value(defaults),
            *(self._variable(name, value) for name, value in cells.items()),
            *self._attributes(vars(function)),
        ]

    def _class(self, kind: type) -> list[str]:
        if not self._is_own(kind):
            return [_name(kind)]
        members = {
            name: value
            for name, value in vars(kind).items()
            # Python keeps records of its own under such names, and they differ between releases.
            if not ((name.startswith("__") and name.endswith("__")) or name in _CLASS_CACHES)
            or isinstance(value, FunctionType | staticmethod | classmethod)
        }
        return [kind.__qualname__, self._value(kind.__bases__), *self._attributes(members)]

    def _instance(self, value: Any) -> list[str]:
        """Describe an instance of one of the user's classes."""
        kind, state = type(value), object.__getstate__(value)
        attributes: dict[str, object] = {}
        for part in state if isinstance(state, tuple) else (state,):
            attributes |= part or {}
        for name in list(attributes):
            if isinstance(inspect.getattr_static(kind, name, None), functools.cached_property):
                del attributes[name]
        bases = (base for base in (dict, list, tuple, int, float, bytes) if isinstance(value, base))
        items = [self._value(base(value)) for base in bases]
        text = str.__str__(value) if isinstance(value, str) else ""
        return [text, *items, *self._attributes(attributes)]

    def _foreign(self, value: Any) -> list[str]:
        """Describe an object of Python's or of another module."""
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, os.PathLike):
            return [ascii(os.fspath(value))]
        # Each draw changes a generator, so the statement that seeds it counts where it is known.
        if isinstance(value, _RANDOM) and self._statements_known:
            raise _Opaque
        if (parts := _held_by(value)) is not None:
            return list(map(self._value, parts))
        self._library_depth += 1
        try:
            return list(map(self._value, _reduced(value)))
        finally:
            self._library_depth -= 1


def _held_by(value: Any) -> list[object] | None:
    """Return what a method or a wrapper holds, or None for any other object."""
    match value:
        case CodeType():
            return instructions(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial() | functools.partialmethod():
            return [value.func, value.args, sorted(value.keywords.items())]
        case property():
            return [value.fget, value.fset]
        case functools.cached_property():
            return [value.func]
        case functools.singledispatchmethod():
            return [value.dispatcher]
        case np.vectorize():
            return [value.pyfunc, value.otypes]
        case np.random.Generator():  # Its state moves on with each draw, but its seed stays.
            return [getattr(value.bit_generator.seed_seq, "state", None)]
    wraps = inspect.getattr_static(value, "__wrapped__", None) is not None
    return [value.__wrapped__] if wraps else None


def _reduced(value: Any) -> list[object]:
    """Return the parts from which pickle would rebuild an object."""
    if isinstance(value, Iterator | type(os.environ)):
        raise _Opaque
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts: Any = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception as error:
        raise _Opaque from error
    if isinstance(parts, str):
        return [parts]
    return [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            values[name] = cell.cell_contents
    return values


def _is_library(module: str | None) -> bool:
    if (module or "").partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return "-packages" in file or file.startswith(sysconfig.get_path("purelib"))


def _is_importable(definition: FunctionType | type) -> bool:
    if definition.__module__ not in sys.modules:
        return False
    try:
        found = pkgutil.resolve_name(f"{definition.__module__}:{definition.__qualname__}")
    except (AttributeError, ValueError):
        return False
    return inspect.unwrap(found) is inspect.unwrap(definition)


def _name(definition: FunctionType | type) -> str:
    """Return a name without private modules, between which libraries move their code."""
    modules = (part for part in str(definition.__module__).split(".") if not part.startswith("_"))
    return f"{'.'.join(modules)}:{definition.__qualname__}"


def _hash(*parts: str) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(f"{len(part)}:{part}".encode(errors="backslashreplace"))
    return digest.hexdigest()
