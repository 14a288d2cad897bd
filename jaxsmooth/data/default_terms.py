"""The default terms for a data frame of predictors that has no formula."""

import warnings

import numpy as np
import pandas as pd

from jaxsmooth.data.dtype_conversion import as_numbers, is_numeric_or_time

MIN_DISTINCT_VALUES = 5  # with fewer, a column gets a linear term
COLLINEARITY_TOLERANCE = 1e-7


def build_default_terms(frame: pd.DataFrame, y: np.ndarray, k: int) -> str:
    """Build a factor for each categorical column, and a spline of size ≤ `k` for each numeric one.

    Splines are reduced, down to linear terms, until there are fewer coefficients than distinct
    rows. As in R's `lm`, a numeric column that is collinear with earlier ones is dropped.
    """
    numeric_columns = {
        name: as_numbers(name, frame[name])[0] for name in frame if is_numeric_or_time(frame[name])
    }
    level_counts = {name: frame[name].nunique() for name in frame if name not in numeric_columns}
    rows = pd.DataFrame({"x": pd.util.hash_pandas_object(frame, index=False), "y": y})
    factor_df = sum(count - 1 for count in level_counts.values())
    available_df = len(rows.drop_duplicates()) - 2 - factor_df
    retained = _find_independent_columns(numeric_columns)[: max(available_df, 1)]
    if dropped := [name for name in numeric_columns if name not in retained]:
        warnings.warn(
            f"Left out {len(dropped)} column(s) that are constant, collinear with earlier ones, "
            f"or more than the rows can determine: {dropped[:10]}",
            stacklevel=4,
        )
    distinct_counts = {name: len(pd.unique(numeric_columns[name])) for name in retained}
    smooth_names = [name for name in retained if distinct_counts[name] >= MIN_DISTINCT_VALUES]
    k = min(k, 2 + (available_df - len(retained)) // max(len(smooth_names), 1))
    terms = [
        f"s(`{name}`, k={min(k, distinct_counts[name])})"
        if k > 2 and name in smooth_names
        else f"`{name}`"
        for name in retained
    ]
    terms += [f"C(`{name}`)" for name, count in level_counts.items() if count > 1]
    return " + ".join(terms) or "1"


def _find_independent_columns(columns: dict[str, np.ndarray]) -> list[str]:
    """Find the columns that a constant and the earlier ones do not span, by Gram–Schmidt."""
    directions: dict[str, np.ndarray] = {}
    for name, values in columns.items():
        residual = values - values.mean()
        norm = np.linalg.norm(residual)
        for direction in directions.values():
            residual -= (direction @ residual) * direction
        if np.ptp(values) > 0 and np.linalg.norm(residual) > COLLINEARITY_TOLERANCE * norm:
            directions[name] = residual / np.linalg.norm(residual)
    return list(directions)
