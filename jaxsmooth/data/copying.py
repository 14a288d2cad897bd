"""Copies of pandas columns and indexes that share no mutable memory with the original."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.runtime.padding import get_padded_size, pad_rows


def copy_column(values: pd.Series, index: pd.Index) -> pd.Series:
    """A copy of `values` on `index`, without `attrs`."""
    if values.dtype == np.float64:
        # The leading rows of a read-only padded array, which `pad_rows` reuses without a copy.
        numbers = values.to_numpy()
        padded: Any = pad_rows(numbers, get_padded_size(len(numbers)), numbers[0])
        padded.flags.writeable = padded.base.flags.writeable = False
        return pd.Series(padded[: len(numbers)], index, copy=False)
    return _build_series(_copy_array(values.array), index)


def compact_column(values: pd.Series, index: pd.Index) -> pd.Series:
    """A copy of `values` on `index` that retains nothing of the rows it was selected from."""
    return _build_series(_compact_array(values.array), index)


def compact_index(index: pd.Index) -> pd.Index:
    """A copy of `index` that retains no label of the rows it was selected from."""
    if isinstance(index, pd.MultiIndex):
        index = index.remove_unused_levels()
        levels = [compact_index(level) for level in index.levels]
        return pd.MultiIndex(levels, index.codes, names=index.names, copy=True)
    if isinstance(index.array, pd.Categorical | pd.arrays.ArrowExtensionArray):
        return pd.Index(_compact_array(index.array), name=index.name)
    return index.copy(deep=True)


def _copy_array(array: Any) -> Any:
    if isinstance(array, pd.Categorical):
        dtype = pd.CategoricalDtype(array.categories.copy(deep=True), array.ordered)
        return pd.Categorical.from_codes(array.codes.copy(), dtype=dtype, validate=False)
    if isinstance(array.dtype, pd.ArrowDtype):  # its `copy` shares buffers, possibly with NumPy
        return _compact_array(array)
    return array.copy()


def _compact_array(array: Any) -> Any:
    if isinstance(array, pd.Categorical):
        used = array.remove_unused_categories()
        return pd.Categorical.from_codes(used.codes, compact_index(used.categories), used.ordered)
    if not isinstance(array, pd.arrays.ArrowExtensionArray):
        return array.copy()
    import pyarrow as pa

    chunks = array.__arrow_array__()
    if pa.types.is_dictionary(chunks.type):  # pandas would treat its unused entries as levels
        return pd.arrays.ArrowExtensionArray(chunks.cast(chunks.type.value_type))
    if pa.types.is_string_view(chunks.type):  # a view refers to the whole original buffer
        return pd.arrays.ArrowExtensionArray(chunks.cast(pa.large_string()))
    return array.take(np.arange(len(array)))


def _build_series(array: Any, index: pd.Index) -> pd.Series:
    """The explicit dtype stops pandas from inferring another one for an array of objects."""
    return pd.Series(array, index, array.dtype, copy=False)
