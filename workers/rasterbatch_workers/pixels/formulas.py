"""Parsing and evaluating band formulas, which cannot run arbitrary code.

Text is parsed by `ast` and walked against an allow-list; it is never handed to `eval`.
"""

import ast
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import InputError

MAX_LENGTH = 2000
MAX_DEPTH = 100
MAX_NEAR_METRES = 10_000
_BAND = re.compile(r"b([1-9][0-9]*)")
Array = NDArray[Any]


class Band(NamedTuple):
    """A band, counted from 1, of a named asset or (with "") of a single object."""

    asset: str
    number: int


class Near(NamedTuple):
    """A call of `near()`. Its value depends on other pixels, so the caller computes it."""

    test: "Formula"
    metres: float


Term = Band | Near
Precision = type[np.float32] | type[np.float64]
Step = Callable[[Mapping[Term, Array], Precision], Array]
Operation = Callable[..., Array]
"""A function that takes the floating-point precision to work in, followed by the operands."""


@dataclass(frozen=True, slots=True)
class Formula:
    """A validated expression. `text` is normalised, so spacing does not affect equality."""

    text: str
    terms: tuple[Term, ...]
    """The values that `evaluate` needs."""

    @property
    def nears(self) -> tuple[Near, ...]:
        return tuple(term for term in self.terms if isinstance(term, Near))

    @property
    def bands(self) -> tuple[Band, ...]:
        """Every band that the formula uses, including those in the tests of `near()`."""
        used = (term.test.bands if isinstance(term, Near) else [term] for term in self.terms)
        return tuple(dict.fromkeys(itertools.chain.from_iterable(used)))

    @property
    def assets(self) -> set[str]:
        """The assets that the formula names; a plain band such as b4 names none."""
        return {band.asset for band in self.bands if band.asset}

    @classmethod
    def parse(cls, text: str) -> "Formula":
        """Return the formula, or raise InputError naming the part that is not allowed."""
        if len(text) > MAX_LENGTH:
            raise InputError(f"a formula may have at most {MAX_LENGTH} characters")
        try:
            formula = _formula(ast.parse(text.strip(), mode="eval").body, MAX_DEPTH)
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
            cause = error.msg if isinstance(error, SyntaxError) else str(error)
            raise InputError(f"bad formula {text!r}: {cause}") from error
        if not formula.terms:
            raise InputError(f"bad formula {text!r}: it uses no band")
        return formula

    @classmethod
    def of_band(cls, band: Band) -> "Formula":
        """Return the formula that is just this band of an asset."""
        return cls(f"{band.asset!r}.b{band.number}", (band,))

    def substitute(self, meanings: tuple[tuple[Band, "Formula"], ...]) -> "Formula":
        """Return the formula with each of these bands replaced by another formula."""
        return _substituted(self.text, meanings)

    def evaluate(self, values: Mapping[Term, Array]) -> Array:
        """Return the values, with NaN where arithmetic has no finite answer."""
        with np.errstate(all="ignore"):
            return _finite(_compiled(self.text)(values, np.float64))


def _formula(tree: ast.expr, levels: float) -> Formula:
    terms: list[Term] = []
    _compile(tree, terms, levels)
    return Formula(ast.unparse(tree), tuple(dict.fromkeys(terms)))


class _Substitution(ast.NodeTransformer):
    def __init__(self, meanings: Mapping[Band, Formula]) -> None:
        self._meanings = meanings

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Call):  # A function's name is not a band.
            return ast.Call(node.func, [self.visit(each) for each in node.args], [])
        if isinstance(node, ast.expr) and (band := _band(node)):
            meaning = self._meanings.get(band)
            return ast.parse(meaning.text, mode="eval").body if meaning else node
        return self.generic_visit(node)


@functools.lru_cache(maxsize=256)
def _substituted(text: str, meanings: tuple[tuple[Band, Formula], ...]) -> Formula:
    tree = ast.parse(text, mode="eval").body
    return _formula(_Substitution(dict(meanings)).visit(tree), math.inf)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> Step:
    return _compile(ast.parse(text, mode="eval").body, [], math.inf)


def _finite(values: Array) -> Array:
    if values.dtype.kind == "f" and (infinite := np.isinf(values)).any():
        return np.where(infinite, np.nan, values)
    return values


def _arithmetic(operation: np.ufunc, *, can_diverge: bool = False) -> Operation:
    def apply(precision: Precision, *operands: Array) -> Array:
        # Always in floats, so that unsigned bands never wrap around.
        result = operation(*operands, dtype=precision)
        return _finite(result) if can_diverge else result

    return apply


def _propagating(operation: Callable[..., Array]) -> Operation:
    """Keep NaN as NaN through an operation that would turn it into a truth value or integer."""

    def apply(precision: Precision, *operands: Array) -> Array:
        result = operation(*operands)
        for operand in operands:
            if operand.dtype.kind == "f" and (unknown := np.isnan(operand)).any():
                result = np.where(unknown, np.nan, result)
        return result

    return apply


def _test(operation: Callable[..., Array]) -> Operation:
    """Compare in the given precision, so that a typed 0.1 equals a stored float32 0.1."""
    compare = _propagating(operation)

    def apply(precision: Precision, *operands: Array) -> Array:
        rounded = (
            each.astype(precision, copy=False) if each.dtype.kind == "f" else each
            for each in operands
        )
        return compare(precision, *rounded)

    return apply


def _bitwise(operation: np.ufunc) -> Operation:
    return _propagating(lambda a, b: operation(a.astype(np.int64), b.astype(np.int64)))


def _choose(precision: Precision, test: Array, chosen: Array, otherwise: Array) -> Array:
    return np.where(np.isnan(test), np.nan, np.where(test, chosen, otherwise))


_NOT = _propagating(np.logical_not)
_AND = _propagating(lambda *tests: functools.reduce(np.logical_and, tests))
_OR = _propagating(lambda *tests: functools.reduce(np.logical_or, tests))
_MEMBER = _test(lambda value, *classes: np.isin(value, classes))
_OPERATORS: dict[type[ast.AST], Operation] = {
    ast.Add: _arithmetic(np.add),
    ast.Sub: _arithmetic(np.subtract),
    ast.Mult: _arithmetic(np.multiply),
    ast.Div: _arithmetic(np.divide, can_diverge=True),
    ast.FloorDiv: _arithmetic(np.floor_divide, can_diverge=True),
    ast.Mod: _arithmetic(np.mod),
    ast.Pow: _arithmetic(np.power, can_diverge=True),
    ast.USub: _arithmetic(np.negative),
    ast.UAdd: _arithmetic(np.positive),
    ast.BitAnd: _bitwise(np.bitwise_and),
    ast.BitOr: _bitwise(np.bitwise_or),
    ast.RShift: _bitwise(np.right_shift),
    ast.LShift: _bitwise(np.left_shift),
    ast.Not: _NOT,
    ast.And: _AND,
    ast.Or: _OR,
    ast.Eq: _test(np.equal),
    ast.NotEq: _test(np.not_equal),
    ast.Lt: _test(np.less),
    ast.LtE: _test(np.less_equal),
    ast.Gt: _test(np.greater),
    ast.GtE: _test(np.greater_equal),
}
_FUNCTIONS: dict[str, tuple[int, Operation]] = {
    "abs": (1, _arithmetic(np.absolute)),
    "sqrt": (1, _arithmetic(np.sqrt)),
    "exp": (1, _arithmetic(np.exp, can_diverge=True)),
    "log": (1, _arithmetic(np.log, can_diverge=True)),
    "log10": (1, _arithmetic(np.log10, can_diverge=True)),
    "min": (2, _arithmetic(np.minimum)),
    "max": (2, _arithmetic(np.maximum)),
    "where": (3, _choose),
}
_HINTS: dict[type[ast.AST], str] = {
    ast.BitXor: "write ** for a power",
    ast.Invert: "write `not`",
}


def _band(node: ast.expr) -> Band | None:
    match node:
        case ast.Name(id=name):
            plain = _BAND.fullmatch(name)
            return Band("", int(plain[1])) if plain else Band(name, 1)
        case ast.Attribute(value=ast.Name(id=asset) | ast.Constant(value=str(asset)), attr=name):
            numbered = _BAND.fullmatch(name)
            return Band(asset, int(numbered[1])) if numbered else None
    return None


def _near(node: ast.expr, levels: float) -> Near | None:
    match node:
        case ast.Call(ast.Name(id="near"), [tree, ast.Constant(int(metres) | float(metres))], []):
            test = _formula(tree, levels - 1)
            if test.nears:
                raise ValueError("near() cannot hold another near()")
            if not test.terms:
                raise ValueError("the test of near() uses no band")
            if metres <= MAX_NEAR_METRES:
                return Near(test, float(metres))
        case ast.Call(ast.Name(id="near")):
            pass
        case _:
            return None
    raise ValueError(
        f"near() takes a test and a number of metres from 0 to {MAX_NEAR_METRES}, "
        "as in near(scl == 9, 60)"
    )


def _compile(node: ast.expr, terms: list[Term], levels: float) -> Step:
    """Return the function that `node` stands for, and add the terms it uses to `terms`.

    `levels` is how much deeper the expression may be nested.
    """
    if levels < 0:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if term := _band(node) or _near(node, levels):
        terms.append(term)
        return lambda values, _: values[term]
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        constant = np.asarray(float(node.value))
        return lambda values, _: constant
    operation, operands = _operation(node)
    first_term = len(terms)
    steps = [_compile(operand, terms, levels - 1) for operand in operands]
    used, is_test = set(terms[first_term:]), isinstance(node, ast.Compare)

    def step(values: Mapping[Term, Array], precision: Precision) -> Array:
        if is_test or not used:
            precision = _precision_of([values[each] for each in used])
        return np.asarray(operation(precision, *(each(values, precision) for each in steps)))

    return step


def _precision_of(bands: list[Array]) -> Precision:
    """Return float32 if NumPy would promote these bands to float32, and otherwise float64."""
    single = bands and np.result_type(*bands) == np.float32
    return np.float32 if single else np.float64


def _operation(node: ast.expr) -> tuple[Operation, list[ast.expr]]:
    match node:
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
            return _OPERATORS[type(unary)], [operand]
        case ast.BoolOp(connective, operands):
            return _OPERATORS[type(connective)], operands
        case ast.Compare():
            return _comparison(node)
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            count, function = _FUNCTIONS[name]
            if len(arguments) != count:
                raise ValueError(f"{name}() takes {count} argument(s)")
            return function, arguments
    allowed = f"use bands, numbers, arithmetic, comparisons and {', '.join(_FUNCTIONS)}, near"
    hint = _HINTS.get(type(getattr(node, "op", node)), allowed)
    raise ValueError(f"`{ast.unparse(node)}` is not allowed; {hint}")


def _comparison(node: ast.Compare) -> tuple[Operation, list[ast.expr]]:
    terms = [node.left, *node.comparators]
    if len(node.ops) > 1:
        operators = [term.op for term in terms[1:-1] if isinstance(term, ast.BinOp)]
        if any(isinstance(operator, ast.BitAnd | ast.BitOr) for operator in operators):
            raise ValueError("& and | bind tighter than comparisons; write `and` or `or`")
        # A middle term is compiled twice, so nested chains would double the work at each level.
        if any(isinstance(part, ast.Compare) for term in terms[1:-1] for part in ast.walk(term)):
            raise ValueError("a chain of comparisons cannot hold another; join them with `and`")
        pairs = zip(terms, node.ops, terms[1:], strict=False)
        return _AND, [ast.Compare(left, [test], [right]) for left, test, right in pairs]
    match node.ops[0], terms[1]:
        case ast.In() | ast.NotIn() as test, ast.List(items) | ast.Tuple(items) | ast.Set(items):
            if isinstance(test, ast.NotIn):
                return _NOT, [ast.Compare(node.left, [ast.In()], node.comparators)]
            if any(isinstance(part, ast.Name | ast.Attribute) for part in ast.walk(terms[1])):
                raise ValueError("the list after `in` may hold only numbers")
            return _MEMBER, [node.left, *items]
        case test, _ if type(test) in _OPERATORS:
            return _OPERATORS[type(test)], terms
    raise ValueError(f"`{ast.unparse(node)}` is not allowed; write a test like `scl in (4, 5)`")
