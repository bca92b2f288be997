"""The Arrow schemas of the rows that go into a task and come out of it."""

from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_schema


def arrow_schema(frame: DataFrame) -> pa.Schema:
    if hasattr(type(frame), "toArrow"):  # from Spark 4 on. It follows the session's settings
        return frame.limit(0).toArrow().schema
    return to_arrow_schema(frame.schema)


def input_schema(frame: DataFrame) -> pa.Schema:
    """Returns the schema of a task's batches, whose timestamps are in the session's time zone."""
    zone = frame.sparkSession.conf.get("spark.sql.session.timeZone")
    return pa.schema([_in_zone(field, zone) for field in arrow_schema(frame)])


def _in_zone(field: pa.Field, zone: Any) -> pa.Field:
    kind = field.type
    if pa.types.is_timestamp(kind) and kind.tz:
        kind = pa.timestamp(kind.unit, zone)
    elif pa.types.is_struct(kind):
        kind = pa.struct([_in_zone(each, zone) for each in kind])
    elif pa.types.is_map(kind):
        kind = pa.map_(_in_zone(kind.key_field, zone), _in_zone(kind.item_field, zone))
    elif pa.types.is_list(kind):
        kind = pa.list_(_in_zone(kind.value_field, zone))
    return field.with_type(kind)


def conform(rows: object, schema: pa.Schema) -> list[pa.RecordBatch]:
    """Orders and casts the columns by name. Spark would take them by position, unchecked."""
    if not isinstance(rows, pa.RecordBatch | pa.Table):
        raise TypeError(
            f"fn must yield a pyarrow.RecordBatch or a pyarrow.Table, not {type(rows).__name__}"
        )
    _check_names(pa.struct(rows.schema), pa.struct(schema), "")
    return list(pa.table(rows).select(schema.names).cast(schema).to_batches())


def _check_names(given: pa.DataType, wanted: pa.DataType, column: str) -> None:
    """Arrow's cast would fill a struct's missing fields with nulls, and drop its extra ones."""
    if pa.types.is_struct(given) and pa.types.is_struct(wanted):
        names, expected = ([field.name for field in kind] for kind in (given, wanted))
        if sorted(names) != sorted(expected):
            what = f"the fields {names} in {column!r}" if column else f"the columns {names}"
            raise ValueError(f"fn yielded {what}, but schema has {expected}")
        for name in names:
            _check_names(given.field(name).type, wanted.field(name).type, column or name)
    elif pa.types.is_map(given) and pa.types.is_map(wanted):
        _check_names(given.key_type, wanted.key_type, column)
        _check_names(given.item_type, wanted.item_type, column)
    elif hasattr(given, "value_type") and hasattr(wanted, "value_type"):  # any kind of list
        _check_names(given.value_type, wanted.value_type, column)
