"""Predictions and intervals of a ridge fit."""

import numpy as np
import pandas as pd

from jaxsmooth.analysis.prediction import INTERVAL_KINDS
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.ridge.result import RidgeResult


def predict_response(result: RidgeResult, new: Data | None) -> np.ndarray:
    if new is None:
        return result.fitted.to_numpy(copy=True)
    linear_map = result.problem.build_linear_map(new)
    return linear_map.matrix @ result.record["parameters"] + linear_map.offset


def compute_interval(
    result: RidgeResult,
    new: Data | None = None,
    kind: str = "confidence",
    level: float = 0.95,
    deriv: int = 0,
    method: str | None = None,
) -> pd.DataFrame:
    """The table of `RidgeFit.interval`."""
    from scipy.special import fdtri

    check_choice("kind", kind, INTERVAL_KINDS)
    check_level(level)
    if new is None and (deriv or kind == "prediction"):
        raise ValueError('deriv and kind="prediction" need new rows')
    method = method or ("unshrunk" if result.has_unshrunk else "bayesian")
    check_choice("method", method, ("unshrunk", "bayesian"))
    problem, record = result.problem, result.record
    coef_count = len(problem.coef_names)
    if method == "unshrunk":
        result.require_unshrunk('method="unshrunk"')
        parameters, k, edf = record["unshrunk"], 0.0, float(coef_count)
        sigma, error_scale = record["unshrunk_sigma"], record["unshrunk_error_scale"]
    else:
        parameters, k, edf = record["parameters"], result.effective_k, result.edf
        sigma, error_scale = record["sigma"], record["error_scale"]
    if problem.rejects_rows:  # s increases with the fraction of rejected rows
        sigma = error_scale

    if new is None:
        estimate, index = problem.to_coefficients(parameters), pd.Index(problem.coef_names)
        variance = _compute_coefficient_variance(result, k)
    else:
        linear_map = problem.build_linear_map(new, deriv)
        estimate, index = linear_map.matrix @ parameters + linear_map.offset, linear_map.index
        # The estimate is NaN at rows with missing values.
        variance = result.spectrum.compute_variance(linear_map.matrix, k) + 0 * estimate
    se = np.sqrt(error_scale**2 * variance + (kind == "prediction") * sigma**2)
    numerator_df = min(coef_count, max(len(se), 1)) if kind == "simultaneous" else 1
    residual_df = max(np.count_nonzero(result.spectrum.weights) - edf, 1)
    margin = se * np.sqrt(numerator_df * fdtri(numerator_df, residual_df, level))
    table = pd.DataFrame({"estimate": estimate, "se": se}, index)
    table = table.assign(lower=estimate - margin, upper=estimate + margin)
    table.attrs["method"] = method
    return table


def _compute_coefficient_variance(result: RidgeResult, k: float) -> np.ndarray:
    """The posterior variance of each coefficient, per unit of error variance."""
    intercept = result.spectrum.compute_variance(result.problem.intercept_row[None], k)
    slopes = result.spectrum.compute_slope_variance(k)
    return np.append(intercept, slopes) / result.problem.column_scale**2
