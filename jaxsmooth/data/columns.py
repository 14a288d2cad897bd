"""Read a formula's columns from the user's data, and drop incomplete rows."""

import difflib
import re
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import jax
import numpy as np
import pandas as pd

from jaxsmooth.data import dataframes
from jaxsmooth.data.copying import copy_column
from jaxsmooth.data.label_matching import format_truncated_list, normalize_text
from jaxsmooth.formula.operators import NAME

if TYPE_CHECKING:
    from narwhals.stable.v2.typing import IntoDataFrame

Data: TypeAlias = Union[pd.DataFrame, Mapping[str, Any], "IntoDataFrame"]
WEIGHTS = "(weights)"  # the column that holds weights passed as an array
_SEPARATORS = {";": "';'", "\t": r"'\t'", "|": "'|'", ",": "','"}


@dataclass(frozen=True)
class Columns:
    """Series of equal length, which share no mutable memory with the user's data."""

    series: dict[str, pd.Series]
    index: pd.Index
    positions: np.ndarray | None = None  # in the user's data, if rows were dropped

    def take(self, mask: np.ndarray) -> "Columns":
        positions = np.flatnonzero(mask)
        index = self.index[positions]
        series = {
            name: pd.Series(values.array[positions], index, dtype=values.dtype, copy=False)
            for name, values in self.series.items()
        }
        original_positions = positions if self.positions is None else self.positions[positions]
        return Columns(series, index, original_positions)

    def find_missing(self) -> dict[str, np.ndarray]:
        """Return a row mask for each column that has NaN, None, NaT or NA."""
        masks = {name: _compute_missing_mask(values) for name, values in self.series.items()}
        return {name: mask for name, mask in masks.items() if mask is not None and mask.any()}

    def describe_row(self, mask: np.ndarray) -> str:
        """Describe the first row where `mask` is true by its position and label in the input."""
        i = int(np.argmax(mask))
        position = i if self.positions is None else int(self.positions[i])
        label = self.index[i : i + 1].tolist()[0]
        is_default = type(label) is int and label == position
        return f"row {position}" if is_default else f"row {position} (index {label!r})"


def get_column_names(data: Data) -> list[str]:
    """Return the names of all columns, normalized as in a formula."""
    return [normalize_text(key) for key in _get_keys(data)]


def read_columns(data: Data, names: Sequence[str], weights: Any = None) -> Columns:
    """Copy the columns `names`, and an array of `weights` as the column `WEIGHTS`."""
    keys = _get_keys(data)
    inputs = {
        name: _get_column(data, name if name in keys else _find_equivalent_key(name, data))
        for name in names
    }
    if weights is not None:
        inputs[WEIGHTS] = weights
    for name, values in inputs.items():
        check_concrete(name, values)
        if isinstance(values, pd.DataFrame):
            raise ValueError(f"The data has {values.shape[1]} columns named {name!r}; keep one")
    if isinstance(data, pd.DataFrame):
        index = data.index
    elif isinstance(data, Mapping):
        index = _infer_index(list(inputs.values() or data.values()))
    else:
        index = pd.RangeIndex(len(dataframes.wrap_frame(data)))
    if len(index) == 0:
        raise ValueError(f"The data has no rows in {', '.join(map(repr, inputs)) or 'any column'}")
    index = index.copy(deep=True)
    series = {
        name: copy_column(align_column(name, values, index), index)
        for name, values in inputs.items()
    }
    return Columns(series, index)


def add_columns(data: Data, constants: Mapping[str, float]) -> dict[Any, Any]:
    """Return the columns of `data`, and a constant column for each entry of `constants`."""
    columns = {key: _get_column(data, key) for key in _get_keys(data)}
    index = read_columns(data, []).index
    return columns | {name: np.full(len(index), value) for name, value in constants.items()}


def check_concrete(name: str, values: Any) -> None:
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            f"{name!r} is traced by jit, vmap, grad or js.simulate, but js.fit and a Fit's methods "
            "need concrete data. Use spec = js.specify(formula, data) or fit.spec, and then "
            "spec.solve(columns), whose result has predict, interval and test_terms."
        )


def drop_missing(columns: Columns) -> Columns:
    """Drop the rows that have a missing value, with one warning that counts them."""
    masks = columns.find_missing()
    if not masks:
        return columns
    is_incomplete = np.logical_or.reduce(list(masks.values()))
    summary = ", ".join(f"{mask.sum()} in {name!r}" for name, mask in masks.items())
    if is_incomplete.all():
        has_default_index = isinstance(columns.index, pd.RangeIndex)
        is_shifted = any(map(np.all, masks.values())) and not has_default_index
        hint = ". If a file's rows end in a separator, use pandas.read_csv(..., index_col=False)"
        raise ValueError(
            f"No rows are left: every row has a missing value ({summary}){hint * is_shifted}"
        )
    warnings.warn(
        f"Dropped {is_incomplete.sum()} of {len(is_incomplete)} rows with missing values "
        f"({summary})",
        stacklevel=6,
    )
    return columns.take(~is_incomplete)


def _compute_missing_mask(values: pd.Series) -> np.ndarray | None:
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iub":
        return None
    if dtype.kind == "f":  # nullable and Arrow floats can contain both NaN and NA
        return np.isnan(
            values.to_numpy() if isinstance(dtype, np.dtype) else values.to_numpy(float)
        )
    return np.asarray(pd.isna(values.array))


def _get_keys(data: Data) -> Collection[Hashable]:
    if isinstance(data, pd.DataFrame | Mapping):
        return data.keys()
    return dataframes.wrap_frame(data).columns


def _get_column(data: Data, key: Any) -> Any:
    if isinstance(data, pd.DataFrame | Mapping):
        return data[key]
    return dataframes.wrap_frame(data).get_column(key).to_native()


def _find_equivalent_key(name: str, data: Data) -> Any:
    """Find the key that differs from `name` only by whitespace, Unicode form or type."""
    matches = [key for key in _get_keys(data) if normalize_text(key) == normalize_text(name)]
    if len(matches) > 1:
        raise ValueError(f"The data has {len(matches)} columns named {name!r}: {matches}; keep one")
    if not matches:
        raise ValueError(f"The data has no column {name!r}. {_explain_absent_column(name, data)}")
    return matches[0]


def _explain_absent_column(name: str, data: Data) -> str:
    names = get_column_names(data)
    for header in names:
        for separator, literal in _SEPARATORS.items():
            if name in (part.strip(" \"'") for part in header.split(separator)):
                return (
                    f"It is part of the name {header!r}, so the file was read with the wrong "
                    f"separator: use pandas.read_csv(..., sep={literal}), with decimal=',' if its "
                    "numbers have decimal commas"
                )
    if isinstance(data, pd.DataFrame):
        if name in data.index.names:
            return "It is in the index; make it a column with data.reset_index()"
        for row in data.iloc[:20, :200].itertuples(name=None):
            cells = [*(row[0] if isinstance(row[0], tuple) else row[:1]), *row[1:]]
            text = ";".join(cell for cell in cells if isinstance(cell, str))
            if name in (part.strip() for part in re.split("[;\t|]", text)):
                return (
                    f"That name is among the values and the columns are {names[:5]}, so the file "
                    "seems to have a title above its header row: skip it with "
                    "pandas.read_csv(..., skiprows=...)"
                )
    names_by_casefold = {other.casefold(): other for other in names}
    close_matches = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=0.5)
    listing = format_truncated_list(names, 20)
    hint = ""
    for match in map(names_by_casefold.__getitem__, close_matches):
        hint = f"Did you mean {repr(match) if re.fullmatch(NAME, match) else f'`{match}`'}? "
    return f"{hint}The columns are {listing}; a formula reads no other variables"


def _infer_index(inputs: list[Any]) -> pd.Index:
    """Return the index of the first Series, or else a range as long as the first array."""
    for values in inputs:
        if isinstance(values, pd.Series):
            return values.index
    lengths = (len(values) for values in inputs if pd.api.types.is_list_like(values))
    return pd.RangeIndex(next(lengths, 1 if inputs else 0))


def align_column(name: str, values: Any, index: pd.Index) -> pd.Series:
    """Align a Series with `index` by label and an array by position, or broadcast a scalar."""
    if not isinstance(values, pd.Series):
        check_concrete(name, values)
        values = _as_series(name, values, index)
    if len(values) != len(index):
        raise ValueError(
            f"Lengths differ: {name!r} has {len(values)} values, but the data has {len(index)} "
            f"rows, so row {min(len(values), len(index))} is incomplete"
        )
    if values.index is index or values.index.equals(index):
        return values
    if index.is_unique and values.index.is_unique and index.isin(values.index).all():
        return values.reindex(index)
    raise ValueError(
        f"{name!r} is a Series whose index does not match the data's rows. To match them by "
        "position, pass its .to_numpy()"
    )


def _as_series(name: str, values: Any, index: pd.Index) -> pd.Series:
    if not pd.api.types.is_list_like(values):
        return pd.Series(values[()] if isinstance(values, np.ndarray) else values, index)
    if hasattr(values, "__array__") and not hasattr(values, "isna"):
        values = dataframes.convert_column(values)
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    if getattr(values, "ndim", 1) != 1 or isinstance(values, Mapping | set):
        description = getattr(values, "shape", type(values).__name__)
        raise ValueError(f"{name!r} must be a vector with one value per row; got {description}")
    return pd.Series(values, index if len(values) == len(index) else None, copy=False)
