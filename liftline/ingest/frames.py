"""A table that a Python caller gives in memory. It is saved as Parquet, and then read like any other input."""

from typing import Any

import pandas as pd
import pyarrow as pa

from liftline.errors import UsageError


def to_arrow(data: Any) -> pa.Table:
    """Return a pandas, Polars or Arrow table as an Arrow table that Parquet can hold."""
    try:
        if isinstance(data, pd.DataFrame):  # Arrow keeps no column for an index that counts up, even a named one
            table = pa.Table.from_pandas(data.apply(name_bins), preserve_index=any(data.index.names))
        else:
            table = pa.table(data.collect() if type(data).__name__ == "LazyFrame" else data)
        return table.cast(pa.schema(map(_storable, table.schema)))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UsageError(f"DATA must be a path, or a table whose columns each have one type: {error}") from error


def name_bins(column: pd.Series) -> pd.Series:
    """Return the column with any bins of `pandas.cut` as text."""
    binned = isinstance(column.dtype, pd.CategoricalDtype) and isinstance(column.cat.categories, pd.IntervalIndex)
    return column.cat.rename_categories(str) if binned else column


def _storable(field: pa.Field) -> pa.Field:
    """Return the field in a type that Parquet's writer takes, which Polars' categories are not."""
    viewed = pa.types.is_dictionary(field.type) and field.type.value_type == pa.string_view()
    return field.with_type(pa.dictionary(pa.int32(), pa.string())) if viewed else field
