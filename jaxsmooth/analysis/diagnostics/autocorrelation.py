"""The autocorrelation of a fit's residuals, within series of rows."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.batch.sizes import check_count
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.columns import align_column
from jaxsmooth.data.levels import factorize
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.protocols import FittedModel


def compute_autocorrelation(
    model: FittedModel, max_lag: int | None, time: Any, by: Any
) -> pd.DataFrame:
    """One row per lag: the mean product of its pairs over the mean square, as in nlme's `ACF`."""
    frame = model.frame
    order_key, codes = np.arange(frame.n), np.zeros(frame.n, int)
    if frame.series is not None:
        order_key, codes = frame.series
    elif repeated := [data.codes for data in frame.randoms if np.bincount(data.codes).max() > 1]:
        codes = max(repeated, key=np.max)
    order_key = order_key if time is None else _read_codes(frame, "time", time)
    codes = codes if by is None else _read_codes(frame, "by", by)
    order = np.lexsort((order_key, codes))
    residuals, codes = model.compute_deviance_residuals()[order], codes[order]
    if not model.has_additive_errors:  # deviance residuals do not have mean 0
        residuals = residuals - residuals.mean()
    count = int(10 * np.log10(frame.n)) if max_lag is None else check_count("max_lag", max_lag)
    lags = pd.RangeIndex(1, min(count + 1, np.bincount(codes).max()), name="lag")
    mean_square, records = max(np.mean(residuals**2), 1e-300), []
    for lag in lags:
        products = (residuals[lag:] * residuals[:-lag])[codes[lag:] == codes[:-lag]]
        records.append((products.mean() / mean_square, len(products) ** -0.5, len(products)))
    return pd.DataFrame(records, lags, ["estimate", "se", "pair_count"])


def _read_codes(frame: ModelFrame, argument: str, values: Any) -> np.ndarray:
    """The rank of each row's value, from a column's name or a vector."""
    if isinstance(values, str):
        check_choice(argument, values, frame.columns.series)
        values = frame.columns.series[values]
    elif isinstance(values, pd.Series) and len(values) > frame.n:
        values = values[values.index.isin(frame.index)]  # without the rows that the fit dropped
    column = align_column(argument, values, frame.index)
    if column.hasnans:
        row = frame.columns.describe_row(column.isna().to_numpy())
        raise ValueError(f"{argument} is missing in {row}")
    return factorize(argument, column)[0]
