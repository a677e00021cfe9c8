"""Fitting tables of rows whose columns differ into one schema."""

import pyarrow as pa


def unify(*schemas: pa.Schema) -> pa.Schema:
    """Return a schema that fits all inputs; raise TypeError if a column's types conflict."""
    try:
        return pa.unify_schemas(list(schemas), promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise TypeError(str(error)) from error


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
