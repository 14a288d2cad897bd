"""Model-based standard errors, intervals and tests of marginal means and contrasts."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxsmooth.analysis import quantiles
from jaxsmooth.analysis.effects.contrasts import CONTRAST_KINDS, ParameterSummary
from jaxsmooth.analysis.effects.studentized_range import (
    compute_tukey_p_value,
    compute_tukey_quantile,
)
from jaxsmooth.analysis.small_sample import build_inference
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.inference.fit_inference import compute_t_p_value
from jaxsmooth.core.numerics.distributions import compute_t_quantile
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import LinearMap

ADJUSTMENTS = ("tukey", "bonferroni", "none")

# From the statistics and their df, (m,) each, the critical values and the p-values.
Adjustment = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def get_parameter_summary(estimate: Estimate) -> ParameterSummary:
    return ParameterSummary(estimate.parameters, np.sqrt(np.diag(estimate.covariance).clip(0)))


def tabulate_means(estimate: Estimate, rows: LinearMap, level: float) -> pd.DataFrame:
    check_level(level)
    eta, se, df = _evaluate_rows(estimate, rows)
    margin = se * compute_t_quantile(df, level)
    columns = eta, se, eta - margin, eta + margin
    if rows.inverse_link is not np.asarray and not estimate.family.has_additive_errors:
        columns = quantiles.transform_to_response_scale(rows.inverse_link, *columns)
    table = dict(zip(["estimate", "se", "lower", "upper"], columns, strict=True))
    return pd.DataFrame(table | {"df": df}, rows.index)


def tabulate_pairs(
    estimate: Estimate, rows: LinearMap, mean_count: int, adjust: str, level: float
) -> pd.DataFrame:
    """Each family of tests is the pairs of `mean_count` means."""
    check_choice("adjust", adjust, ADJUSTMENTS)

    def adjust_pairs(statistic: np.ndarray, df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if adjust == "tukey":
            critical_value = compute_tukey_quantile(mean_count, df, level)
            return critical_value, compute_tukey_p_value(statistic, mean_count, df)
        count = 1 if adjust == "none" else mean_count * (mean_count - 1) / 2
        p_value = np.minimum(count * compute_t_p_value(statistic, df), 1)
        return compute_t_quantile(df, 1 - (1 - level) / count), p_value

    return _tabulate_tests(estimate, rows, level, adjust_pairs)


def tabulate_contrast(estimate: Estimate, rows: LinearMap, kind: str, level: float) -> pd.DataFrame:
    check_choice("kind", kind, CONTRAST_KINDS)

    def adjust_rows(statistic: np.ndarray, df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p_value = compute_t_p_value(statistic, df)
        if kind == "confidence":
            return compute_t_quantile(df, level), p_value
        is_valid = np.isfinite(rows.offset)
        min_df = df[is_valid].min(initial=np.inf)
        maxima = quantiles.simulate_max_errors(rows.matrix[is_valid], estimate.covariance, min_df)
        exceeding = 1 - np.searchsorted(np.sort(maxima), np.abs(statistic)) / len(maxima)
        # Beyond the largest draw, Bonferroni's bound is smaller than the simulation's resolution.
        bound = np.minimum(is_valid.sum() * p_value, 1 / len(maxima))
        critical_value = quantiles.compute_simultaneous_quantile(maxima, min_df, level)
        return critical_value, np.maximum.reduce([p_value, exceeding, bound])

    return _tabulate_tests(estimate, rows, level, adjust_rows)


def _evaluate_rows(estimate: Estimate, rows: LinearMap) -> tuple[np.ndarray, ...]:
    """The estimates before the inverse link, their standard errors and their degrees of freedom."""
    inference, center = build_inference(estimate), rows.matrix @ estimate.parameters + rows.offset
    se = inference.compute_standard_errors(rows.matrix)
    return center, se, np.array(inference.compute_target_df(rows.matrix))


def _tabulate_tests(
    estimate: Estimate, rows: LinearMap, level: float, adjust: Adjustment
) -> pd.DataFrame:
    check_level(level)
    center, se, df = _evaluate_rows(estimate, rows)
    statistic = center / se
    critical_value, p_value = adjust(np.nan_to_num(statistic), df)
    columns = {
        "estimate": center,
        "se": se,
        "lower": center - critical_value * se,
        "upper": center + critical_value * se,
        "df": df,
        "statistic": statistic,
        "p_value": p_value,
    }
    is_missing = np.isnan(center)
    return pd.DataFrame(
        {k: np.where(is_missing, np.nan, v) for k, v in columns.items()}, rows.index
    )
