"""Reading the data and the response columns of `js.fit_many`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.data.columns import Data, align_column, get_column_names, read_columns
from jaxsmooth.data.dataframes import convert_frame
from jaxsmooth.data.encoder import Encoder

PLACEHOLDER_NAME = "(response)"


def convert_data(data: Data) -> pd.DataFrame:
    """`data` as a pandas DataFrame, which may share its memory."""
    if isinstance(frame := convert_frame(data), pd.DataFrame):
        return frame
    columns = read_columns(data, get_column_names(data))
    return pd.DataFrame(columns.series, columns.index, copy=False)


def quote_name(label: Any) -> str:
    """A column's name as a formula's variable."""
    return "`{}`".format(str(label).replace("`", "'") or "''")


def convert_responses(responses: Any, data: pd.DataFrame) -> pd.DataFrame:
    """`responses` as a DataFrame with the rows of `data`. It may share their memory."""
    if isinstance(responses, str | list | tuple | pd.Index):
        names = [responses] if isinstance(responses, str) else list(responses)
        if absent := [name for name in names if not np.isscalar(name) or name not in data]:
            if not np.isscalar(absent[0]):
                raise TypeError("a list of responses must hold names of columns of data")
            read_columns(data, [str(absent[0])])  # its error suggests a similar name
        frame = data[names]
    elif isinstance(responses, Mapping):
        columns = {name: align_column(name, v, data.index) for name, v in responses.items()}
        frame = pd.DataFrame(columns, data.index)
    elif isinstance(responses, pd.DataFrame):
        frame = _align_rows(responses, responses.index, data.index)
    elif isinstance(converted := convert_frame(responses), pd.DataFrame):
        frame = _align_rows(converted, None, data.index)
    elif np.ndim(responses) == 2:
        frame = _align_rows(pd.DataFrame(np.asanyarray(responses), copy=False), None, data.index)
    else:
        raise TypeError(
            "responses must be a DataFrame or a matrix with a column for each fit, a dict of "
            f"vectors, or a list of names; got a {type(responses).__name__} of shape "
            f"{np.shape(responses)}"
        )
    if frame.columns.empty:
        raise ValueError("responses has no columns")
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()].tolist()[0]
        raise ValueError(f"responses has several columns named {name!r}; the names must differ")
    return frame


def encode_responses(frame: pd.DataFrame, response_kind: str) -> np.ndarray:
    """The responses as floats (fits, n), with NaN for missing values. It may be a view."""
    dtypes = frame.dtypes
    if all(dtype.kind in "fiub" for dtype in set(dtypes)):
        is_plain = all(isinstance(dtype, np.dtype) for dtype in set(dtypes))
        return (frame.to_numpy(float) if is_plain else frame.to_numpy(float, na_value=np.nan)).T
    values = np.full(frame.shape[::-1], np.nan)
    for index, (label, column) in enumerate(frame.items()):
        is_present, name = column.notna().to_numpy(), quote_name(label)
        if response_kind == "binary" and column.dtype.kind == "O" and column.nunique() == 1:
            values[index, is_present] = 0  # a factor with one level: only this fit is separated
        elif is_present.any():
            data = {name[1:-1]: column[is_present]}
            table = Encoder.from_data(f"{name} ~ 1", data, response=response_kind)[1]
            values[index, is_present] = table.y
    return values


def _align_rows(frame: pd.DataFrame, labels: pd.Index | None, index: pd.Index) -> pd.DataFrame:
    """Match the rows of `frame` to `index` by their `labels`, or else by position."""
    rows = np.arange(len(frame))
    aligned = align_column("responses", rows if labels is None else pd.Series(rows, labels), index)
    return frame if np.array_equal(aligned, rows) else frame.iloc[aligned.to_numpy()]
