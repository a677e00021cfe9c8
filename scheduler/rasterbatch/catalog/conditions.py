"""The condition of `--filter`: a formula over named columns, which may hold text and times.

Arithmetic and functions are those of band formulas. Comparisons are made here, because they also
take text and times, and logic is three-valued as in SQL.
"""

import ast
import functools
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import flags, is_text, without_placeholders
from rasterbatch.inputs.times import TIMESTAMP, times
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.pixels.formulas import Band, Formula, Term

MAX_LENGTH = 2**14
MAX_DEPTH = 100
# Text is matched first, so that nothing inside it is taken for a name.
_TOKEN = re.compile(
    r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|`(?P<quoted>[^`]+)`"""
    r"|(?<![\w.])(?P<plain>[^\W\d]\w*+(?:[:.]\w++)*+)(?P<call>\s*\()?"
)
_WORDS = frozenset({"and", "or", "not", "in", "is", "None", "True", "False"})
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_TESTS = {
    ast.Eq: pc.equal,
    ast.NotEq: pc.not_equal,
    ast.Lt: pc.less,
    ast.LtE: pc.less_equal,
    ast.Gt: pc.greater,
    ast.GtE: pc.greater_equal,
}
_CONNECTIVES = {
    ast.And: pc.and_kleene,
    ast.BitAnd: pc.and_kleene,
    ast.Or: pc.or_kleene,
    ast.BitOr: pc.or_kleene,
}
_Value = Any
"""A column, or an Arrow scalar."""


@dataclass(frozen=True, slots=True)
class Condition:
    """A checked condition. It is parsed by `ast`, and never handed to `eval`."""

    text: str
    names: tuple[str, ...]
    tree: ast.expr
    """Each name is replaced by an underscore and its position in `names`."""

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Return the condition, or raise InputError naming the part that is not allowed."""
        if len(text) > MAX_LENGTH:
            raise InputError(f"--filter may have at most {MAX_LENGTH:,} characters")
        names: dict[str, int] = {}

        def numbered(token: re.Match[str]) -> str:
            plain = token["plain"]
            if token["call"] or plain in _WORDS or not (plain or token["quoted"]):
                return token[0]
            name = plain or token["quoted"]
            return _CONSTANTS.get(plain) or f" _{names.setdefault(name, len(names))} "

        try:
            spelled = _TOKEN.sub(numbered, text).replace("\n", " ").strip()
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(spelled, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(
                f"bad --filter {text!r}: write a condition such as "
                "\"eo:cloud_cover < 60 and platform == 'sentinel-2a'\""
            ) from None
        if not names:
            raise InputError(f"bad --filter {text!r}: it names no property or column")
        condition = cls(text, tuple(names), tree)
        # Columns of no type pass every check of types, so this finds only errors of grammar.
        condition.evaluate(dict.fromkeys(names, pa.chunked_array([], pa.null())))
        return condition

    def evaluate(self, columns: Mapping[str, pa.ChunkedArray]) -> Flags:
        """Return which rows pass. A row whose outcome depends on a missing value does not."""
        values = {f"_{n}": _plain(columns[name]) for n, name in enumerate(self.names)}
        try:
            passed = _truth(_Evaluation(values).of(self.tree, 0))
        except (ValueError, OverflowError, pa.ArrowException) as error:
            cause = re.sub(r"\b_(\d+)\b", self._name_at, str(error))
            raise InputError(f"bad --filter {self.text!r}: {cause}") from None
        return flags(_column(passed, len(columns[self.names[0]])))

    def _name_at(self, position: re.Match[str]) -> str:
        return self.names[int(position[1])] if int(position[1]) < len(self.names) else position[0]


class _Evaluation:
    """Computes the parts of a condition, and raises ValueError for one that is not allowed."""

    def __init__(self, columns: Mapping[str, pa.ChunkedArray]) -> None:
        self._columns = columns
        self._rows = len(next(iter(columns.values())))

    def of(self, node: ast.expr, depth: int) -> _Value:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        of = functools.partial(self.of, depth=depth + 1)
        match node:
            case ast.Name(id=name) if name in self._columns:
                return self._columns[name]
            case ast.Constant(value=bool() | str() as value):
                return pa.scalar(value)
            case ast.Constant(value=int() | float() as value):
                return pa.scalar(float(value))
            case ast.BoolOp(connective, operands):
                tests = (_truth(of(operand)) for operand in operands)
                return functools.reduce(_CONNECTIVES[type(connective)], tests)
            case ast.UnaryOp(ast.Not(), operand):
                return pc.invert(_truth(of(operand)))
            case ast.Compare():
                return self._comparison(node, depth + 1)
            case ast.BinOp() | ast.UnaryOp() | ast.Call(func=ast.Name(), keywords=[]):
                return self._arithmetic(node, depth + 1)
        raise ValueError(
            f"`{ast.unparse(node)}` is not allowed; use names, numbers, text in quotes, "
            "arithmetic and comparisons"
        )

    def _arithmetic(self, node: ast.BinOp | ast.UnaryOp | ast.Call, depth: int) -> _Value:
        """Return one operation's result, computed as a band formula with a band per operand."""
        operands = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        values = [self.of(each, depth) for each in operands[isinstance(node, ast.Call) :]]
        bands: list[ast.expr] = [ast.Name(f"b{n + 1}") for n in range(len(values))]
        step: ast.expr
        if isinstance(node, ast.Call):
            step = ast.Call(node.func, bands, [])
        elif isinstance(node, ast.UnaryOp):
            step = ast.UnaryOp(node.op, bands[0])
        elif type(node.op) in _CONNECTIVES and all(each.type == pa.bool_() for each in values):
            return _CONNECTIVES[type(node.op)](*values)
        else:
            step = ast.BinOp(bands[0], node.op, bands[1])
        try:
            formula = Formula.parse(ast.unparse(step))
        except InputError:
            raise ValueError(
                f"`{ast.unparse(node)}` is not allowed; use the operators and functions of formulas"
            ) from None
        arrays: dict[Term, Any] = {
            Band("", n): _column(_number(value), self._rows).to_numpy()
            for n, value in enumerate(values, 1)
        }
        result = np.asarray(formula.evaluate(arrays), np.float64)
        return pa.chunked_array([pa.array(result, from_pandas=True)])

    def _comparison(self, node: ast.Compare, depth: int) -> _Value:
        if any(
            isinstance(term, ast.BinOp) and type(term.op) in _CONNECTIVES
            for term in node.comparators[:-1]
        ):
            raise ValueError("& and | bind tighter than comparisons; write `and` or `or`")
        left, outcomes = self.of(node.left, depth), []
        for test, term in zip(node.ops, node.comparators, strict=True):
            match test, term:
                case _ if len(node.ops) > 1 and (type(test) not in _TESTS or _is_none(term)):
                    raise ValueError("`in`, `is` and None cannot be chained; write `and`")
                case ast.Is() | ast.Eq(), ast.Constant(value=None):
                    outcomes.append(pc.is_null(left))
                case ast.IsNot() | ast.NotEq(), ast.Constant(value=None):
                    outcomes.append(pc.is_valid(left))
                case ast.In() | ast.NotIn(), _:
                    found = self._membership(left, term, depth)
                    outcomes.append(found if isinstance(test, ast.In) else pc.invert(found))
                case _ if type(test) in _TESTS:
                    right = self.of(term, depth)
                    outcomes.append(_compared(_TESTS[type(test)], left, right))
                    left = right
                case _:
                    raise ValueError("`is` goes only with None; write ==")
        return functools.reduce(pc.and_kleene, outcomes)

    def _membership(self, value: _Value, term: ast.expr, depth: int) -> _Value:
        if isinstance(term, ast.List | ast.Tuple | ast.Set):
            matches = (_compared(pc.equal, value, self.of(each, depth)) for each in term.elts)
            return functools.reduce(pc.or_kleene, matches, pa.scalar(False))
        holder = self.of(term, depth)
        if isinstance(holder, pa.Scalar) or holder.type == pa.null():
            # Without a comma, ('a') is a value in brackets and not a list.
            return _compared(pc.equal, value, holder)
        if isinstance(value, pa.Scalar) and pa.types.is_list(holder.type):
            lists = holder.combine_chunks()
            equal = flags(_compared(pc.equal, pa.chunked_array([lists.flatten()]), value))
            owners = pc.list_parent_indices(lists).to_numpy()[equal]
            found = np.bincount(owners, minlength=len(lists)) > 0
            return pa.chunked_array([pa.array(found, mask=flags(lists.is_null()))])
        if isinstance(value, pa.Scalar) and is_text(value) and is_text(holder):
            return pc.match_substring(holder, value.as_py())
        raise ValueError("write a test with `in` as `name in (1, 2)` or `'text' in name`")


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column with numbers as float64, and with null for NaN."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type == pa.float32():
        # By way of text, a stored 0.1 equals a typed 0.1.
        column = column.cast(pa.string()).cast(pa.float64())
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    if not any(is_kind(column.type) for is_kind in kinds):
        return column
    numbers = column.cast(pa.float64(), safe=False)
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def _column(value: _Value, rows: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.repeat(value, rows)]) if isinstance(value, pa.Scalar) else value


def _number(value: _Value) -> _Value:
    try:
        return (without_placeholders(value) if is_text(value) else value).cast(pa.float64())
    except pa.ArrowException:
        raise ValueError(
            f"{_example(value)} is used as a number; compare text with text in quotes"
        ) from None


def _example(value: _Value) -> str:
    if isinstance(value, pa.Scalar):
        return repr(value.as_py())
    return f"a column with values such as {value.drop_null()[:1].to_pylist()}"


def _truth(value: _Value) -> _Value:
    return value if value.type == pa.bool_() else pc.not_equal(_number(value), 0.0)


def _compared(test: Any, left: _Value, right: _Value) -> _Value:
    sides = left, right
    if any(side.type == pa.null() for side in sides):
        return pa.scalar(None, pa.bool_())
    if any(pa.types.is_temporal(side.type) for side in sides):
        moments = [_moment(side) for side in sides]
        # A date stands for its whole day, so `datetime <= '2025-06-30'` keeps that day.
        by_day = any(pa.types.is_date(each.type) for each in moments)
        return test(*(each.cast(pa.date32()) if by_day else each for each in moments))
    return test(*(sides if all(map(is_text, sides)) else map(_number, sides)))


def _moment(value: _Value) -> _Value:
    if not isinstance(value, pa.Scalar):
        return times(value, "a column that --filter compares with a time")
    text = str(value.as_py())
    try:
        if len(text) <= len("2025-06-30"):
            return pa.scalar(date.fromisoformat(text))
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text} is compared with a time; write it as '2025-06-30'") from None
    return pa.scalar(moment if moment.tzinfo else moment.replace(tzinfo=UTC), TIMESTAMP)
