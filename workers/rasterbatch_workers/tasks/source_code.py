"""What a function's code says: its text without layout, and the names that it reads and changes."""

import ast
import dis
import linecache
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_ADDING = {"append", "appendleft", "extend", "add"}
_CHANGING = _ADDING | {"update", "setdefault", "insert", "pop", "popitem", "popleft", "clear"}
_CHANGING |= {"remove", "discard", "move_to_end"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS = (*_ATTRIBUTE_LOADS, *_GLOBAL_LOADS, "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and all the code that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@dataclass
class Usage:
    """How some code uses names. The name of an attribute starts with a dot."""

    globals: set[str] = field(default_factory=set)
    loads: Counter[str] = field(default_factory=Counter)
    additions: Counter[str] = field(default_factory=Counter)
    """How many of the loads only add to a container."""
    assigned: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    """The names whose items are changed in place."""

    @classmethod
    def of(cls, code: CodeType) -> "Usage":
        usage = cls()
        for part in nested(code):
            usage._scan(part, code.co_freevars)
        return usage

    def _scan(self, code: CodeType, outer: tuple[str, ...]) -> None:
        previous = ""
        # The expression `a.b[c]` starts at the same place in the source as `a.b` does.
        loaded_at: dict[object, str] = {}
        for step in dis.get_instructions(code):
            kind, name = step.opname, step.argval
            place = step.positions and (step.positions.lineno, step.positions.col_offset)
            if kind in _ATTRIBUTE_LOADS and name in _CHANGING and previous:
                self.changed.add(previous)
                self.additions[previous] += name in _ADDING
            elif kind in ("STORE_SUBSCR", "DELETE_SUBSCR") and place in loaded_at:
                self.changed.add(loaded_at[place])
            elif kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in outer):
                self.assigned.add(name)
            elif kind == "STORE_ATTR":
                self.assigned.add(f".{name}")
            elif kind in _GLOBAL_LOADS:
                self.globals.add(name)
            if kind in _LOADS:
                previous = loaded_at[place] = f".{name}" if kind in _ATTRIBUTE_LOADS else name
                self.loads[previous] += 1
            elif kind != "EXTENDED_ARG":
                previous = ""


class SourceFile:
    """A module's file or a notebook's cell. It is empty where Python has no source."""

    def __init__(self, filename: str) -> None:
        linecache.checkcache(filename)
        try:
            with warnings.catch_warnings(action="ignore"):  # The import has shown them already.
                self.tree = ast.parse("".join(linecache.getlines(filename)))
                self._compiled = set(
                    nested(compile(self.tree, filename, "exec", dont_inherit=True))
                )
        except (SyntaxError, ValueError):
            self.tree, self._compiled = ast.Module([], []), set()
        self._definitions: dict[tuple[str, int], list[Definition]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Definition):
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
                key = getattr(node, "name", "<lambda>"), first
                self._definitions.setdefault(key, []).append(node)

    def definition(self, code: CodeType) -> Definition | None:
        """Return the source of some code, or None if the file has been edited since its import."""
        found = self._definitions.get((code.co_name, code.co_firstlineno), [])
        if len(found) > 1:
            ends = {(line, column) for _, line, _, column in code.co_positions()}
            bodies = [(node, node.body) for node in found if isinstance(node, ast.Lambda)]
            found = [
                node for node, body in bodies if (body.end_lineno, body.end_col_offset) in ends
            ]
        return found[0] if len(found) == 1 and code in self._compiled else None

    def statements(self, skipped: set[Definition | None]) -> Iterator[ast.stmt]:
        """Yield the simple statements that are outside the `skipped` functions."""
        waiting: list[ast.AST] = [self.tree]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.stmt) and not hasattr(node, "body"):
                yield node
            elif node not in skipped:
                waiting += reversed(list(ast.iter_child_nodes(node)))


def name_in(node: ast.AST) -> str:
    """Return the variable or attribute that an expression names, or takes an item of."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def written_by(statement: ast.stmt) -> set[str]:
    """Return the names that a statement assigns to, or whose items it changes."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            names.add(name_in(node))
        elif isinstance(node, ast.Attribute) and node.attr in _CHANGING:
            names.add(name_in(node.value))
    return names


def text_of(node: object) -> str:
    """Return a syntax tree without docstrings, as text that is the same in each Python release."""
    if isinstance(node, list):
        kept = (each for each in node if not _is_bare_constant(each))
        return f"[{','.join(map(text_of, kept))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    # The fields that a new release adds are empty in code that an older one could run.
    fields = sorted((k, v) for k, v in ast.iter_fields(node) if v is not None and v != [])
    return f"{type(node).__name__}({','.join(f'{k}={text_of(v)}' for k, v in fields)})"


def _is_bare_constant(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def instructions(code: CodeType) -> list[object]:
    """Return what code does, without its line numbers. This differs between Python releases."""
    steps: list[object] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    # A NOP only marks a line, so jumps are counted in the other instructions.
    kept: list[dis.Instruction] = []
    number = {}
    for step in dis.get_instructions(code):
        number[step.offset] = len(kept)
        if step.opname not in ("NOP", "EXTENDED_ARG"):
            kept.append(step)
    for step in kept:
        if step.opcode in dis.hasconst:
            steps.append((step.opname, code.co_consts[step.arg or 0]))
        else:
            steps.append(
                (step.opname, number[step.argval] if step.opcode in dis.hasjrel else step.arg)
            )
    return [*steps, code.co_names, code.co_freevars]
