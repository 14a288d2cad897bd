"""Converting polars and pyarrow data to NumPy and pandas, through a lazily imported narwhals."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw


def wrap_frame(data: Any) -> "nw.DataFrame[Any]":
    """`data` as an eager narwhals frame. Raises TypeError for any other object."""
    import narwhals.stable.v2 as nw

    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            f"data is a lazy {type(data).__name__}, whose row order can change between queries; "
            "pass an eager frame, such as data.collect()"
        )
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            "data must be a pyarrow Table, a pandas or polars DataFrame or a dict of arrays; got "
            f"{type(data).__name__}"
        )
    return frame


def convert_frame(data: Any) -> Any:
    """A polars or pyarrow frame as a pandas DataFrame; any other object unchanged."""
    import narwhals.stable.v2 as nw

    if isinstance(data, pd.DataFrame):
        return data
    if not isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame):
        return data
    columns = wrap_frame(data).iter_columns()
    return pd.DataFrame({column.name: convert_column(column.to_native()) for column in columns})


def convert_column(values: Any) -> Any:
    """An array of any library as a NumPy or pandas array, with its nulls, categories and zone.

    narwhals' `to_pandas` is not used for polars, because it requires pyarrow.
    """
    if isinstance(values, np.ndarray):
        return values
    import narwhals.stable.v2 as nw

    if (pa := nw.dependencies.get_pyarrow()) is not None and isinstance(values, pa.Array):
        values = pa.chunked_array([values])
    column = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(column, nw.Series):
        return np.asanyarray(values)
    dtype = column.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(column.to_numpy(), dtype.categories, ordered=True)
    if dtype == nw.Categorical and column.implementation.is_pyarrow():
        return _convert_dictionary(values.combine_chunks())
    if dtype == nw.Categorical:
        return pd.Categorical(column.to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    if dtype.is_integer() and column.null_count():  # float64 would merge large identifiers
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    if dtype == nw.Boolean and column.null_count():
        return pd.array(column.to_numpy(), "boolean")
    return column.to_numpy()


def _convert_dictionary(array: Any) -> pd.Categorical:
    """An Arrow dictionary array, decoded first because its `to_numpy` fills nulls with labels."""
    categories = convert_column(array.dictionary.drop_null().unique())
    return pd.Categorical(convert_column(array.dictionary_decode()), categories, array.type.ordered)
