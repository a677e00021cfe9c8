"""Fitting tables of rows whose columns differ into one schema."""

import contextlib
from collections.abc import Sequence

import pyarrow as pa


def unify(*schemas: pa.Schema) -> pa.Schema:
    """Return a schema that fits all inputs; raise TypeError if a column's types conflict."""
    try:
        return pa.unify_schemas(list(schemas), promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise TypeError(str(error)) from error


def widen(*schemas: pa.Schema) -> pa.Schema:
    """As `unify`, but a column that is text in one schema and a plain value in another is text."""
    texts = {field.name for schema in schemas for field in schema if field.type == pa.string()}

    def widened(field: pa.Field) -> pa.Field:
        is_plain = pa.types.is_primitive(field.type)
        return field.with_type(pa.string()) if field.name in texts and is_plain else field

    return unify(*(pa.schema(map(widened, schema)) for schema in schemas))


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Return one table of all the rows, in the schema that `widen` gives."""
    schema = widen(*{table.schema: None for table in tables})
    return pa.concat_tables([conform(table, schema) for table in tables])


def fitted(column: pa.ChunkedArray, earlier: pa.DataType) -> pa.ChunkedArray:
    """Return a column that `widen` can join with an earlier one, in that one's type if possible.

    The type that a CSV file's column is read as depends on the values that it has on the day.
    """
    types = pa.schema({"": earlier}), pa.schema({"": column.type})
    with contextlib.suppress(TypeError):
        unify(*types)
        return column
    with contextlib.suppress(pa.ArrowException):
        converted = column.cast(earlier)
        # As a number, a code such as 007 would lose its zeros.
        if pa.types.is_temporal(earlier) or converted.cast(column.type).equals(column):
            return converted
    widen(*types)
    return column


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table in a schema that holds it, with nulls in the columns that it lacks."""
    if table.schema == schema:
        return table
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)
